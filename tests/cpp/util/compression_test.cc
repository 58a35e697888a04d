// Tests the lossless codec.
#include "util/kernels/compression.h"

#include <bit>
#include <cmath>

#include "support.h"
#include "util/kernels/non_temporal.h"

namespace tiffin::test {
namespace {

std::optional<std::string> compressed(const std::string& value, unsigned element_bytes) {
  std::string output(value.size(), '\0');
  const auto size = kernels::compress(std::as_bytes(std::span(value)), element_bytes,
                                      std::as_writable_bytes(std::span(output)));
  return size ? std::optional(output.substr(0, *size)) : std::nullopt;
}

// Both buffers have their exact sizes, so that a sanitizer sees any overrun.
std::optional<std::string> decompressed(const std::string& input, std::size_t size) {
  const std::vector<char> exact(input.begin(), input.end());
  std::vector<std::byte> value(size);
  if (!kernels::decompress(std::as_bytes(std::span(exact)), value)) return std::nullopt;
  return text_of(value);
}

// Normally distributed bfloat16 numbers, whose scale depends on their column as in attention keys.
std::string scaled_columns(std::size_t rows, std::size_t width) {
  std::mt19937 engine(static_cast<unsigned>(width));
  std::normal_distribution<float> normal;
  std::vector<float> scales(width);
  for (float& scale : scales) scale = std::exp2(2 * normal(engine));
  std::vector<std::uint16_t> numbers(rows * width);
  for (std::size_t at = 0; at < numbers.size(); ++at) {
    const float number = scales[at % width] * normal(engine);
    numbers[at] = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(number) >> 16U);
  }
  return text_of(std::as_bytes(std::span(numbers)));
}

// Stretches of numbers, zeros and noise, with some outliers.
std::string mixed_value(Random& random, const std::string& numbers) {
  std::string value = numbers.substr(0, random.below(std::size_t{64} << random.below(15)));
  for (std::size_t left = random.below(3); left > 0 && !value.empty(); --left) {
    const std::size_t start = random.below(value.size());
    const std::size_t bytes = random.below(value.size() - start);
    value.replace(start, bytes, random.one_in(2) ? pattern(bytes, start) : std::string(bytes, 0));
  }
  for (std::size_t left = value.size() >> (2 + random.below(16)); left > 0; --left)
    value[random.below(value.size())] = static_cast<char>(random.below(256));
  return value;
}

TEST(Compression, RestoresEveryValueWithEveryInstructionSet) {
  const std::vector<std::string_view> sets = kernels::instruction_sets();
  const std::array<std::string, 2> numbers{scaled_columns(2800, 192), bfloat16_pattern(kMiB, 1)};
  std::size_t shrunk = 0;
  for (std::uint64_t seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const std::string value = mixed_value(random, numbers[random.below(2)]);
    const unsigned element_bytes = random.one_in(2) ? 2 : 1U << random.below(4);
    kernels::use_instruction_set(sets[random.below(sets.size())]);
    const std::optional<std::string> output = compressed(value, element_bytes);
    kernels::use_instruction_set(sets[random.below(sets.size())]);
    if (!output) continue;
    ++shrunk;
    EXPECT_LE(output->size(), value.size() - (value.size() / 16)) << "seed " << seed;
    EXPECT_TRUE(decompressed(*output, value.size()) == value) << "seed " << seed;
  }
  kernels::use_instruction_set(sets.front());
  EXPECT_GT(shrunk, 150);
}

TEST(Compression, FindsTheScaleOfEachColumn) {
  // The exponents alone would give a ratio of 1.40.
  for (const std::size_t width : {64U, 128U, 576U, 1024U}) {
    const std::string value = scaled_columns(128, width);
    EXPECT_LT(compressed(value, 2).value().size(), value.size() * 100 / 146) << width;
  }
}

TEST(Compression, DeclinesWhatDoesNotShrink) {
  for (const unsigned element_bytes : {1U, 2U, 4U, 8U}) {
    for (const std::size_t size : {0U, 1U, 63U, 4096U, 300'001U}) {
      std::string noise(size, '\0');
      std::ranges::generate(noise, [random = Random(size)]() mutable { return random.below(256); });
      EXPECT_FALSE(compressed(noise, element_bytes)) << element_bytes << ", " << size;
    }
  }
}

TEST(Compression, RejectsInputOfTheWrongLength) {
  const std::string value = scaled_columns(40, 64) + "x";
  const std::string output = compressed(value, 2).value();
  for (std::size_t size = 0; size < output.size(); ++size)
    EXPECT_FALSE(decompressed(output.substr(0, size), value.size())) << size;
  EXPECT_FALSE(decompressed(output + "x", value.size()));
  for (const std::size_t size : {0UL, value.size() - 1, value.size() + 1, 2 * value.size()})
    EXPECT_FALSE(decompressed(output, size)) << size;
}

}  // namespace
}  // namespace tiffin::test
