// Converts Python's descriptions of a KV cache (layouts, prompts, pages) to the library's types.
#pragma once

#include <memory>

#include "borrowed.h"

namespace tiffin::python {

template <class Pages>
struct BorrowedPages {
  // Returns nullopt for pages in host memory. Otherwise returns their GPU, ordered after the work
  // that is queued on the current stream.
  std::optional<Gpu> mark() const {
    if (gpu == kHost) return std::nullopt;
    CallStream stream;
    stream.add(any_tensor, gpu);
    return stream.mark();
  }

  std::shared_ptr<BorrowedMemory> memory;
  Pages pages;
  nb::object any_tensor;
  int gpu;
};
using PythonPages = BorrowedPages<kv::Pages>;

// These raise if an argument has the wrong type or is out of range.
std::string to_text(nb::handle text, const char* name);
std::uint64_t to_count(nb::handle count, const char* name);
std::uint32_t uint32_field(nb::handle owner, const char* field);
kv::Context context_of(nb::handle adapter, nb::handle salt, nb::handle media);

}  // namespace tiffin::python
