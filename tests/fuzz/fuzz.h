// Declares the fuzz targets and their shared helpers. CONTRIBUTING.md describes what each checks.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"

namespace tiffin::fuzz {

using Seeds = std::vector<std::string>;

struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
  Seeds (*seeds)();
  unsigned short_runs;  // The number of inputs in the short run, which takes a second or two.
  // Returns another well-formed input, or an empty one. libFuzzer also mutates bytes itself.
  std::string (*mutate)(std::string_view input, unsigned seed) = nullptr;
};

std::vector<Target> binary_targets();
std::vector<Target> text_targets();
std::vector<Target> node_targets();
std::vector<Target> client_targets();
std::vector<Target> served_targets();
std::vector<Target> settings_targets();
std::vector<Target> pack_targets();

// Aborts if `holds` is false, so that libFuzzer saves the input.
void check(bool holds, std::string_view claim,
           std::source_location where = std::source_location::current());

// Returns random seeds, for targets that accept any bytes.
Seeds random_seeds();

// Mutates a JSON input: replaces a value with an extreme one, drops a member, or copies a member
// from a seed.
std::string mutate_json(std::string_view input, unsigned seed, const Seeds& donors);

template <Seeds (*SeedsOf)()>
std::string mutate_like(std::string_view input, unsigned seed) {
  static const Seeds donors = SeedsOf();
  return mutate_json(input, seed, donors);
}

// Replaces the first `[[[]]]` with a list so deeply nested that recursive code overflows its stack.
std::string with_deep_nesting(std::string_view input);

bool is_utf8(std::string_view text);

// Checks that an error message is one printable line, since it goes to terminals and logs.
void check_message(std::string_view message);

template <class Outcome>
bool accepted(const Outcome& outcome) {
  if (!outcome.ok()) check_message(outcome.error().message);
  return outcome.ok();
}

// Reads an input as a series of choices. Past its end, every choice is 0.
class Choices {
 public:
  explicit Choices(std::string_view input) : rest_(input) {}

  std::string_view rest() const { return rest_; }

  std::string_view bytes(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  unsigned byte() { return rest_.empty() ? 0 : static_cast<unsigned char>(bytes(1)[0]); }
  unsigned below(std::size_t bound) { return static_cast<unsigned>(byte() % bound); }
  bool one_in(unsigned count) { return below(count) == count - 1; }

  // Returns mostly small numbers, so that ids collide; sometimes a plausible value size, or a
  // number next to a power of two.
  std::uint64_t number() {
    const std::uint64_t choice = byte();
    if (choice < 128) return choice % 8;
    if (choice < 192) return (choice - 127) * 997;
    // 2^64 is the likeliest, since rounding up wraps there.
    constexpr std::array<unsigned, 8> kLikely{16, 31, 32, 48, 63, 64, 64, 64};
    const std::uint64_t bits =
        choice < 224 ? 1 + (2 * (choice - 192)) + below(2) : kLikely[choice % 8];
    const std::uint64_t power = bits < 64 ? std::uint64_t{1} << bits : 0;
    return power + below(3) - 1;
  }

 private:
  std::string_view rest_;
};

}  // namespace tiffin::fuzz
