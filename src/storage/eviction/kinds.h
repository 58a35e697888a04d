// The classes of object whose reuse is learned apart. They say only what may matter: whether it
// does, and which way, is learned.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace tiffin::eviction {

using Kind = std::uint8_t;

// A suffix is the run of new blocks that a request stores: 1 or 2, up to 7, and then by doublings.
inline constexpr unsigned kSuffixes = 7;
inline constexpr unsigned kLongestSuffix = 128;
constexpr unsigned suffix_for(unsigned blocks) {
  return blocks < 8 ? (blocks > 2 ? 1 : 0) : static_cast<unsigned>(std::bit_width(blocks)) - 2;
}

// Used once: by whether it goes on from a prefix that was used before, and by its suffix.
inline constexpr unsigned kNewKinds = 2 * kSuffixes;
constexpr Kind new_kind(bool goes_on, unsigned suffix) {
  return static_cast<Kind>((goes_on ? kSuffixes : 0) + suffix);
}

// Used again: by the turn of its conversation, by the quartile of its last wait, and by the
// suffix that followed it (none, under 8 blocks, under 32, or more).
inline constexpr unsigned kLateTurn = 6;
inline constexpr unsigned kPaces = 4;
inline constexpr unsigned kSequels = 4;
constexpr Kind reused_kind(unsigned turn, unsigned pace) {
  return static_cast<Kind>(kNewKinds + (((kPaces * (turn - 1)) + pace) * kSequels));
}

// A later request shared its prefix, and then went another way.
inline constexpr Kind kPassedOver = reused_kind(kLateTurn + 1, 0);
// Used over and over, as a system prompt is. It says nothing about the other kinds.
inline constexpr Kind kCommon = kPassedOver + 1;
inline constexpr unsigned kKinds = kCommon + 1;

constexpr bool is_new(Kind kind) { return kind < kNewKinds; }
constexpr bool goes_on(Kind kind) { return kind >= kSuffixes; }
constexpr bool is_reused(Kind kind) { return kind >= kNewKinds && kind < kPassedOver; }
constexpr unsigned turn_of(Kind kind) {
  return is_reused(kind) ? 1 + ((kind - kNewKinds) / (kPaces * kSequels)) : 0;
}

// The kind once its request's suffix has grown to `suffix`. It never falls.
constexpr Kind with_suffix(Kind kind, unsigned suffix) {
  if (is_new(kind)) return std::max(kind, new_kind(goes_on(kind), suffix));
  if (!is_reused(kind)) return kind;
  const unsigned sequel = std::min(1 + (suffix / 2), kSequels - 1);
  return std::max(kind, static_cast<Kind>(kind - ((kind - kNewKinds) % kSequels) + sequel));
}

// Three ways to group the kinds, in each of which a group has a number below kKinds.
constexpr unsigned group_by_turn(Kind kind) {
  if (is_new(kind)) return goes_on(kind) ? kLateTurn + 1 : 0;
  return is_reused(kind) ? turn_of(kind) : kind;
}
constexpr unsigned group_by_suffix(Kind kind) {
  if (is_new(kind)) return kind % kSuffixes;
  return is_reused(kind) ? kSuffixes + ((kind - kNewKinds) % kSequels) : kind;
}
constexpr unsigned group_by_pace(Kind kind) {
  if (is_new(kind)) return 0;
  return is_reused(kind) ? 1 + ((kind - kNewKinds) / kSequels % kPaces) : kind;
}

}  // namespace tiffin::eviction
