// Turns the UploadQueue's batches into packs, and uploads them on several threads.
#pragma once

#include "server/object_store/upload_queue.h"
#include "util/periodic_thread.h"

namespace tiffin::object_store {

class Uploader {
 public:
  Uploader(Context& context, Epochs& epochs, UploadQueue& queue, unsigned connections);

  Status start();
  // Uploads what is queued, but returns at `deadline`, or as soon as an upload fails.
  void drain(Time deadline);
  // Call it after Bucket::cancel().
  void stop();
  void add_stats(Stats& stats) const TIFFIN_REQUIRES(store_mutex);

 private:
  void dispatch(bool close_all) TIFFIN_REQUIRES(store_mutex);
  void run();
  void upload(Batch& batch);
  // Adds blocks of up to `max_bytes`, and returns their size.
  std::uint64_t add_blocks(PackBuilder& pack, const Batch& batch, std::span<const BlockKey> keys,
                           Epochs::Generation since, std::uint64_t max_bytes);
  bool put_pack(const std::string& namespace_name, const NamespaceEpoch& scope, PackBuilder& pack);

  Context& context_;
  Epochs& epochs_;
  UploadQueue& queue_ TIFFIN_GUARDED_BY(store_mutex);
  std::uint64_t uploading_bytes_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  std::atomic<std::uint64_t> failures_ = 0;
  std::atomic<std::uint64_t> uploaded_bytes_ = 0;
  std::atomic<std::uint64_t> written_bytes_ = 0;
  std::atomic<std::uint64_t> abandoned_bytes_ = 0;
  std::atomic<bool> is_stopped_ = false;
  TaskQueue workers_;
  PeriodicThread thread_;
};

}  // namespace tiffin::object_store
