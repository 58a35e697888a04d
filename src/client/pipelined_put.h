// PipelinedPut stores a batch of values in a local node, window by window. The node reserves
// the next windows and commits the earlier ones while the client copies, so neither waits for the
// other. Each request is small, so it delays the node's other clients little.
//
// It is only for a store that has space. It stops at the first item that does not fit, because a
// later window must not overtake that item, and leaves the rest to BatchWriter.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "client/copier.h"
#include "client/put_batch.h"
#include "util/kernels/copy_stream.h"

namespace tiffin::client {

class PipelinedPut {
 public:
  // `request` has the put's options. `results` has an element for each item.
  PipelinedPut(Call& call, const wire::Reserve& request, const PutBatch& batch,
               std::span<Result<bool>> results);

  // Stores the items with these indices, and leaves in `indices` those that it did not attempt or
  // that did not fit. It attempts none if the put is not suited to a pipeline.
  Status run(std::vector<std::size_t>& indices);

 private:
  struct Window {
    explicit Window(Call& call) : cancel_guard(call.session()), copier(call, Direction::kToHost) {}

    CancelGuard cancel_guard;
    Channel::PendingRequest reserve;
    Channel::PendingRequest commit;
    std::span<const std::size_t> indices;
    std::vector<std::size_t> granted;
    kernels::CopyPlan plan;  // For a copy on the host.
    // For a copy from a GPU. It follows the guard, so that the GPU ends before a Cancel is sent.
    Copier copier;
  };

  // Returns the next window's share of `unrequested_`.
  std::size_t next_window_size() const;
  std::uint64_t max_window_bytes() const;
  unsigned copy_threads() const;
  bool is_suitable() const;
  Status copy_from_host(kernels::CopyStream& stream);
  Status copy_from_gpu();
  // Keeps up to `count` requests ahead of the copy.
  Status request_windows(std::size_t count);
  Status plan_copies(Window& window, kernels::CopyPlan& plan);
  // Commits the put's first `copied` windows, and sends all queued requests.
  Status send_commits(std::size_t copied);
  Status await_oldest_commit();

  Call& call_;
  Session& session_ = call_.session();
  wire::Reserve request_;
  const PutBatch& batch_;
  std::span<Result<bool>> results_;
  std::span<const std::size_t> indices_;
  std::span<const std::size_t> unrequested_;
  std::vector<std::size_t> left_;
  std::uint64_t bytes_ = 0;
  std::uint64_t requested_bytes_ = 0;
  // The first `committing_` have sent their commits, and the first `planned_` have their space.
  std::deque<Window> windows_;
  std::size_t committing_ = 0;
  std::size_t planned_ = 0;
  std::size_t commits_sent_ = 0;
};

}  // namespace tiffin::client
