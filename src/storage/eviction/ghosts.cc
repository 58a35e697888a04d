#include "storage/eviction/ghosts.h"

#include <algorithm>
#include <utility>

namespace tiffin::eviction {
namespace {

constexpr std::uint32_t kEpochMask = 2047;
constexpr std::uint32_t kKindMask = 127;
constexpr std::uint32_t kTagMask = 16383;
// A small cache can afford more ghosts per object.
constexpr std::uint32_t kMinLines = 4096;
static_assert(2 * kHorizon <= kEpochMask + 1 && kKinds <= kKindMask + 1);

std::uint16_t tag_of(std::uint64_t fingerprint) {
  return std::max<std::uint16_t>(1, fingerprint & kTagMask);
}

}  // namespace

std::optional<Cohort> Ghosts::add(std::uint64_t fingerprint, Cohort ghost, Epoch now,
                                  std::uint32_t residents) {
  fit(residents, now);
  if (current_.size == 0) return ghost;
  // Each call sweeps one bucket, so that expired ghosts go before their stored epochs wrap around.
  swept_ = swept_ + 1 < current_.size ? swept_ + 1 : 0;
  for (Entry& entry : current_.lines.get()[swept_]) {
    if (age_of(entry, now) >= kHorizon) entry.tag = 0;
  }
  const auto age = [now](Entry entry) { return entry.tag != 0 ? age_of(entry, now) : kHorizon; };
  Entry& oldest = *std::ranges::max_element(current_.line_of(fingerprint), {}, age);
  if (age(oldest) < now - ghost.epoch) return ghost;
  const std::optional<Cohort> displaced =
      age(oldest) < kHorizon ? std::optional(ghost_of(oldest, now)) : std::nullopt;
  oldest = {tag_of(fingerprint) & kTagMask, ghost.epoch & kEpochMask, ghost.kind & kKindMask};
  return displaced;
}

std::optional<Cohort> Ghosts::take(std::uint64_t fingerprint, Epoch now) {
  if (outgrown_.size > 0 && now - grown_at_ >= kHorizon) outgrown_ = {};
  const std::uint16_t tag = tag_of(fingerprint);
  for (const Table* table : {&current_, &outgrown_}) {
    if (table->size == 0) continue;
    for (Entry& entry : table->line_of(fingerprint)) {
      if (entry.tag != tag) continue;
      entry.tag = 0;
      if (age_of(entry, now) < kHorizon) return ghost_of(entry, now);
    }
  }
  return std::nullopt;
}

std::uint32_t Ghosts::age_of(Entry entry, Epoch now) { return (now - entry.epoch) & kEpochMask; }

Cohort Ghosts::ghost_of(Entry entry, Epoch now) {
  return {static_cast<Kind>(entry.kind), now - age_of(entry, now)};
}

void Ghosts::fit(std::uint32_t residents, Epoch now) {
  if (residents / 2 < current_.size) return;
  const std::uint32_t size = std::max(residents, kMinLines);
  // calloc() maps a large table lazily, so no single call pays for zeroing all of it.
  Table larger{{static_cast<Line*>(std::calloc(size, sizeof(Line))), Free()}, size};
  if (!larger.lines) return;
  outgrown_ = std::exchange(current_, std::move(larger));
  grown_at_ = now;
}

}  // namespace tiffin::eviction
