// BatchWriter stores many values by reserving, filling and committing. With a GPU it works in
// windows, and reserves or commits one window while the GPU copies another. PipelinedPut does the
// same for host memory, as far as the store has space.
#pragma once

#include <vector>

#include "client/copier.h"

namespace tiffin::client {

class BatchWriter {
 public:
  // `request` must have no items. If it is atomic, add() may be called only once.
  BatchWriter(Call& call, wire::Reserve request);

  // The number of bytes that the next add() should have, if the caller has that many.
  std::uint64_t window_bytes() const { return window_bytes_; }
  // The values' memory must stay valid until finish(), and the rest of `items` until this returns.
  Status add(std::span<const PutItem> items);
  // Returns one result for each item that was added.
  Batch<bool> finish();

 private:
  // A reservation that is being filled.
  struct Window {
    explicit Window(Call& call) : cancel_guard(call.session()), copier(call, Direction::kToHost) {}

    CancelGuard cancel_guard;
    Copier copier;  // Declared after the guard, so that the GPU finishes before a Cancel is sent.
    std::vector<std::size_t> granted;  // Indices into `results_`.
    std::uint64_t bytes = 0;
  };

  const PutItem& item(std::size_t i) const { return items_[i - first_item_]; }
  wire::Reserve::Item wire_item(std::size_t i) const;
  Status store_next_window(std::vector<std::size_t>& left);
  Status fill(Window& window);
  Status commit_open_window();
  void fail_as_full(const std::vector<std::size_t>& indices);

  Call& call_;
  wire::Reserve request_;
  bool may_wait_;
  bool is_pipelined_;
  std::uint64_t window_bytes_;
  std::span<const PutItem> items_;  // The items of the current add().
  std::size_t first_item_ = 0;      // The index of `items_[0]` in `results_`.
  std::vector<Result<bool>> results_;
  kernels::CopyPlan plan_;
  std::unique_ptr<Window> open_;
  bool out_of_time_ = false;  // The deadline passed during a wait for free space.
};

}  // namespace tiffin::client
