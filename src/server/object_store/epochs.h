// The namespaces' epochs, by which an invalidation reaches every node that shares the bucket.
//
// An invalidation overwrites the marker of its set of namespaces with random bytes. A namespace's
// epoch combines the hashed ETags of the markers of all sets that contain it. Two rules then keep
// an invalidated block from returning:
// - A block is uploaded only under the epoch that this node knew when the block was put. An epoch
//   cannot be known before it has begun, so an old block never gets a new epoch.
// - A load reads the markers again before it commits anything.
#pragma once

#include <map>

#include "server/object_store/context.h"
#include "util/task_queue.h"

namespace tiffin::object_store {

inline constexpr std::string_view kMetadataFolder = "v1/metadata/";
inline constexpr std::string_view kMarkersFolder = "epochs/";  // Within kMetadataFolder.
// A load relies on a read of the marker for at most this long after that read has begun.
inline constexpr std::chrono::seconds kConfirmationLifetime{1};

std::uint64_t epoch_of_etag(std::string_view etag);

// Thread-safe.
class Epochs {
 public:
  // Counts the changes of epoch that this node has seen, in any namespace.
  using Generation = std::uint32_t;
  using Markers = std::map<NamespaceDigest, std::uint64_t>;
  struct Known {
    NamespaceEpoch scope;
    Generation since = 0;  // Blocks that were put in this generation or later belong to the epoch.
    bool is_ending = false;  // This node has yet to write the marker of an invalidation.
    std::vector<NamespaceEpoch> markers;  // The parts of the epoch.
  };

  explicit Epochs(Context& context) : context_(context) {}

  Generation generation() const { return generation_; }
  Known known(std::string_view namespace_name);
  static std::uint64_t epoch_in(const Markers& markers, std::string_view namespace_name);
  // `markers` are all that the bucket had at `listed_at`, or later.
  void apply_listing(const Markers& markers, Time listed_at);

  // Starts a new epoch, and calls back on another thread when the marker is written or that has
  // failed. After a failure, nothing of the namespace is loaded until retry_markers() succeeds.
  Status advance(const NamespaceDigest& digest, Time deadline,
                 const std::function<void(Status)>& callback);
  void retry_markers();

  // Starts a read of the marker, so that confirm() will not have to wait for as long.
  void begin_confirming(const NamespaceDigest& digest);
  // Returns whether recent reads of the markers, which began at `not_before` or later, have shown
  // this epoch. Waits for them if necessary, for up to 4 s.
  bool confirm(const Known& known, Time not_before);
  // Call it after Bucket::cancel().
  void stop();

 private:
  struct State {
    std::uint64_t epoch = 0;
    Generation since = 0;
    Time changed_at;
    Time confirmed_at;  // When the last successful read of the marker began.
    Time failed_at;
    bool is_reading = false;
    unsigned marker_writes = 0;       // Those that are queued or running.
    std::uint64_t invalidations = 0;  // Those that this node has been asked for,
    std::uint64_t written = 0;        // and how many of them a written marker covers.
  };

  bool observe(State& state, std::uint64_t epoch, Time asked_at);
  Status write_marker(const NamespaceDigest& digest, Time deadline);
  void begin_read(const NamespaceDigest& digest, State& state);

  Context& context_;
  std::atomic<Generation> generation_ = 0;
  std::mutex mutex_;  // Guards the next three members.
  ConditionVariable changed_;
  std::map<NamespaceDigest, State> states_;
  bool is_stopped_ = false;
  TaskQueue reads_{"tiffin-s3-epoch", 16, 4096};
  TaskQueue writes_{"tiffin-s3-epoch", 16, 1024};
};

}  // namespace tiffin::object_store
