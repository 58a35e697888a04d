// Computes the cosines and sines that move RoPE keys from one position to another.
#include <algorithm>

#include "util/kernels/rotate.h"

namespace tiffin::kernels {
namespace {

// Up to this angle, the Taylor series below is as accurate as float32.
constexpr double kSmallAngle = 1.0 / 16;

// Models round the product of position and frequency to float32, which at 128K is off by up to
// 0.008. So the rotation is the difference of the two rounded angles, and differs for each token.
double angle_between(float frequency, float from, float to) {
  return static_cast<double>(to * frequency) - static_cast<double>(from * frequency);
}

}  // namespace

std::vector<float> make_cos_sin_cache(std::span<const float> frequencies, bool interleaved,
                                      std::uint64_t from, std::uint64_t to, std::size_t tokens) {
  const std::size_t pairs = frequencies.size();
  std::vector<double> mean(pairs);
  std::vector<float> mean_cosines(pairs);
  std::vector<float> mean_sines(pairs);
  double largest_error = 0;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    mean[pair] = (static_cast<double>(to) - static_cast<double>(from)) * frequencies[pair];
    mean_cosines[pair] = static_cast<float>(std::cos(mean[pair]));
    mean_sines[pair] = static_cast<float>(std::sin(mean[pair]));
    const auto extent = static_cast<double>(from + to + (2 * tokens));
    largest_error = std::max(largest_error, extent * std::abs(frequencies[pair]) * 0x1p-23);
  }

  std::vector<float> cos_sin_cache(tokens * 4 * pairs);
  std::vector<float> cosines(pairs);
  std::vector<float> sines(pairs);
  for (std::size_t token = 0; token < tokens; ++token) {
    const auto old_position = static_cast<float>(from + token);
    const auto new_position = static_cast<float>(to + token);
    if (largest_error > kSmallAngle) {
      for (std::size_t pair = 0; pair < pairs; ++pair) {
        const double angle = angle_between(frequencies[pair], old_position, new_position);
        cosines[pair] = static_cast<float>(std::cos(angle));
        sines[pair] = static_cast<float>(std::sin(angle));
      }
    } else {
      for (std::size_t pair = 0; pair < pairs; ++pair) {
        const auto residual = static_cast<float>(
            angle_between(frequencies[pair], old_position, new_position) - mean[pair]);
        const float square = residual * residual;
        const float cosine = 1 - (square * (1.0F / 2 - (square * (1.0F / 24))));
        const float sine = residual * (1 - (square * (1.0F / 6)));
        cosines[pair] = (mean_cosines[pair] * cosine) - (mean_sines[pair] * sine);
        sines[pair] = (mean_sines[pair] * cosine) + (mean_cosines[pair] * sine);
      }
    }
    float* const row = &cos_sin_cache[token * 4 * pairs];
    const auto write_row = [&](std::size_t step, std::size_t pair_distance) {
      for (std::size_t pair = 0; pair < pairs; ++pair) {
        row[pair * step] = row[(pair * step) + pair_distance] = cosines[pair];
        row[(2 * pairs) + (pair * step)] = -sines[pair];
        row[(2 * pairs) + (pair * step) + pair_distance] = sines[pair];
      }
    };
    interleaved ? write_row(2, 1) : write_row(1, pairs);
  }
  return cos_sin_cache;
}

}  // namespace tiffin::kernels
