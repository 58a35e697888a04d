#include "server/object_store/uploader.h"

#include "util/random.h"

namespace tiffin::object_store {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr milliseconds kTick{100};
// A pack's name has the time of its upload, so each attempt needs a new name.
constexpr s3::RetryPolicy kOneAttempt{1, seconds(15), seconds(60)};
constexpr seconds kMaxRetryTime{120};

// Each thread holds one pack, and all of them take at most about a sixteenth of the arena's size.
std::size_t upload_threads(std::uint64_t memory_bytes, unsigned connections) {
  return std::max<std::uint64_t>(
      2,
      std::min<std::uint64_t>(memory_bytes / 16 / max_batch_bytes(memory_bytes), connections / 2));
}

std::optional<BlockKey> as_block_key(std::string_view key) {
  if (key.size() != sizeof(BlockKey)) return std::nullopt;
  BlockKey result;
  std::ranges::copy(key, result.begin());
  return result;
}

}  // namespace

Uploader::Uploader(Context& context, Epochs& epochs, UploadQueue& queue, unsigned connections)
    : context_(context),
      epochs_(epochs),
      queue_(queue),
      workers_("tiffin-s3-write", upload_threads(context.locked_store.capacity(), connections), 0) {
}

Status Uploader::start() {
  return thread_.start("tiffin-s3-batch", [this] {
    const StoreLock lock(context_.locked_store);
    dispatch(false);
    return Clock::now() + kTick;
  });
}

void Uploader::dispatch(bool close_all) {
  queue_.tick(context_.size_limit, context_.index.usage().is_full, close_all);
  if (context_.size_limit == 0) return;
  for (std::size_t left = queue_.closed_batches();
       left > 0 && workers_.add_if_idle([this] { run(); });)
    --left;
}

void Uploader::drain(Time deadline) {
  for (const std::uint64_t failures = failures_;; sleep_for(milliseconds(5))) {
    const StoreLock lock(context_.locked_store);
    const std::uint64_t left = queue_.queued_bytes() + uploading_bytes_;
    if (left == 0) return;
    if (Clock::now() >= deadline || failures_ != failures || context_.size_limit == 0 ||
        !context_.health.is_available()) {
      return log_warning("object store: {} of blocks were not uploaded", format_size(left));
    }
    dispatch(true);
  }
}

void Uploader::stop() {
  is_stopped_ = true;
  thread_.stop();
  workers_.stop();
}

void Uploader::run() {
  for (const StoreLock lock(context_.locked_store); !is_stopped_;) {
    std::optional<Batch> batch = queue_.take();
    if (!batch) return;
    if (context_.locked_store.store().limits().max_age_of(batch->namespace_name)) continue;
    uploading_bytes_ += batch->bytes;
    {
      const StoreUnlock unlock(context_.locked_store);
      upload(*batch);
    }
    uploading_bytes_ -= batch->bytes;
  }
}

void Uploader::upload(Batch& batch) {
  const Epochs::Known known = epochs_.known(batch.namespace_name);
  // A block whose pack will soon be deleted is uploaded again, since it is still in use.
  const std::vector<RecordLocation> stored = context_.index.find(known.scope, batch.keys);
  std::vector<BlockKey> keys;
  for (std::size_t i = 0; i < stored.size(); ++i) {
    if (!stored[i].pack || stored[i].is_expiring) keys.push_back(batch.keys[i]);
  }
  if (keys.empty()) return;

  // Blocks cannot be evicted while they are being compressed, so only a few are taken at once.
  const std::size_t step =
      std::clamp<std::uint64_t>(4 * kMiB * batch.keys.size() / batch.bytes, 1, 128);
  PackBuilder pack(batch.namespace_name, known.scope, keys.size(), batch.bytes);
  std::uint64_t bytes = 0;
  for (std::span<const BlockKey> rest = keys; !rest.empty();) {
    const std::size_t count = std::min(step, rest.size());
    bytes += add_blocks(pack, batch, rest.first(count), known.since, batch.bytes - bytes);
    rest = rest.subspan(count);
  }
  if (bytes > 0)
    (put_pack(batch.namespace_name, known.scope, pack) ? uploaded_bytes_ : abandoned_bytes_) +=
        bytes;
}

std::uint64_t Uploader::add_blocks(PackBuilder& pack, const Batch& batch,
                                   std::span<const BlockKey> keys, Epochs::Generation since,
                                   std::uint64_t max_bytes) {
  struct Referenced {
    store::Slot slot;
    Block block;
    std::span<const std::byte> value;
  };
  LockedStore& locked_store = context_.locked_store;
  std::vector<Referenced> blocks;
  std::uint64_t bytes = 0;
  StoreLock lock(locked_store);
  const store::ObjectTable& objects = locked_store.objects();
  for (const store::Slot slot : queue_.admit(batch.namespace_name, keys, since)) {
    // The key may have been removed since it was queued, and put again with another size.
    const std::uint64_t size = objects.size_of(slot);
    if (bytes + size > max_bytes || !locked_store.reader().add_reference(slot)) continue;
    bytes += size;
    blocks.push_back(
        {slot,
         {as_block_key(objects.key_of(slot)).value_or(BlockKey{}),
          as_block_key(objects.parent_key_of(slot)), size, objects[slot].element_bytes()},
         objects.bytes_of(slot)});
  }
  // A put that finds nothing to evict then waits for these references, and does not fail.
  const InflightReads::Handle read = locked_store.inflight_reads().begin();
  lock.unlock();
  for (const auto& [slot, block, value] : blocks) {
    pack.add(block, value);
    locked_store.reader().release(slot);
  }
  lock.lock();
  if (locked_store.inflight_reads().end(read)) locked_store.wakeup().notify();
  return bytes;
}

bool Uploader::put_pack(const std::string& namespace_name, const NamespaceEpoch& scope,
                        PackBuilder& pack) {
  const std::string_view bytes = pack.finish();
  const Time deadline = Clock::now() + kMaxRetryTime;
  for (unsigned attempt = 0; !is_stopped_ && Clock::now() < deadline; ++attempt) {
    if (epochs_.known(namespace_name).scope != scope) return false;
    const PackName name{unix_ms(), scope, static_cast<std::uint32_t>(pack.table().size()),
                        random_uint64()};
    const auto put = context_.bucket.put(key_of_pack(name.format()), bytes, kOneAttempt);
    if (put.ok()) {
      written_bytes_ += bytes.size();
      context_.index.add_uploaded({name, bytes.size()}, namespace_name, pack.table());
      if (context_.index.usage().bytes > context_.size_limit) context_.request_sync();
      return true;
    }
    // S3 refuses a request now and then, which is not worth a warning.
    if (attempt > 0) {
      ++failures_;
      context_.errors.add(ErrorLog::kWrite, "upload a pack", put.error());
    }
    for (std::uint64_t ticks = 1 + (random_uint64() % (2U << std::min(attempt, 5U)));
         ticks > 0 && !is_stopped_; --ticks) {
      sleep_for(kTick);
    }
  }
  return false;
}

void Uploader::add_stats(Stats& stats) const {
  stats["object_store_backlog_bytes"] = queue_.queued_bytes() + uploading_bytes_;
  stats["object_store_uploaded_bytes"] = uploaded_bytes_.load();
  stats["object_store_written_bytes"] = written_bytes_.load();
  stats["object_store_rejected_bytes"] = queue_.rejected_bytes();
  stats["object_store_skipped_bytes"] = queue_.dropped_bytes() + abandoned_bytes_;
}

}  // namespace tiffin::object_store
