#include "kv/pages.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "client/gpu/transfer.h"
#include "util/errors.h"
#include "util/kernels/copy.h"

namespace tiffin::kv {
namespace {

std::vector<std::uint64_t> shape_of(const PagedTensor& tensor) {
  std::vector<std::uint64_t> shape;
  for (const Axis& axis : tensor.axes) shape.push_back(axis.length);
  return shape;
}

// `first` is the group's first tensor on this rank, which has passed this check or is `tensor`.
Status check_canonical_shape(const Group& group, const PagedTensor& first,
                             const PagedTensor& tensor) {
  const std::vector<std::uint64_t> shape = shape_of(tensor);
  if (shape.size() == 4 && shape[1] != 0 && shape[2] != 0 && shape[2] % group.block_tokens == 0 &&
      page_tokens(group) % shape[2] == 0 && shape[3] == group.page_shape[1] &&
      shape[1] == first.axes[1].length && shape[2] == first.axes[2].length) {
    return {};
  }
  return invalid(
      "a tensor of group '{}' has the shape [{}]; all must be the same [pages, heads, tokens, {}], "
      "where tokens is a multiple of {} that divides {}",
      printable(group.name), fmt::join(shape, ", "), group.page_shape[1], group.block_tokens,
      page_tokens(group));
}

Status check_tensor(const Group& group, const PagedTensor& first, const PagedTensor& tensor) {
  const std::vector<std::uint64_t> shape = shape_of(tensor);
  if (group.canonical) {
    TIFFIN_TRY(check_canonical_shape(group, first, tensor));
  } else if (shape.empty() || !std::ranges::equal(std::span(shape).subspan(1), group.page_shape)) {
    return invalid("a tensor of group '{}' has the shape [{}]; it must be [pages, {}]",
                   printable(group.name), fmt::join(shape, ", "),
                   fmt::join(group.page_shape, ", "));
  }
  if (tensor.element_bytes != dtype_bytes(group.dtype)) {
    return invalid("a tensor of group '{}' has elements of {} bytes, but the layout's dtype is {}",
                   printable(group.name), tensor.element_bytes, group.dtype);
  }
  return {};
}

Pages::State::Layer layer_of(const Group& group, const PagedTensor& tensor) {
  const std::vector<Axis>& axes = tensor.axes;
  if (!group.canonical)
    return {tensor.data, axes[0].stride, 0, 0, {std::span(axes).subspan(1), tensor.element_bytes}};
  const std::array block{Axis{group.block_tokens, axes[2].stride}, axes[3]};
  return {
      tensor.data, axes[0].stride, axes[1].stride, axes[2].stride, {block, tensor.element_bytes}};
}

Result<Pages::State::GroupMemory> memory_of(const Group& group, const GroupPages& given) {
  const std::string name = printable(group.name);
  Pages::State::GroupMemory memory;
  memory.range = layers_of_stage(group, given.stage);
  memory.page_count = std::numeric_limits<std::size_t>::max();
  memory.blocks_per_page = blocks_per_page(group);
  memory.block_tokens = memory.tensor_tokens = group.block_tokens;
  memory.shard = given.shard;
  memory.shared = given.shared;
  memory.saver = given.saver;
  memory.savers = given.savers;
  if (!given.tensors.empty() && given.tensors.size() != memory.range.size()) {
    return invalid("group '{}' has {} layers{} and {} tensors were given; give one for each", name,
                   memory.range.size(),
                   group.canonical ? fmt::format(" in stage {}", given.stage) : "",
                   given.tensors.size());
  }
  if (given.saver >= given.savers) {
    return invalid("group '{}' has no saver {} among {}; count them from 0", name, given.saver,
                   given.savers);
  }
  std::uint64_t shards = 1;
  for (const PagedTensor& tensor : given.tensors) {
    TIFFIN_TRY(check_tensor(group, given.tensors[0], tensor));
    std::size_t entries_per_page = 1;
    if (group.canonical) {
      shards = tensor.axes[1].length;
      memory.tensor_tokens = static_cast<std::ptrdiff_t>(tensor.axes[2].length);
      entries_per_page = page_tokens(group) / tensor.axes[2].length;
    }
    memory.page_count = std::min(memory.page_count, tensor.axes[0].length / entries_per_page);
    memory.layers.push_back(layer_of(group, tensor));
  }
  if (given.shard >= group.shards || shards > group.shards - given.shard) {
    return invalid("group '{}' has shards 0 to {}, and no shard {}", name, group.shards - 1,
                   given.shard + shards - 1);
  }
  memory.shards = static_cast<std::uint32_t>(shards);
  return memory;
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
    TIFFIN_LET(memory, memory_of(layout.groups()[number], groups[number]));
    state->groups.push_back(std::move(memory));
    for (const PagedTensor& tensor : groups[number].tensors) {
      if (gpu.value_or(tensor.gpu) != tensor.gpu) {
        return invalid("the tensors are on several devices; make Pages for each rank");
      }
      gpu = tensor.gpu;
      state->writable = state->writable && tensor.writable &&
                        !kernels::may_overlap(tensor.axes, tensor.element_bytes);
    }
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
  const State::GroupMemory& held = state_->groups[group];
  for (std::uint32_t block = 0; block < held.blocks_per_page && held.is_on_rank(); ++block) {
    for (std::uint32_t shard = held.shard; shard < held.shard + held.shards; ++shard) {
      held.append_regions(held.position_of(from, block, shard), held.range, sources);
      held.append_regions(held.position_of(to, block, shard), held.range, targets);
    }
  }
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
