// The node's side of the shared index. For one thread.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "protocol/shm/layout.h"
#include "util/chunked_array.h"

namespace tiffin::index {

class Writer {
 public:
  // Between its first change and its end, readers of the buckets that it changed wait. So they see
  // all of its changes or none. Changes may nest; the outermost one counts.
  class Change {
   public:
    explicit Change(Writer& writer) : writer_(writer) { ++writer_.open_changes_; }
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change() {
      if (--writer_.open_changes_ == 0) writer_.end_change();
    }

   private:
    Writer& writer_;
  };

  static Result<Writer> create(std::uint32_t max_slots, std::uint64_t seed);

  const Fd& file() const { return memory_.file; }
  const Table& table() const { return table_; }
  Slot highest_slot() const { return slots_.highest(); }
  bool has_room(std::uint32_t slots, std::uint32_t cells) const;

  Slot find(Domain domain, std::string_view key) const;
  // The linked entry with the same key as `slot`.
  Slot find_twin(Slot slot) const;

  // Fills an entry that readers cannot find yet. Needs has_room().
  Slot prepare(Domain domain, std::string_view key, std::uint64_t offset, std::uint64_t size);
  // Only for an entry that is not linked and that no reader holds.
  void recycle(Slot slot);

  void link(Slot slot);
  void unlink(Slot slot);
  // Keeps readers from taking a new hold on the entry until the open Change ends.
  void lock(Slot slot);
  // Lets a batch of reads notice that these entries appeared while it ran. Needs an open Change
  // that has linked them all.
  void mark_as_group(std::span<const Slot> slots);

 private:
  explicit Writer(SharedMemory memory);

  std::uint32_t bucket_of(Slot slot) const;
  void lock_bucket(std::uint32_t number);
  void set_first(std::uint32_t number, Slot slot);
  void unlock_buckets();
  void end_change();
  void split_next_bucket();

  SharedMemory memory_;
  Table table_;
  IdPool slots_;
  IdPool cells_;
  std::uint32_t linked_ = 0;
  unsigned open_changes_ = 0;
  std::vector<std::uint32_t> locked_;
};

}  // namespace tiffin::index
