// Stores many values: reserve, fill, commit. With a GPU it works in windows, and reserves and
// commits for some while the bytes of another are crossing the bus.
#pragma once

#include <optional>
#include <vector>

#include "client/copier.h"

namespace tiffin::client {

class BatchWriter {
 public:
  // `request` has no items. An atomic one takes a single add().
  BatchWriter(Call& call, wire::Reserve request);

  // How many bytes the next add() should have, for a caller that has more.
  std::uint64_t window_bytes() const { return window_bytes_; }
  // The memory of the values is borrowed until finish(), and all else until this returns.
  Status add(std::span<const PutItem> items);
  // One result for each item that was added.
  Batch<bool> finish();

 private:
  // A reservation that is being filled.
  struct Window {
    explicit Window(Call& call) : claim(call.connection()), copier(call, Direction::kToHost) {}

    Claim claim;
    Copier
        copier;  // After the claim, so that the GPU has finished before the node hears of an end.
    std::vector<std::size_t> granted;  // Positions among the results.
    std::uint64_t bytes = 0;
  };

  const PutItem& item(std::size_t at) const { return items_[at - first_item_]; }
  wire::Reserve::Item wire_item(std::size_t at) const;
  Status round(std::vector<std::size_t>& left);
  Status fill(Window& window);
  Status commit_open_window();
  void give_up(const std::vector<std::size_t>& positions);

  Call& call_;
  wire::Reserve request_;
  bool may_wait_;
  bool overlaps_;
  std::uint64_t window_bytes_;
  std::span<const PutItem> items_;  // Of the current add().
  std::size_t first_item_ = 0;      // Its first position among the results.
  std::vector<Result<bool>> results_;
  kernels::CopyPlan plan_;
  std::unique_ptr<Window> open_;
  bool out_of_time_ = false;  // The deadline passed in a wait for room.
};

}  // namespace tiffin::client
