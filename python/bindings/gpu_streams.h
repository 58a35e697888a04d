// Orders a call after the work that a framework has queued on a tensor's GPU. These need the GIL,
// and work on any thread, whatever its current device is.
#pragma once

#include <cstdint>

#include "module.h"
#include "tiffin/gpu.h"

namespace tiffin::python {

// While it lives, a PyTorch tensor's GPU is the thread's current one, since PyTorch exports a
// tensor of no other. It does nothing for any other object.
class TensorDeviceScope {
 public:
  explicit TensorDeviceScope(nb::handle tensor);
  TensorDeviceScope(const TensorDeviceScope&) = delete;
  TensorDeviceScope& operator=(const TensorDeviceScope&) = delete;
  ~TensorDeviceScope();

 private:
  nb::object context_;
};

// One stream that follows the pending work on all of a call's tensors.
class CallStream {
 public:
  // All tensors are on the same GPU.
  void add(nb::handle tensor, int ordinal);
  // That GPU, after the work that was queued so far.
  Gpu mark() const;

 private:
  int ordinal_ = kHost;
  std::uintptr_t stream_ = 0;
  bool is_torch_stream_ = false;
};

}  // namespace tiffin::python
