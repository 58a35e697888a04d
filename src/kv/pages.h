#pragma once

#include <cstdint>
#include <vector>

#include "kernels/strided.h"
#include "tiffin/kv.h"

namespace tiffin::kv {

struct Pages::State {
  struct Layer {
    std::byte* data;
    std::ptrdiff_t page_stride;
    kernels::StridedShape page;
  };

  struct Part {
    // Appends the memory of one block: that page of every layer.
    template <class Byte>
    void append_regions(PageId page, std::vector<BasicRegion<Byte>>& regions) const {
      for (const Layer& layer : layers) {
        layer.page.append_regions<Byte>(layer.data + (page * layer.page_stride), regions);
      }
    }

    bool is_held() const { return !layers.empty(); }

    std::vector<Layer> layers;
    std::size_t page_count = 0;
    std::uint32_t shard = 0;
  };

  Layout layout;
  std::vector<Part> groups;
  bool writable = true;
};

}  // namespace tiffin::kv
