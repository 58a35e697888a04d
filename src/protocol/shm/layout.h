// The layout of the shared index, a hash table that the node writes and clients read without locks.
//
// - Every bucket has a version (a seqlock), which is odd while the node changes its chain. What a
//   reader has read is valid only if the version was even and is unchanged afterwards.
// - The table grows by linear hashing: each step adds one bucket and splits one existing bucket
//   into it, so the table is never rebuilt.
// - A stale reader may follow links into reused entries. Links always stay inside the file, and the
//   version check then discards the result.
// - The node writes each field with release order, and readers load it with acquire order (Shared).
//   So a reader's loads of an entry cannot be reordered outside its two reads of the version.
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

namespace tiffin::shm {

// Identifies an entry, and with it one value from its reservation until its memory is reused.
using Slot = std::uint32_t;
inline constexpr Slot kNoSlot = 0;

// One table holds all namespaces, so an entry is identified by its domain and its key. A domain is
// one kind of key (named or block) in one generation of a namespace. A generation is a number that
// no other namespace has had. Invalidating a namespace gives it a new one, which makes all its old
// keys unreachable at once.
//
// A reader first looks up the namespace's name in kNamespaces, and then its keys in domain_of().
enum class Domain : std::uint64_t {
  kNamespaces = 0,  // Maps namespace names to generations, stored in Entry::offset.
};

// KeyKind is 0 or 1. Generations start at 1, so the result is never kNamespaces.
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
  std::atomic<std::uint32_t> liveness_futex;  // See liveness.h.
  // In a cluster, named keys may be served until this time of the steady clock, in nanoseconds.
  // On a standalone node it is 0 while the drives are being restored, and lookups of named keys
  // wait.
  Shared<std::int64_t> named_keys_valid_until;
  // Nonzero while the node knows no other member, with a new value for each such period. If a
  // client reads the same nonzero value before and after a lookup, it need not query the cluster
  // after a miss.
  Shared<std::uint64_t> sole_member_epoch;
  // Nonzero until a starting member has dropped the blocks that were invalidated while it was
  // offline. A call for blocks must then begin with a wire::CheckNamespace.
  Shared<std::uint64_t> may_have_invalid_blocks;
  // How long a lookup protects its keys from eviction and removal (--lookup-lease-ms). If it is not
  // 0, clients log every hit at once with its time, and the node starts the protection from that.
  Shared<std::int64_t> lookup_lease_ms;
  // Changes with the node's token. A client then asks for the secret with a wire::GetSecret.
  Shared<std::uint64_t> secret_epoch;
  alignas(64) Shared<std::uint32_t> bucket_count;
  // The number of the latest commit group: the keys of one atomic commit. A reader looks up a batch
  // one key at a time, so it could miss one key of a group just before the commit and find another
  // just after. It therefore notes this number first, and starts again if it finds a newer group.
  alignas(64) Shared<std::uint32_t> last_group;
};

// Has the version in the high half, and the chain's first slot in the low half.
using Bucket = std::atomic<std::uint64_t>;
inline constexpr std::uint64_t kVersionStep = std::uint64_t{1} << 32U;

inline bool is_locked(std::uint64_t bucket) { return (bucket & kVersionStep) != 0; }
inline Slot first_slot(std::uint64_t bucket) { return static_cast<Slot>(bucket); }

// An entry holds the first kInlineKeyBytes of its key, and a chain of KeyCells holds the rest.
inline constexpr std::size_t kInlineKeyBytes = 24;
inline constexpr std::size_t kCellKeyBytes = 56;
// The index has this many cells for each slot, in one pool. A long key may take more than two.
inline constexpr std::uint32_t kCellsPerSlot = 2;

// The offset of a value that is on disk only. If a reader has a reference to such an entry, the
// offset changes once, when the value is in memory, and not again until the reference is released.
inline constexpr std::uint64_t kOnDisk = ~std::uint64_t{0};
// The offset of a value that compaction is moving to a range that overlaps its old one. Readers
// wait for the new offset.
inline constexpr std::uint64_t kMoving = kOnDisk - 1;

struct alignas(64) Entry {
  std::uint64_t size() const { return sizes.get() & kMaxValueBytes; }
  std::size_t key_size() const { return sizes.get() >> 48U; }

  Shared<Domain> domain;
  Shared<std::uint64_t> offset;
  // The key's size in the top 16 bits, and the value's size below. A value of size 0 reads as
  // absent: it is a placeholder for a missing block that other blocks name as their parent.
  Shared<std::uint64_t> sizes;
  Shared<std::uint32_t> hash;
  Shared<Slot> next;
  Shared<std::uint32_t> group;  // The commit group (see Header::last_group), or 0 for none.
  Shared<std::uint32_t> first_cell;
  std::array<Shared<std::uint64_t>, kInlineKeyBytes / 8> key;
};

// Stores the part of a key that does not fit its entry. Equal-sized cells never fragment.
struct alignas(64) KeyCell {
  Shared<std::uint32_t> next;
  std::array<Shared<std::uint64_t>, kCellKeyBytes / 8> key;
};

static_assert(sizeof(Entry) == 64 && sizeof(KeyCell) == 64);

constexpr std::uint32_t cells_for(std::size_t key_size) {
  if (key_size <= kInlineKeyBytes) return 0;
  return static_cast<std::uint32_t>(divide_up(key_size - kInlineKeyBytes, kCellKeyBytes));
}

// Removes up to 8 bytes from the front of `key`, and returns them padded with zeros.
std::uint64_t consume_word(std::string_view& key);

class Table {
 public:
  static std::size_t file_size(std::uint32_t max_slots);
  explicit Table(const Mapping& mapping);

  Header& header() const { return *header_; }
  Bucket& bucket(std::uint32_t number) const { return buckets_[number]; }
  Entry& entry(Slot slot) const { return entries_[slot]; }
  KeyCell& cell(std::uint32_t number) const { return cells_[number]; }

  std::uint32_t hash(Domain domain, std::string_view key) const;

  // Linear hashing: take the hash modulo the bucket count rounded up to a power of two. If that
  // bucket does not exist yet, drop the top bit, which gives the bucket that it will be split from.
  std::uint32_t bucket_number(std::uint32_t hash) const {
    const std::uint32_t count = header_->bucket_count.get();
    const std::uint32_t mask = std::bit_ceil(count) - 1;
    // The shift is by 0 or 1. A branch instead would be mispredicted half of the time.
    return hash & (mask >> static_cast<unsigned>((hash & mask) >= count));
  }

  bool matches(Slot slot, std::uint32_t hash, Domain domain, std::string_view key) const;
  std::string key_of(Slot slot) const;

  // Records why a key was dropped, so that a later miss can be counted under that reason. Nothing
  // else depends on it. `result` is kEvicted, kRemoved, kLost or kAbsent.
  //
  // `miss_reasons_` is an array of words indexed by the hash's low bits, so a later key may
  // overwrite this one. A word is the key's hash with the reason in its two lowest bits. The reason
  // is counted down from kAbsent, so that a word that was never written (0) means kAbsent.
  void record_miss_reason(std::uint32_t hash, LookupResult result) const {
    const auto reason =
        static_cast<unsigned>(LookupResult::kAbsent) - static_cast<unsigned>(result);
    miss_reasons_[hash & miss_reason_mask_].set((hash & ~kReasonMask) | reason);
  }
  LookupResult miss_reason(std::uint32_t hash) const {
    const std::uint32_t word = miss_reasons_[hash & miss_reason_mask_].get();
    // The word is this key's only if it equals the hash in all but the reason's bits.
    const std::uint32_t reason = (word ^ hash) <= kReasonMask ? word & kReasonMask : 0;
    return static_cast<LookupResult>(static_cast<unsigned>(LookupResult::kAbsent) - reason);
  }

 private:
  // A word's position in the array implies the low bits of its hash, so they can hold the reason.
  static constexpr std::uint32_t kReasonMask = 0b11;

  Header* header_;
  Entry* entries_;
  KeyCell* cells_;
  Bucket* buckets_;
  Shared<std::uint32_t>* miss_reasons_;
  std::uint32_t miss_reason_mask_;
};

}  // namespace tiffin::shm
