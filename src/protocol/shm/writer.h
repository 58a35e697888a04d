// Writer is the node's side of the shared index. It is not thread-safe.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "protocol/shm/layout.h"
#include "util/chunked_array.h"

namespace tiffin::shm {

class Writer {
 public:
  // Buckets that a transaction changes stay locked until it ends, so readers see all of its changes
  // or none. Transactions may nest, and then end with the outermost one.
  class Transaction {
   public:
    explicit Transaction(Writer& writer) : writer_(writer) { ++writer_.open_transactions_; }
    Transaction(const Transaction&) = delete;
    Transaction& operator=(const Transaction&) = delete;
    ~Transaction() {
      if (--writer_.open_transactions_ == 0) writer_.end_transaction();
    }

   private:
    Writer& writer_;
  };

  static Result<Writer> create(std::uint32_t max_slots, std::uint64_t seed);

  const Fd& file() const { return memory_.file; }
  const Table& table() const { return table_; }
  Slot highest_slot() const { return slots_.highest(); }
  bool has_capacity(std::uint32_t slots, std::uint32_t cells) const;

  Slot find(Domain domain, std::string_view key) const;
  // Returns the linked entry that has the same key as `slot`, or kNoSlot.
  Slot find_same_key(Slot slot) const;

  // In a large index every step of a search misses the CPU's cache. These fetch what find() and
  // link() will need, for at most kMaxPrefetched keys at once. The first returns a bit for each
  // key, which is 0 only if no entry has that key.
  static constexpr std::size_t kMaxPrefetched = 32;
  std::uint32_t prefetch(Domain domain, std::span<const std::string_view> keys) const;
  void prefetch(std::span<const Slot> slots) const;

  // Fills an entry that readers cannot find yet. Requires has_capacity().
  Slot prepare(Domain domain, std::string_view key, std::uint64_t offset, std::uint64_t size);
  // The entry must be unlinked, and have no reader references.
  void recycle(Slot slot);

  // Adds one bucket if the table has fewer than `entries` need, and returns whether it did. An
  // empty table grows much faster than a full one.
  bool grow_towards(std::uint64_t entries);

  void link(Slot slot);
  void unlink(Slot slot);
  // Keeps readers from adding a reference to the entry until the open Transaction ends.
  void lock(Slot slot);
  // Lets a batch of reads detect that these entries appeared while it ran. Requires an open
  // Transaction that has linked them all.
  void mark_as_group(std::span<const Slot> slots);

 private:
  explicit Writer(SharedMemory memory);

  std::uint32_t prefetch_chains(std::span<const std::uint32_t> hashes) const;
  std::uint32_t bucket_of(Slot slot) const;
  void lock_bucket(std::uint32_t number);
  void set_first(std::uint32_t number, Slot slot);
  void unlock_buckets();
  void end_transaction();
  void split_next_bucket();

  SharedMemory memory_;
  Table table_;
  IdAllocator slots_;
  IdAllocator cells_;
  std::uint32_t linked_ = 0;
  unsigned open_transactions_ = 0;
  std::vector<std::uint32_t> locked_;
};

}  // namespace tiffin::shm
