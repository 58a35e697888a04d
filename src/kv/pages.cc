#include "kv/pages.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "client/gpu/transfer.h"
#include "util/errors.h"
#include "util/kernels/copy.h"

namespace tiffin::kv {
namespace {

Status check_tensor(const Group& group, std::uint64_t element_bytes, const PagedTensor& tensor) {
  std::vector<std::uint64_t> shape;
  for (const Axis& axis : tensor.axes) shape.push_back(axis.length);
  if (shape.empty() || !std::ranges::equal(std::span(shape).subspan(1), group.page_shape)) {
    return invalid("a tensor of group '{}' has the shape [{}]; it must be [pages, {}]",
                   printable(group.name), fmt::join(shape, ", "),
                   fmt::join(group.page_shape, ", "));
  }
  if (tensor.element_bytes != element_bytes) {
    return invalid("a tensor of group '{}' has elements of {} bytes, but the layout's dtype is {}",
                   printable(group.name), tensor.element_bytes, group.dtype);
  }
  return {};
}

}  // namespace

Result<Pages> Pages::create(const Layout& layout, const std::vector<GroupPages>& groups) {
  if (groups.size() != layout.groups().size()) {
    return invalid("tensors were given for {} groups and the layout has {}; give a list for each",
                   groups.size(), layout.groups().size());
  }
  auto state = std::make_shared<State>(State{layout, {}});
  std::optional<int> gpu;
  for (std::size_t number = 0; number < groups.size(); ++number) {
    const Group& group = layout.groups()[number];
    const GroupPages& group_pages = groups[number];
    if (!group_pages.tensors.empty() && group_pages.tensors.size() != group.layers.size()) {
      return invalid("group '{}' has {} layers and {} tensors were given; give one for each",
                     printable(group.name), group.layers.size(), group_pages.tensors.size());
    }
    if (group_pages.shard >= group.shards) {
      return invalid("group '{}' has shards 0 to {}, and no shard {}", printable(group.name),
                     group.shards - 1, group_pages.shard);
    }
    State::GroupMemory memory{
        {}, std::numeric_limits<std::size_t>::max(), group_pages.shard, group_pages.shared};
    for (const PagedTensor& tensor : group_pages.tensors) {
      TIFFIN_TRY(check_tensor(group, layout.element_bytes(number), tensor));
      if (gpu.value_or(tensor.gpu) != tensor.gpu) {
        return invalid("the tensors are on several devices; make Pages for each rank");
      }
      gpu = tensor.gpu;
      memory.page_count = std::min(memory.page_count, tensor.axes[0].length);
      memory.layers.push_back({tensor.data,
                               tensor.axes[0].stride,
                               {std::span(tensor.axes).subspan(1), tensor.element_bytes}});
      state->writable = state->writable && tensor.writable &&
                        !kernels::may_overlap(tensor.axes, tensor.element_bytes);
    }
    state->groups.push_back(std::move(memory));
  }
  if (!gpu) return invalid("no group has tensors; give those of this rank's pipeline stage");
  if (*gpu != kHost) {
    TIFFIN_LET(opened, Gpu::open(*gpu));
    state->gpu = opened;
  }
  return Pages(std::move(state));
}

Status Pages::copy(std::size_t group, PageId from, PageId to) const {
  if (group >= state_->groups.size() || !state_->writable || from == to ||
      std::max(from, to) >= state_->groups[group].page_count) {
    return invalid("page {} of group {} cannot be copied to page {}; name two writable pages", from,
                   group, to);
  }
  std::vector<Source> sources;
  std::vector<Target> targets;
  state_->groups[group].append_regions(from, sources);
  state_->groups[group].append_regions(to, targets);
  kernels::CopyPlan plan;
  for (std::size_t i = 0; i < sources.size(); ++i) plan.copy(targets[i], sources[i]);
  if (const std::optional<Gpu>& gpu = state_->gpu) {
    gpu::Transfer transfer(gpu->device(), gpu::Direction::kWithinDevice, {});
    TIFFIN_TRY(transfer.start(plan.copies()));
    return transfer.finish();
  }
  plan.run_on_caller();
  return {};
}

}  // namespace tiffin::kv
