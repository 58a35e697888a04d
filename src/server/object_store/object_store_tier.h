// The object-store tier keeps KV blocks in an S3 bucket, which outlives the nodes and which several
// clusters can share. Start reading here.
//
// The store does not know the tier. The UploadQueue watches the store, and the Uploader writes what
// it selects as packs. The Synchronizer lists the bucket into the PackIndex, from which the Loader
// answers lookups. The RangeReader then puts the blocks into the store, as a client would.
#pragma once

#include "server/object_store/loader.h"
#include "server/object_store/synchronizer.h"
#include "server/object_store/uploader.h"

namespace tiffin::object_store {

class ObjectStoreTier {
 public:
  // Checks the options, and sends no request. Returns null if they name no bucket.
  static Result<std::unique_ptr<s3::Bucket>> open_bucket(const ObjectStoreOptions& options);

  // Call it before the store has any objects.
  ObjectStoreTier(LockedStore& locked_store, std::unique_ptr<s3::Bucket> bucket,
                  const NodeOptions& options, CommitBlocks commit) TIFFIN_REQUIRES(store_mutex);
  ObjectStoreTier(const ObjectStoreTier&) = delete;
  ObjectStoreTier& operator=(const ObjectStoreTier&) = delete;
  ~ObjectStoreTier() { stop(); }

  // Blocks for up to 2 s, so that a new node serves hits at once. Fails only if the settings are
  // wrong; a bucket that cannot be reached is tried again in the background.
  Status start();
  // Uploads the queued blocks for up to 30 s.
  void drain() { uploader_.drain(Clock::now() + std::chrono::seconds(30)); }
  // No callback runs after this has returned. The caller must not hold the store's lock.
  void stop();

  Loader& loader() { return loader_; }
  // Makes the namespaces' blocks in the bucket invalid, and calls back on another thread.
  Status invalidate(const NamespaceSet& namespaces, Time deadline,
                    const std::function<void(Status)>& callback) {
    return epochs_.advance(marker_of(namespaces), deadline, callback);
  }
  Stats stats() const TIFFIN_REQUIRES(store_mutex);

 private:
  const std::unique_ptr<s3::Bucket> bucket_;
  Context context_;
  Epochs epochs_{context_};
  Synchronizer synchronizer_;
  UploadQueue upload_queue_;
  Uploader uploader_;
  RangeReader reader_;
  Loader loader_;
  bool is_stopped_ = false;
};

}  // namespace tiffin::object_store
