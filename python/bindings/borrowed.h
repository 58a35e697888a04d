// Converts Python's keys, buffers and tensors to the library's types without copying their bytes.
#pragma once

#include <cstdint>
#include <forward_list>
#include <memory_resource>
#include <string>
#include <string_view>
#include <vector>

#include "gpu_streams.h"
#include "module.h"
#include "tiffin/kv.h"

namespace tiffin::python {

std::string class_name(nb::handle object);

// The view is valid for as long as `key` lives.
Result<std::string_view> key_of(nb::handle key);

// The same for the usual case, without the cost of a Result. Returns an empty view otherwise.
inline std::string_view text_key_of(nb::handle key) {
  Py_ssize_t size = 0;
  if (!PyUnicode_CheckExact(key.ptr())) return {};
  const char* const text = PyUnicode_AsUTF8AndSize(key.ptr(), &size);
  if (text != nullptr) return {text, static_cast<std::size_t>(size)};
  PyErr_Clear();
  return {};
}

// Copies the items, so other threads cannot change them. Raises for a str, bytes or non-iterable.
nb::tuple to_tuple(nb::handle sequence, const char* name);

// Keeps buffers and DLPack tensors exported until it is destroyed, which needs the GIL.
class BorrowedMemory {
 public:
  BorrowedMemory() = default;
  BorrowedMemory(const BorrowedMemory&) = delete;
  BorrowedMemory& operator=(const BorrowedMemory&) = delete;
  ~BorrowedMemory();

  struct Tensor : kv::PagedTensor {
    char kind = 0;  // 'i' or 'u' for integers.
  };
  Result<Tensor> tensor(nb::handle object);

  // Appends the memory of a buffer, a tensor or a list of them, in row-major order.
  Status append(nb::handle value, std::vector<Source>& regions);
  Status append(nb::handle value, std::vector<Target>& regions);
  // Returns nullopt if the appended memory is on the host. Otherwise returns its GPU, ordered after
  // the work that is queued on the tensors' streams.
  std::optional<Gpu> gpu() const;
  // Returns PutOptions::element_bytes for the largest buffer or tensor that was appended.
  unsigned element_bytes() const;

 private:
  template <class Byte>
  Status append_piece(nb::handle piece, std::vector<BasicRegion<Byte>>& regions);
  template <class Byte>
  Status append_pieces(nb::handle value, std::vector<BasicRegion<Byte>>& regions);
  void note_elements(std::size_t element_bytes, std::size_t total_bytes);
  Status require_device(int gpu);
  Result<const Py_buffer*> export_buffer(nb::handle object);
  Result<Tensor> export_dlpack(nb::handle object);

  // A Py_buffer may point into itself, so it must not move. The pool saves an allocation for each.
  std::pmr::monotonic_buffer_resource pool_;
  std::pmr::forward_list<Py_buffer> buffers_{&pool_};
  std::vector<std::shared_ptr<void>> tensors_;
  std::optional<int> gpu_;  // The device that all appended memory is on.
  CallStream stream_;
  std::size_t largest_bytes_ = 0;
  std::size_t element_bytes_of_largest_ = 1;
};

inline CallOptions on_gpu(CallOptions options, const std::optional<Gpu>& gpu) {
  options.gpu = gpu;
  return options;
}

// Reads token ids or page numbers from a sequence of ints or a 1-D integer tensor, or raises. With
// `allow_gaps`, -1 and None stand for kv::kNoPage.
std::vector<std::uint32_t> to_uint32s(nb::handle numbers, const char* name,
                                      bool allow_gaps = false);

}  // namespace tiffin::python
