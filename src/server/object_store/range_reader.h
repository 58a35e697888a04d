// Reads one byte range of a pack, and puts its blocks into the store as they arrive.
#pragma once

#include "server/object_store/upload_queue.h"

namespace tiffin::object_store {

// One request to load blocks.
struct Load {
  std::string namespace_name;
  Epochs::Known epoch;
  Time started_at;
};

struct WantedRecord {
  BlockKey key;
  std::uint64_t fingerprint;
  std::uint32_t offset;
  std::uint32_t record_bytes;
  std::uint32_t size;
  bool is_expiring;

  std::uint64_t end() const { return std::uint64_t{offset} + record_bytes; }
};

struct PackRange {
  std::uint64_t bytes() const { return records.back().end() - records.front().offset; }

  std::shared_ptr<const std::string> pack;
  std::vector<WantedRecord> records;  // Sorted by offset. There may be gaps between them.
};

// Commits or aborts reserved blocks of a namespace, as a put does. It is called without the lock.
using CommitBlocks = std::function<void(const std::string&, std::vector<store::Slot>)>;

class RangeReader {
 public:
  RangeReader(Context& context, Epochs& epochs, UploadQueue& upload_queue, CommitBlocks commit)
      : context_(context),
        epochs_(epochs),
        upload_queue_(upload_queue),
        commit_(std::move(commit)) {}

  // Thread-safe. Whatever fails leaves its blocks missing.
  void read(const Load& load, const PackRange& range);
  // Call it under the store's lock, whenever a namespace is invalidated there.
  void on_invalidate() { invalidated_at_ = Clock::now(); }
  void add_stats(Stats& stats) const;

 private:
  struct Arrived {
    const WantedRecord* wanted;
    std::string_view record;
    store::Slot slot = store::kNoSlot;
    std::span<std::byte> value{};  // The slot's memory.
    bool is_verified = false;
  };

  // Returns false if the rest of the range is of no use.
  bool store_records(const Load& load, const std::string& pack, std::span<Arrived> records);
  bool reserve(const Load& load, const std::string& pack, std::span<Arrived> records);
  store::Slot reserve_block(const Scope& scope, const Block& block) TIFFIN_REQUIRES(store_mutex);
  void report_corrupt(const std::string& pack, const WantedRecord& record);

  Context& context_;
  Epochs& epochs_;
  UploadQueue& upload_queue_ TIFFIN_GUARDED_BY(store_mutex);
  const CommitBlocks commit_;
  std::atomic<Time> invalidated_at_ = Time();
  std::atomic<std::uint64_t> read_bytes_ = 0;
  std::atomic<std::uint64_t> loaded_bytes_ = 0;
};

}  // namespace tiffin::object_store
