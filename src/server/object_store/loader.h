// Serves the clients' requests to find and load blocks. It splits a load into ranges that are read
// in parallel, and concurrent loads of a block share one read.
#pragma once

#include "server/object_store/range_reader.h"

namespace tiffin::object_store {

struct LoadRequest {
  std::string namespace_name;
  std::vector<BlockKey> keys;        // In the order in which they are needed.
  ReadHealth::Seconds max_estimate;  // A load that would take longer is declined.
  bool wait = false;
};

class Loader {
 public:
  Loader(Context& context, Epochs& epochs, RangeReader& reader, unsigned connections)
      : context_(context),
        epochs_(epochs),
        reader_(reader),
        connections_(connections),
        reads_("tiffin-s3-read", connections, kMaxRanges) {}

  // These two call back on another thread, which holds no lock, and fail if too many are queued.
  // The first gives each block's size, or 0. The second gives whether the load was accepted.
  Status find(std::string namespace_name, std::vector<BlockKey> keys,
              std::function<void(const std::vector<std::uint32_t>&)> callback);
  Status load(LoadRequest request, std::function<void(bool)> callback);

  // Call it after Bucket::cancel() and Epochs::stop().
  void stop();
  std::uint64_t declined_loads() const { return declined_loads_; }

 private:
  static constexpr std::size_t kMaxRanges = 65536;
  // Calls back when the last of the reads that hold it has ended.
  using Completion = std::shared_ptr<void>;
  struct Read {
    PackRange range;
    std::vector<Completion> waiters;
  };

  Status enqueue(std::size_t keys, std::function<void()> task);
  // Every block is a miss while the bucket is failing.
  std::vector<RecordLocation> locate(const Epochs::Known& epoch, std::span<const BlockKey> keys);
  bool start(const LoadRequest& request, const Completion& completion);
  // Removes the keys that are being read, and those that the store has.
  void drop_present(const Load& load, std::vector<BlockKey>& keys, const Completion& completion);
  std::vector<PackRange> plan_ranges(const Load& load, std::span<const BlockKey> keys);
  void end_read(Read& read);

  Context& context_;
  Epochs& epochs_;
  RangeReader& reader_;
  const unsigned connections_;
  std::atomic<std::uint64_t> declined_loads_ = 0;
  std::atomic<std::size_t> queued_keys_ = 0;

  std::mutex mutex_;  // Guards the next five members, and the reads' waiters.
  std::unordered_map<std::uint64_t, Read*> reads_by_block_;  // By fingerprint.
  std::uint64_t pending_ranges_ = 0;
  std::uint64_t pending_bytes_ = 0;   // To be transferred.
  std::uint64_t pending_memory_ = 0;  // To be stored.
  std::size_t waiters_ = 0;

  TaskQueue reads_;
  TaskQueue requests_{"tiffin-s3-find", 1, 4096};
};

}  // namespace tiffin::object_store
