// The internal state of Pages: the address and strides of each layer's pages on one rank.
#pragma once

#include <cstdint>
#include <vector>

#include "tiffin/kv.h"
#include "util/kernels/strided.h"

namespace tiffin::kv {

struct Pages::State {
  struct Layer {
    template <class Byte>
    void append_regions(PageId number, std::vector<BasicRegion<Byte>>& regions) const {
      page.append_regions<Byte>(data + (number * page_stride), regions);
    }

    std::byte* data;
    std::ptrdiff_t page_stride;
    kernels::StridedShape page;
  };

  struct GroupMemory {
    // Appends the regions of one block, which consists of `page` in every layer.
    template <class Byte>
    void append_regions(PageId page, std::vector<BasicRegion<Byte>>& regions) const {
      for (const Layer& layer : layers) layer.append_regions(page, regions);
    }

    // Returns false for a group of another pipeline stage.
    bool is_on_rank() const { return !layers.empty(); }

    std::vector<Layer> layers;
    std::size_t page_count = 0;
    std::uint32_t shard = 0;
    std::optional<bool> shared;  // As in GroupPages.
  };

  Layout layout;
  std::vector<GroupMemory> groups;
  bool writable = true;
  std::optional<Gpu> gpu = std::nullopt;
};

}  // namespace tiffin::kv
