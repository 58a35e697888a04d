// The shared index: a hash table that the node writes and clients read without locks.
//
// - Every bucket has a version, odd while the node changes its chain. A reader trusts what it read
//   only if the version was even and is unchanged afterwards.
// - The table grows by linear hashing, one bucket at a time, so it is never rebuilt.
// - A stale reader may follow links into reused entries. Links always stay inside the file, and the
//   version check then discards what it saw.
// - Stores release and loads acquire, which keeps them between the two looks at the version.
//
// Any change here needs a new wire::kProtocolVersion.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "protocol/shm/counts.h"
#include "tiffin/types.h"
#include "util/shared_memory.h"
#include "util/sizes.h"

namespace tiffin::index {

// Names an entry, and with it one value from its reservation until its memory is reused.
using Slot = std::uint32_t;
inline constexpr Slot kNoSlot = 0;

// Keys are unique within a domain: one kind of key in one generation of a namespace. Invalidating
// a namespace gives it a new generation, which leaves all its old keys unreachable.
enum class Domain : std::uint64_t {
  kNamespaces = 0,  // Maps names to generations, which stand in the entry's offset.
};

inline Domain domain_of(std::uint64_t generation, KeyKind kind) {
  return Domain{(generation * 2) + static_cast<std::uint64_t>(kind)};
}

template <class T>
class Shared {
 public:
  T get() const { return value_.load(std::memory_order_acquire); }
  void set(T value) { value_.store(value, std::memory_order_release); }

 private:
  static_assert(std::atomic<T>::is_always_lock_free);
  std::atomic<T> value_;
};

struct Header {
  std::uint64_t seed;
  std::uint32_t max_slots;
  std::atomic<std::uint32_t> life;  // See liveness.h.
  // In a cluster, named keys may be trusted until this time of the steady clock, in nanoseconds.
  Shared<std::int64_t> names_until;
  // While the node is its cluster's only member, a number that no other such time has. Otherwise 0.
  Shared<std::uint64_t> alone_in;
  Shared<std::int64_t> lookup_lease_ms;
  alignas(64) Shared<std::uint32_t> bucket_count;
  alignas(64) Shared<std::uint32_t> last_group;  // Counts commits of several keys as one.
};

// The version in the high half, the chain's first slot in the low half.
using Bucket = std::atomic<std::uint64_t>;
inline constexpr std::uint64_t kVersionStep = std::uint64_t{1} << 32U;

inline bool is_locked(std::uint64_t bucket) { return (bucket & kVersionStep) != 0; }
inline Slot first_slot(std::uint64_t bucket) { return static_cast<Slot>(bucket); }

inline constexpr std::size_t kInlineKeyBytes = 24;
inline constexpr std::size_t kCellKeyBytes = 56;
inline constexpr std::uint32_t kCellsPerSlot = 2;

// The offset of a value that is on disk only. A reader may hold such an entry: the offset then
// changes once, when the value has arrived, and never again until the reader lets go.
inline constexpr std::uint64_t kOnDisk = ~std::uint64_t{0};

struct alignas(64) Entry {
  std::uint64_t size() const { return sizes.get() & kMaxValueBytes; }
  std::size_t key_size() const { return sizes.get() >> 48U; }

  Shared<Domain> domain;
  Shared<std::uint64_t> offset;
  Shared<std::uint64_t> sizes;  // A value of size 0 is a placeholder, and reads as absent.
  Shared<std::uint32_t> hash;
  Shared<Slot> next;
  Shared<std::uint32_t> group;  // The commit group, or 0.
  Shared<std::uint32_t> first_cell;
  std::array<Shared<std::uint64_t>, kInlineKeyBytes / 8> key;
};

// The part of a key that its entry has no room for. Cells have one size, so they never fragment.
struct alignas(64) KeyCell {
  Shared<std::uint32_t> next;
  std::array<Shared<std::uint64_t>, kCellKeyBytes / 8> key;
};

static_assert(sizeof(Entry) == 64 && sizeof(KeyCell) == 64);

constexpr std::uint32_t cells_for(std::size_t key_size) {
  if (key_size <= kInlineKeyBytes) return 0;
  return static_cast<std::uint32_t>(divide_up(key_size - kInlineKeyBytes, kCellKeyBytes));
}

// Takes up to 8 bytes off the front of `key`, padded with zeros.
std::uint64_t take_word(std::string_view& key);

// The parts of a mapped index.
class Table {
 public:
  static std::size_t file_size(std::uint32_t max_slots);
  explicit Table(const Mapping& mapping);

  Header& header() const { return *header_; }
  Bucket& bucket(std::uint32_t number) const { return buckets_[number]; }
  Entry& entry(Slot slot) const { return entries_[slot]; }
  KeyCell& cell(std::uint32_t number) const { return cells_[number]; }

  std::uint32_t hash(Domain domain, std::string_view key) const;

  std::uint32_t bucket_number(std::uint32_t hash) const {
    const std::uint32_t count = header_->bucket_count.get();
    const std::uint32_t mask = std::bit_ceil(count) - 1;
    // A branch here would be a coin's toss.
    return hash & (mask >> static_cast<unsigned>((hash & mask) >= count));
  }

  bool matches(Slot slot, std::uint32_t hash, Domain domain, std::string_view key) const;
  std::string key_of(Slot slot) const;

  // Why keys have left, for the counts of misses alone. Each hash has one place, which the next
  // departure that falls on it takes over. `fate` is kEvicted or a later one.
  void note_departure(std::uint32_t hash, Fate fate) const {
    const auto reason = static_cast<unsigned>(Fate::kAbsent) - static_cast<unsigned>(fate);
    departures_[hash & departure_mask_].set((hash & ~kReasonBits) | reason);
  }
  Fate why_absent(std::uint32_t hash) const {
    const std::uint32_t word = departures_[hash & departure_mask_].get();
    const std::uint32_t reason = (word ^ hash) <= kReasonBits ? word & kReasonBits : 0;
    return static_cast<Fate>(static_cast<unsigned>(Fate::kAbsent) - reason);
  }

 private:
  // A place implies the low bits of its hash, so they can hold the reason.
  static constexpr std::uint32_t kReasonBits = 3;

  Header* header_;
  Entry* entries_;
  KeyCell* cells_;
  Bucket* buckets_;
  Shared<std::uint32_t>* departures_;
  std::uint32_t departure_mask_;
};

}  // namespace tiffin::index
