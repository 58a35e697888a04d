// Python's descriptions of a model's cache, as the library takes them.
#pragma once

#include <memory>

#include "borrowed.h"

namespace tiffin::python {

template <class Pages>
struct BorrowedPages {
  // Nothing for pages in the host's memory. Otherwise their GPU, after the work that the current
  // stream has been given.
  std::optional<Gpu> mark() const {
    if (gpu == kHost) return std::nullopt;
    CallStream stream;
    stream.add(any_tensor, gpu);
    return stream.mark();
  }

  std::shared_ptr<Borrowed> memory;
  Pages pages;
  nb::object any_tensor;
  int gpu;
};
using PythonPages = BorrowedPages<kv::Pages>;

// These raise for a wrong type or range.
std::string text_of(nb::handle text, const char* name);
std::uint64_t count_of(nb::handle count, const char* name);
std::uint32_t number_of(nb::handle owner, const char* field);
kv::Context context_of(nb::handle adapter, nb::handle salt, nb::handle media);

inline nb::bytes bytes_of(const kv::Digest& digest) {
  return nb::bytes(digest.data(), digest.size());
}

}  // namespace tiffin::python
