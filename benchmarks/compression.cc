// Measures the lossless codec on one core. It reads a file of values of one size, which
// `python -m benchmarks.micro.compression` writes, and prints the ratio and both speeds in GB/s.
#include "util/kernels/compression.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

namespace {

constexpr std::size_t kRounds = 9;

// Returns the median speed.
template <class Work>
double gigabytes_per_second(std::size_t bytes, Work work) {
  std::vector<double> speeds;
  while (speeds.size() < kRounds) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    speeds.push_back(static_cast<double>(bytes) / time.count() / 1e9);
  }
  std::ranges::sort(speeds);
  return speeds[kRounds / 2];
}

int measure(std::span<const std::byte> values, unsigned element_bytes, std::size_t value_bytes) {
  std::vector<std::byte> compressed(values.size());
  std::vector<std::byte> restored(values.size());
  std::vector<std::optional<std::size_t>> sizes(values.size() / value_bytes);
  const auto part = [&](auto&& all, std::size_t number) {
    return std::span(all).subspan(number * value_bytes, value_bytes);
  };
  const double in = gigabytes_per_second(values.size(), [&] {
    for (std::size_t i = 0; i < sizes.size(); ++i)
      sizes[i] = tiffin::kernels::compress(part(values, i), element_bytes, part(compressed, i));
  });
  const double out = gigabytes_per_second(values.size(), [&] {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if (const std::optional<std::size_t> size = sizes[i]) {
        tiffin::kernels::decompress(part(compressed, i).first(*size), part(restored, i));
      } else {
        std::ranges::copy(part(values, i), part(restored, i).begin());
      }
    }
  });
  if (!std::ranges::equal(values, restored)) {
    fmt::print(stderr, "the decompressed values differ\n");
    return 1;
  }
  std::size_t total = 0;
  for (const std::optional<std::size_t>& size : sizes) total += size.value_or(value_bytes);
  fmt::print("{:.4f} {:.2f} {:.2f}\n",
             static_cast<double>(values.size()) / static_cast<double>(total), in, out);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  const std::size_t value_bytes = argc == 4 ? std::strtoull(argv[3], nullptr, 10) : 0;
  std::error_code failure;
  const std::size_t size = value_bytes > 0 ? std::filesystem::file_size(argv[1], failure) : 0;
  if (failure || size == 0 || size < value_bytes) {
    fmt::print(stderr, "usage: {} FILE ELEMENT_BYTES VALUE_BYTES\n", argv[0]);
    return 2;
  }
  std::vector<std::byte> values(size - (size % value_bytes));
  std::ifstream(argv[1], std::ios::binary)
      .read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(values.size()));
  return measure(values, static_cast<unsigned>(std::strtoul(argv[2], nullptr, 10)), value_bytes);
}
