// The entry point of the one program that contains all fuzz targets. tests/fuzz/run drives it.
#include <fmt/format.h>

#include <cstdlib>
#include <fstream>
#include <random>

#include "coverage.h"
#include "fuzz.h"
#include "util/errors.h"

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.
extern "C" {
int LLVMFuzzerRunDriver(int* count, char*** argv, int (*run)(const std::uint8_t*, std::size_t));
std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);
}
// NOLINTEND(readability-identifier-naming)

namespace tiffin::fuzz {
namespace {

Target chosen;

std::string_view as_text(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

int run_chosen(const std::uint8_t* data, std::size_t size) {
  chosen.run(as_text(data, size));
  return 0;
}

std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& some : {binary_targets(), text_targets(), settings_targets(), pack_targets(),
                           served_targets(), client_targets(), node_targets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

void write_seeds(const std::string& folder) {
  unsigned number = 0;
  for (const std::string& seed : chosen.seeds()) {
    std::ofstream file(fmt::format("{}/seed-{}", folder, number++), std::ios::binary);
    check(static_cast<bool>(file << seed), "the folder for the seeds can be written");
  }
}

}  // namespace

void check(bool holds, std::string_view claim, std::source_location where) {
  if (holds) return;
  fmt::print(stderr, "{}:{}: it is not true that {}\n", where.file_name(), where.line(), claim);
  std::abort();
}

Seeds random_seeds() {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): a run must repeat.
  Seeds seeds;
  for (std::size_t size = 32; size <= 1024; size += 32) {
    std::ranges::generate(seeds.emplace_back(size, '\0'),
                          [&] { return static_cast<char>(random()); });
  }
  return seeds;
}

void check_message(std::string_view message) {
  const auto is_control = [](unsigned char character) {
    return character < ' ' || character == 0x7f;
  };
  if (!message.empty() && is_utf8(message) && std::ranges::none_of(message, is_control)) return;
  check(false, fmt::format("the error '{}' is one line of text", printable(message)));
}

}  // namespace tiffin::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data,
                                                                              std::size_t size,
                                                                              std::size_t max_size,
                                                                              unsigned seed) {
  using namespace tiffin::fuzz;
  const std::string made =
      chosen.mutate != nullptr && seed % 4 != 0 ? chosen.mutate(as_text(data, size), seed) : "";
  if (made.empty() || made.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  return made.copy(reinterpret_cast<char*>(data), max_size);
}

int main(int count, char** argv) {
  using namespace tiffin::fuzz;
  const std::vector<Target> targets = all_targets();
  const std::string_view name = count > 1 ? argv[1] : "";
  if (name == "--list") {
    for (const Target& target : targets) fmt::print("{} {}\n", target.name, target.short_runs);
    return 0;
  }
  const auto found = std::ranges::find(targets, name, &Target::name);
  if (found == targets.end()) {
    fmt::print(
        stderr,
        "'{}' is not a target. Give --list, TARGET --seeds FOLDER, or TARGET and libFuzzer's "
        "arguments\n",
        tiffin::printable(name));
    return 2;
  }
  chosen = *found;
  if (count == 4 && std::string_view(argv[2]) == "--seeds") {
    write_seeds(argv[3]);
    return 0;
  }
  argv[1] = argv[0];
  start_counting();
  return LLVMFuzzerRunDriver(&--count, &++argv, run_chosen);
}
