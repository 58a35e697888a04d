// The internal state of Pages: the address and strides of each layer's pages on one rank.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kv/stored_objects.h"
#include "util/kernels/strided.h"

namespace tiffin::kv {

struct Pages::State {
  // The position of one block of one shard in each tensor of a group, as indices into its axes.
  struct Position {
    std::ptrdiff_t page;
    std::ptrdiff_t head;
    std::ptrdiff_t token;
  };

  struct Layer {
    std::byte* address(const Position& at) const {
      return data + (at.page * page_stride) + (at.head * head_stride) + (at.token * token_stride);
    }

    std::byte* data;
    std::ptrdiff_t page_stride;
    std::ptrdiff_t head_stride;   // 0 unless the group is canonical.
    std::ptrdiff_t token_stride;  // The same.
    kernels::StridedShape block;  // One block of one shard.
  };

  struct GroupMemory {
    // Numbers the places that the tensors have for a block.
    std::uint64_t slot_of(PageId page, std::uint32_t block) const {
      return (std::uint64_t{page} * blocks_per_page) + (block % blocks_per_page);
    }

    Position position_of(PageId page, std::uint32_t block, std::uint32_t held_shard) const {
      const auto token = static_cast<std::ptrdiff_t>(slot_of(page, block)) * block_tokens;
      return {token / tensor_tokens, held_shard - shard, token % tensor_tokens};
    }

    // Calls `visit(Target)` for each region of a block in these layers, which are within `range`.
    template <class Visitor>
    void for_each_region(const Position& at, LayerRange wanted, Visitor visit) const {
      for (const Layer& layer :
           std::span(layers).subspan(wanted.first - range.first, wanted.size()))
        layer.block.for_each_region(layer.address(at), visit);
    }

    template <class Byte>
    void append_regions(const Position& at, LayerRange wanted,
                        std::vector<BasicRegion<Byte>>& regions) const {
      for_each_region(at, wanted, [&](const Target& region) {
        regions.push_back({region.data, region.run_bytes, region.runs, region.stride});
      });
    }

    // Returns false for a group of another pipeline stage.
    bool is_on_rank() const { return !layers.empty(); }

    std::vector<Layer> layers;
    LayerRange range;            // The layers that `layers` stands for.
    std::size_t page_count = 0;  // The pages that a page table can name.
    std::uint32_t blocks_per_page = 1;
    std::ptrdiff_t block_tokens = 1;
    std::ptrdiff_t tensor_tokens = 1;  // The tokens in one entry of the tensors' first axis.
    // This rank holds `shards` shards, from number `shard` on.
    std::uint32_t shard = 0;
    std::uint32_t shards = 1;
    // These are as in GroupPages.
    std::optional<bool> shared;
    std::uint32_t saver = 0;
    std::uint32_t savers = 1;
  };

  Layout layout;
  std::vector<GroupMemory> groups;
  bool writable = true;
  std::optional<Gpu> gpu = std::nullopt;
};

}  // namespace tiffin::kv
