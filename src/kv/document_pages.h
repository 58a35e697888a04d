// The internal state of DocumentPages: one rank's tensors, addressed by head and token.
#pragma once

#include <algorithm>

#include "tiffin/documents.h"
#include "util/kernels/rotation.h"

namespace tiffin::kv {

struct DocumentPages::State {
  struct Tensor {
    std::size_t heads() const { return paged.axes[1].length; }
    std::size_t page_tokens() const { return paged.axes[2].length; }
    std::size_t row_bytes() const { return paged.axes[3].length * paged.element_bytes; }

    // Calls `visit(first_token, rows)` for each page that holds tokens of `head` in [start, stop).
    template <class Visitor>
    void for_each_page(std::span<const PageId> pages, std::size_t head, std::uint64_t start,
                       std::uint64_t stop, Visitor visit) const {
      const auto along = [&](std::size_t axis, std::uint64_t steps) {
        return static_cast<std::ptrdiff_t>(steps) * paged.axes[axis].stride;
      };
      while (start < stop) {
        const std::uint64_t within = start % page_tokens();
        const std::uint64_t count = std::min(page_tokens() - within, stop - start);
        std::byte* const first =
            paged.data + along(0, pages[start / page_tokens()]) + along(1, head) + along(2, within);
        visit(start, Target{first, row_bytes(), count, paged.axes[2].stride});
        start += count;
      }
    }

    PagedTensor paged;
    std::uint32_t table;
    kernels::DType element_type = {};
    std::optional<std::size_t> rotary = std::nullopt;  // An index into `rotaries`.
  };

  std::vector<Tensor> tensors;
  std::vector<Rotary> rotaries;  // Deduplicated, so that layers share their cos/sin caches.
  std::string format;
  std::uint64_t token_bytes = 0;
  bool writable = true;
  std::optional<Gpu> gpu = std::nullopt;
};

}  // namespace tiffin::kv
