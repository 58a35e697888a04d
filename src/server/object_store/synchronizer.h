// Keeps the index and the epochs up to date by listing the bucket, and deletes garbage: the packs
// of ended epochs, and the oldest packs beyond the size limit. Every node does this, with no
// leader.
#pragma once

#include "server/object_store/epochs.h"
#include "util/periodic_thread.h"

namespace tiffin::object_store {

class Synchronizer {
 public:
  // `size_to_set` is stored in the bucket as its size limit.
  Synchronizer(Context& context, Epochs& epochs, std::optional<std::uint64_t> size_to_set)
      : context_(context), epochs_(epochs), size_to_set_(size_to_set) {}

  Status start();
  // Waits until the first listing's packs are indexed or it has failed, but not beyond `deadline`.
  // Fails only if the settings are wrong.
  Status await_first_sync(Time deadline);
  void wake() { thread_.wake(); }
  // Call it after Bucket::cancel().
  void stop();
  std::uint64_t deleted_packs() const { return deleted_packs_; }

 private:
  // A position in the listing of the packs.
  struct Cursor {
    std::string token;  // Empty at the start and at the end.
    std::string last_name;
    std::uint64_t last_unix_ms = UINT64_MAX;
  };

  Time run();
  Status sync();
  Status list_packs(Cursor& cursor);
  Status list_new_packs();
  Status continue_full_listing();
  Result<Epochs::Markers> list_metadata();
  Status read_size_limit(const std::string& etag);
  Status delete_beyond(const std::string& last_kept);
  void delete_later(std::string name);
  void read_tables();
  void report_foreign(std::string_view folder, std::string_view name);

  Context& context_;
  Epochs& epochs_;
  std::atomic<std::uint64_t> deleted_packs_ = 0;

  // Only the thread uses these.
  std::optional<std::uint64_t> size_to_set_;
  std::optional<std::string> size_etag_;
  std::uint64_t listed_until_ms_ = 0;  // When the last listing of new packs began.
  Cursor full_listing_;
  Time next_full_listing_;
  Time not_before_;
  std::set<std::string> reported_foreign_;
  bool is_failing_ = false;

  std::mutex mutex_;  // Guards the next two members.
  std::optional<Status> first_result_;
  std::set<std::string> deleting_;

  TaskQueue table_reads_{"tiffin-s3-index", 32, 32};
  TaskQueue deletions_{"tiffin-s3-gc", 16, PackIndex::kMaxPacks};
  PeriodicThread thread_;
};

}  // namespace tiffin::object_store
