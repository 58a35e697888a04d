#include "gpu_streams.h"

#include <algorithm>

#include "calls.h"
#include "tensor_flags.h"

namespace tiffin::python {
namespace {

// DLPack and CUDA have the same number for the legacy default stream, which PyTorch calls 0.
constexpr std::uintptr_t kDefaultStream = 1;

// Returns `torch.cuda` if the object is a PyTorch tensor on a GPU, and otherwise None.
nb::object torch_cuda_of(nb::handle object) {
  if (!has_flag(object, "is_cuda")) return nb::none();
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!torch.is_valid() || !nb::isinstance(object, torch.attr("Tensor"))) return nb::none();
  return torch.attr("cuda");
}

}  // namespace

TensorDeviceScope::TensorDeviceScope(nb::handle tensor) {
  const nb::object cuda = torch_cuda_of(tensor);
  if (cuda.is_none()) return;
  const nb::object context = cuda.attr("device")(tensor.attr("get_device")());
  context.attr("__enter__")();
  context_ = context;
}

TensorDeviceScope::~TensorDeviceScope() {
  if (!context_.is_valid()) return;
  PyObject* const result =
      PyObject_CallMethod(context_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
  if (result == nullptr) PyErr_WriteUnraisable(context_.ptr());
  Py_XDECREF(result);
}

void CallStream::add(nb::handle tensor, int ordinal) {
  const nb::object cuda = torch_cuda_of(tensor);
  if (ordinal_ == kHost) {
    // The event is recorded on PyTorch's own stream, so the default stream need not wait for it.
    is_torch_stream_ = !cuda.is_none();
    stream_ = kDefaultStream;
    if (is_torch_stream_) {
      const nb::object current = cuda.attr("current_stream")(ordinal);
      stream_ = std::max(stream_, nb::cast<std::uintptr_t>(current.attr("cuda_stream")));
    }
    ordinal_ = ordinal;
  }
  if (is_torch_stream_ && !cuda.is_none()) return;
  // An export to a stream makes that stream wait for the framework's current one.
  const TensorDeviceScope scope(tensor);
  detached(tensor).attr("__dlpack__")(nb::arg("stream") = stream_);
}

Gpu CallStream::mark() const {
  return value_or_raise(without_gil([&]() -> Result<Gpu> {
    const Result<Gpu> gpu = Gpu::open(ordinal_);
    return gpu.ok() ? gpu->after(stream_) : gpu;
  }));
}

}  // namespace tiffin::python
