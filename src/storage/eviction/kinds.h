// Defines the reuse classes: the groups of objects for which the adaptive policy keeps separate
// statistics. A class encodes features that may predict reuse; ReuseModel learns whether they do.
// The classes are numbered in this order: used once, reused, kAbandonedBranch, kHot.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace tiffin::eviction {

using Kind = std::uint8_t;

// A request's suffix is the sequence of new blocks that it stores. The buckets of its length are
// 1-2, 3-7, 8-15, 16-31, 32-63, 64-127, and 128 or more.
inline constexpr unsigned kSuffixes = 7;
inline constexpr unsigned kLongestSuffix = 128;
constexpr unsigned suffix_for(unsigned blocks) {
  return blocks < 8 ? (blocks > 2 ? 1 : 0) : static_cast<unsigned>(std::bit_width(blocks)) - 2;
}

// The features of a block that was used once: whether it continues a prefix that was used before,
// and the length bucket of its suffix.
inline constexpr unsigned kNewKinds = 2 * kSuffixes;
constexpr Kind new_kind(bool goes_on, unsigned suffix) {
  return static_cast<Kind>((goes_on ? kSuffixes : 0) + suffix);
}

// The features of a reused block: the turn of its conversation, the quartile of the time between
// its last two uses (inter-arrival bucket), and the length of the suffix that its last request
// appended (none, under 8 blocks, under 32, or more).
inline constexpr unsigned kLateTurn = 6;
inline constexpr unsigned kPaces = 4;
inline constexpr unsigned kSequels = 4;
constexpr Kind reused_kind(unsigned turn, unsigned pace) {
  return static_cast<Kind>(kNewKinds + (((kPaces * (turn - 1)) + pace) * kSequels));
}

// A later request shared the block's prefix but continued with different blocks.
inline constexpr Kind kPassedOver = reused_kind(kLateTurn + 1, 0);
// The block is used constantly, like a system prompt. Pooled statistics exclude it as an outlier.
inline constexpr Kind kCommon = kPassedOver + 1;
inline constexpr unsigned kKinds = kCommon + 1;

constexpr bool is_new(Kind kind) { return kind < kNewKinds; }
constexpr bool goes_on(Kind kind) { return kind >= kSuffixes; }
constexpr bool is_reused(Kind kind) { return kind >= kNewKinds && kind < kPassedOver; }
constexpr unsigned turn_of(Kind kind) {
  return is_reused(kind) ? 1 + ((kind - kNewKinds) / (kPaces * kSequels)) : 0;
}

// Returns the class after the request's suffix has grown into bucket `suffix`. It never decreases.
constexpr Kind with_suffix(Kind kind, unsigned suffix) {
  if (is_new(kind)) return std::max(kind, new_kind(goes_on(kind), suffix));
  if (!is_reused(kind)) return kind;
  const unsigned sequel = std::min(1 + (suffix / 2), kSequels - 1);
  return std::max(kind, static_cast<Kind>(kind - ((kind - kNewKinds) % kSequels) + sequel));
}

// Each of these groups the classes by one feature, and returns a group number below kReuseClasses.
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
