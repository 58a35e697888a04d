#include "server/object_store/loader.h"

#include <numeric>

namespace tiffin::object_store {
namespace {

constexpr std::uint64_t kMaxRangeBytes = 8 * kMiB;
// Reading through a gap of this size costs less than another request.
constexpr std::uint64_t kMaxGapBytes = 256 * kKiB;
constexpr ReadHealth::Seconds kMaxEstimate{30};
constexpr std::size_t kMaxQueuedKeys = std::size_t{1} << 22U;
constexpr std::size_t kMaxPendingBlocks = std::size_t{1} << 22U;
constexpr std::size_t kMaxWaiters = std::size_t{1} << 20U;
constexpr std::size_t kKeysPerLock = 256;

std::uint64_t memory_of(const PackRange& range) {
  std::uint64_t bytes = 0;
  for (const WantedRecord& record : range.records) bytes += record.size;
  return bytes;
}

}  // namespace

Status Loader::enqueue(std::size_t keys, std::function<void()> task) {
  const auto run = [this, keys, task = std::move(task)] {
    task();
    queued_keys_ -= keys;
  };
  queued_keys_ += keys;
  if (queued_keys_ <= kMaxQueuedKeys && requests_.add(run)) return {};
  queued_keys_ -= keys;
  return fail(Code::kUnavailable, "too many calls wait for the object store's index; try again");
}

Status Loader::find(std::string namespace_name, std::vector<BlockKey> keys,
                    std::function<void(const std::vector<std::uint32_t>&)> callback) {
  const std::size_t count = keys.size();
  return enqueue(count, [this, name = std::move(namespace_name), keys = std::move(keys),
                         callback = std::move(callback)] {
    std::vector<std::uint32_t> sizes;
    for (const RecordLocation& location : locate(epochs_.known(name), keys))
      sizes.push_back(location.size);
    callback(sizes);
  });
}

Status Loader::load(LoadRequest request, std::function<void(bool)> callback) {
  const std::size_t count = request.keys.size();
  return enqueue(count, [this, request = std::move(request), callback = std::move(callback)] {
    if (!request.wait) return callback(start(request, nullptr));
    const auto is_accepted = std::make_shared<std::atomic<bool>>();
    const Completion completion(is_accepted.get(), [=](void* /*flag*/) { callback(*is_accepted); });
    *is_accepted = start(request, completion);
  });
}

std::vector<RecordLocation> Loader::locate(const Epochs::Known& epoch,
                                           std::span<const BlockKey> keys) {
  if (epoch.is_ending || !context_.health.is_available())
    return std::vector<RecordLocation>(keys.size());
  return context_.index.find(epoch.scope, keys);
}

bool Loader::start(const LoadRequest& request, const Completion& completion) {
  if (!context_.health.is_available()) return false;
  const auto load = std::make_shared<const Load>(
      Load{request.namespace_name, epochs_.known(request.namespace_name), Clock::now()});
  std::vector<BlockKey> keys = request.keys;
  drop_present(*load, keys, completion);
  std::vector<PackRange> ranges = plan_ranges(*load, keys);
  if (ranges.empty()) return true;
  std::uint64_t bytes = 0;
  std::uint64_t memory = 0;
  for (const PackRange& range : ranges) {
    bytes += range.bytes();
    memory += memory_of(range);
  }

  const std::scoped_lock lock(mutex_);
  // With more than half of the memory, the blocks could be evicted before they are read.
  if (pending_memory_ + memory > context_.locked_store.capacity() / 2 ||
      pending_ranges_ + ranges.size() > kMaxRanges ||
      reads_by_block_.size() + keys.size() > kMaxPendingBlocks ||
      context_.health.estimate(pending_ranges_ + ranges.size(), pending_bytes_ + bytes) >
          std::min(request.max_estimate, kMaxEstimate)) {
    ++declined_loads_;
    return false;
  }
  for (const NamespaceEpoch& marker : load->epoch.markers) epochs_.begin_confirming(marker.digest);
  for (PackRange& range : ranges) {
    const auto read = std::make_shared<Read>(Read{std::move(range), {}});
    const bool is_queued = reads_.add([this, load, read] {
      reader_.read(*load, read->range);
      end_read(*read);
    });
    if (!is_queued) return false;
    if (completion) read->waiters.push_back(completion);
    waiters_ += read->waiters.size();
    for (const WantedRecord& record : read->range.records)
      reads_by_block_[record.fingerprint] = read.get();
    ++pending_ranges_;
    pending_bytes_ += read->range.bytes();
    pending_memory_ += memory_of(read->range);
  }
  return true;
}

// A read that ends between the two steps has its blocks in the store by then.
void Loader::drop_present(const Load& load, std::vector<BlockKey>& keys,
                          const Completion& completion) {
  {
    const Fingerprinter fingerprint_of(load.epoch.scope);
    const std::scoped_lock lock(mutex_);
    std::erase_if(keys, [&](const BlockKey& key) {
      const auto found = reads_by_block_.find(fingerprint_of(key));
      if (found == reads_by_block_.end()) return false;
      std::vector<Completion>& waiters = found->second->waiters;
      if (completion && waiters_ < kMaxWaiters &&
          (waiters.empty() || waiters.back() != completion)) {
        waiters.push_back(completion);
        ++waiters_;
      }
      return true;
    });
  }
  std::size_t kept = 0;
  for (std::size_t next = 0; next < keys.size();) {
    const StoreLock lock(context_.locked_store);
    for (const std::size_t end = std::min(next + kKeysPerLock, keys.size()); next < end; ++next) {
      if (!context_.locked_store.store().contains({load.namespace_name, KeyKind::kBlock},
                                                  view_of(keys[next]))) {
        keys[kept++] = keys[next];
      }
    }
  }
  keys.resize(kept);
}

// Returns the ranges in the order of their first keys, so that a prompt's start arrives first.
std::vector<PackRange> Loader::plan_ranges(const Load& load, std::span<const BlockKey> keys) {
  const std::vector<RecordLocation> locations = locate(load.epoch, keys);
  std::vector<std::size_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t i) { return !locations[i].pack; });
  const auto place_of = [&](std::size_t i) {
    return std::pair(locations[i].pack.get(), locations[i].offset);
  };
  std::ranges::sort(order, {}, place_of);
  order.erase(std::ranges::unique(order, {}, place_of).begin(), order.end());
  std::uint64_t total_bytes = 0;
  for (const std::size_t i : order) total_bytes += locations[i].record_bytes;
  const std::uint64_t range_bytes =
      std::clamp(total_bytes / connections_, kMinRangeBytes, kMaxRangeBytes);

  const Fingerprinter fingerprint_of(load.epoch.scope);
  std::vector<std::pair<std::size_t, PackRange>> ranges;
  for (const std::size_t i : order) {
    const RecordLocation& location = locations[i];
    const PackRange* const last = ranges.empty() ? nullptr : &ranges.back().second;
    if (last == nullptr || last->pack != location.pack || last->bytes() >= range_bytes ||
        location.offset - last->records.back().end() > kMaxGapBytes) {
      ranges.emplace_back(i, PackRange{location.pack, {}});
    }
    auto& [first_key, range] = ranges.back();
    first_key = std::min(first_key, i);
    range.records.push_back({keys[i], fingerprint_of(keys[i]), location.offset,
                             location.record_bytes, location.size, location.is_expiring});
  }
  std::ranges::sort(ranges, {}, &std::pair<std::size_t, PackRange>::first);
  std::vector<PackRange> sorted;
  for (auto& [first_key, range] : ranges) sorted.push_back(std::move(range));
  return sorted;
}

void Loader::end_read(Read& read) {
  std::vector<Completion> waiters;  // They call back after the mutex is released.
  const std::scoped_lock lock(mutex_);
  for (const WantedRecord& record : read.range.records) reads_by_block_.erase(record.fingerprint);
  --pending_ranges_;
  pending_bytes_ -= read.range.bytes();
  pending_memory_ -= memory_of(read.range);
  waiters_ -= read.waiters.size();
  waiters.swap(read.waiters);
}

void Loader::stop() {
  requests_.stop();
  reads_.stop();
}

}  // namespace tiffin::object_store
