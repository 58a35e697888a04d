// Python's keys and memory, as the library takes them.
#pragma once

#include <cstdint>
#include <forward_list>
#include <string>
#include <string_view>
#include <vector>

#include "gpu_streams.h"
#include "module.h"
#include "tiffin/kv.h"

namespace tiffin::python {

std::string class_name(nb::handle object);

// Valid as long as `key` lives.
Result<std::string_view> key_of(nb::handle key);

// A copy that other threads cannot change. Raises for a str, bytes or anything not iterable.
nb::tuple items_of(nb::handle sequence, const char* name);

// Keeps buffers and DLPack tensors exported until it is destroyed, which needs the GIL.
class Borrowed {
 public:
  Borrowed() = default;
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed();

  struct Tensor : kv::PagedTensor {
    char kind = 0;  // 'i' or 'u' for integers.
  };
  Result<Tensor> tensor(nb::handle object);

  // Appends the memory of a buffer, a tensor or a list of them, in row-major order.
  Status append(nb::handle value, std::vector<Source>& regions);
  Status append(nb::handle value, std::vector<Target>& regions);
  // Nothing if what was appended is in the host's memory. Otherwise its GPU, after the work that
  // the tensors' streams have been given.
  std::optional<Gpu> gpu() const;

 private:
  template <class Byte>
  Status append_piece(nb::handle piece, std::vector<BasicRegion<Byte>>& regions);
  template <class Byte>
  Status append_pieces(nb::handle value, std::vector<BasicRegion<Byte>>& regions);
  Status keep_to(int gpu);
  Result<const Py_buffer*> export_buffer(nb::handle object);
  Result<Tensor> export_dlpack(nb::handle object);

  std::forward_list<Py_buffer> buffers_;
  std::vector<std::shared_ptr<void>> tensors_;
  std::optional<int> gpu_;  // Of all that was appended.
  CallStream stream_;
};

inline CallOptions on_gpu(CallOptions options, const std::optional<Gpu>& gpu) {
  options.gpu = gpu;
  return options;
}

// Token ids or page numbers, from a sequence of ints or a 1-D integer tensor. Raises otherwise.
// With `gaps`, -1 and None stand for kv::kNoPage.
std::vector<std::uint32_t> numbers_of(nb::handle numbers, const char* name, bool gaps = false);

}  // namespace tiffin::python
