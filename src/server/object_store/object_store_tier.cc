#include "server/object_store/object_store_tier.h"

namespace tiffin::object_store {
namespace {

// The index takes at most a thirty-second of the arena's size, or 24 MiB on a small node.
std::uint64_t max_indexed_blocks(std::uint64_t memory_bytes) {
  return std::max(memory_bytes / 32, 24 * kMiB) / PackIndex::kBytesPerBlock;
}

}  // namespace

Result<std::unique_ptr<s3::Bucket>> ObjectStoreTier::open_bucket(
    const ObjectStoreOptions& options) {
  constexpr unsigned kMaxConnections = 1024;
  if (options.url.empty()) {
    if (options.size_bytes)
      return invalid("an object store's size is given, but no URL; give both");
    return std::unique_ptr<s3::Bucket>();
  }
  if (options.connections < 1 || options.connections > kMaxConnections) {
    return invalid("the object store has {} connections; give 1 to {}", options.connections,
                   kMaxConnections);
  }
  if (options.size_bytes && *options.size_bytes < kMinSizeLimit) {
    return invalid("the object store's size is {}; give at least {}",
                   format_size(*options.size_bytes), format_size(kMinSizeLimit));
  }
  return s3::Bucket::open(options.url, options.allow_plaintext);
}

ObjectStoreTier::ObjectStoreTier(LockedStore& locked_store, std::unique_ptr<s3::Bucket> bucket,
                                 const NodeOptions& options, CommitBlocks commit)
    : bucket_(std::move(bucket)),
      context_{locked_store, *bucket_, PackIndex(max_indexed_blocks(locked_store.capacity())),
               ReadHealth(options.object_store.connections)},
      synchronizer_(context_, epochs_, options.object_store.size_bytes),
      upload_queue_(locked_store.objects(), epochs_, locked_store.capacity(),
                    options.disk_admission),
      uploader_(context_, epochs_, upload_queue_, options.object_store.connections),
      reader_(context_, epochs_, upload_queue_, std::move(commit)),
      loader_(context_, epochs_, reader_, options.object_store.connections) {
  context_.request_sync = [this] { synchronizer_.wake(); };
  locked_store.set_object_store_url(bucket_->url());
  locked_store.store().watch(upload_queue_);
  locked_store.store().set_invalidation_listener([this](const NamespaceSet& namespaces) {
    reader_.on_invalidate();
    // Blocks that are put before this node knows the new epoch cannot be uploaded.
    epochs_.begin_confirming(marker_of(namespaces));
  });
}

Status ObjectStoreTier::start() {
  TIFFIN_TRY(synchronizer_.start());
  TIFFIN_TRY(uploader_.start());
  return synchronizer_.await_first_sync(Clock::now() + std::chrono::seconds(2));
}

void ObjectStoreTier::stop() {
  if (std::exchange(is_stopped_, true)) return;
  bucket_->cancel();
  epochs_.stop();
  loader_.stop();
  uploader_.stop();
  synchronizer_.stop();
  const StoreLock lock(context_.locked_store);
  context_.locked_store.store().unwatch(upload_queue_);
  context_.locked_store.store().set_invalidation_listener(nullptr);
}

Stats ObjectStoreTier::stats() const {
  const PackIndex::Usage usage = context_.index.usage();
  Stats stats{
      {"object_store_available", std::uint64_t{context_.health.is_available()}},
      {"object_store_capacity_bytes", context_.size_limit.load()},
      {"object_store_used_bytes", usage.bytes},
      {"object_store_packs", usage.packs},
      {"object_store_unread_packs", usage.unread_packs},
      {"object_store_blocks", usage.blocks},
      {"object_store_deleted_packs", synchronizer_.deleted_packs()},
      {"object_store_declined_loads", loader_.declined_loads()},
      {"object_store_requests", bucket_->requests()},
      {"object_store_failed_requests", bucket_->failed_requests()},
      {"object_store_errors", context_.errors.count()},
  };
  uploader_.add_stats(stats);
  reader_.add_stats(stats);
  return stats;
}

}  // namespace tiffin::object_store
