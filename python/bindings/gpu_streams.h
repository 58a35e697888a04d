// Orders a call after the work that a framework has queued on a tensor's GPU. These classes need
// the GIL, and work on any thread, whatever its current device is.
#pragma once

#include <cstdint>

#include "module.h"
#include "tiffin/gpu.h"

namespace tiffin::python {

// Makes a PyTorch tensor's GPU the thread's current device for this scope, because PyTorch exports
// only tensors of the current device. It does nothing for any other object.
class TensorDeviceScope {
 public:
  explicit TensorDeviceScope(nb::handle tensor);
  TensorDeviceScope(const TensorDeviceScope&) = delete;
  TensorDeviceScope& operator=(const TensorDeviceScope&) = delete;
  ~TensorDeviceScope();

 private:
  nb::object context_;
};

// Chooses one stream that is ordered after the pending work on all of a call's tensors.
class CallStream {
 public:
  // All tensors must be on the same GPU.
  void add(nb::handle tensor, int ordinal);
  // Records an event on the stream, and returns the tensors' GPU ordered after that event.
  Gpu mark() const;

 private:
  int ordinal_ = kHost;
  std::uintptr_t stream_ = 0;
  bool is_torch_stream_ = false;
};

}  // namespace tiffin::python
