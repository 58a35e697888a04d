#include "borrowed.h"

#include <nanobind/ndarray.h>

#include <cstring>
#include <limits>
#include <numeric>

#include "calls.h"
#include "tensor_flags.h"
#include "util/errors.h"
#include "util/kernels/strided.h"

namespace tiffin::python {
namespace {

Error cannot_export(nb::handle object, const nb::python_error& cause) {
  return invalid("this {} does not expose its memory: {}", class_name(object),
                 nb::str(cause.value()).c_str());
}

// In a buffer's format string, 'O' is an object pointer unless it is in a :field name:.
bool holds_python_objects(const char* format) {
  if (format == nullptr || (format[0] == 'B' && format[1] == 0)) return false;
  bool in_name = false;
  for (const char code : std::string_view(format)) {
    if (code == ':') in_name = !in_name;
    if (code == 'O' && !in_name) return true;
  }
  return false;
}

bool is_contiguous(const Py_buffer& buffer) {
  const bool is_dense_vector = buffer.ndim == 1 && buffer.suboffsets == nullptr &&
                               buffer.strides != nullptr && buffer.strides[0] == buffer.itemsize;
  return is_dense_vector || PyBuffer_IsContiguous(&buffer, 'C') != 0;
}

char kind_of(const char* format) {
  std::string_view code = format != nullptr ? format : "B";
  if (code.size() == 2 && std::strchr("@=<", code[0]) != nullptr) code.remove_prefix(1);
  if (code.size() != 1) return 0;
  if (std::strchr("bhilqn", code[0]) != nullptr) return 'i';
  return std::strchr("BHILQN", code[0]) != nullptr ? 'u' : 0;
}

BorrowedMemory::Tensor describe(const Py_buffer& buffer) {
  BorrowedMemory::Tensor tensor{
      {static_cast<std::byte*>(buffer.buf), static_cast<std::size_t>(buffer.itemsize),
       std::vector<Axis>(static_cast<std::size_t>(buffer.ndim)), buffer.readonly == 0},
      kind_of(buffer.format)};
  std::ptrdiff_t dense = buffer.itemsize;
  for (std::size_t axis = tensor.axes.size(); axis-- > 0; dense *= buffer.shape[axis]) {
    tensor.axes[axis] = {static_cast<std::size_t>(buffer.shape[axis]),
                         buffer.strides != nullptr ? buffer.strides[axis] : dense};
  }
  return tensor;
}

nb::object dlpack_capsule(nb::handle object) {
  const TensorDeviceScope scope(object);
  const nb::object plain = detached(object);
  try {
    return plain.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return plain.attr("__dlpack__")();
  }
}

template <class Array>
BorrowedMemory::Tensor describe_array(const Array& array, bool writable) {
  const auto code = static_cast<nb::dlpack::dtype_code>(array.dtype().code);
  BorrowedMemory::Tensor tensor;
  tensor.data = static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(array.data())));
  tensor.element_bytes = array.dtype().bits * std::size_t{array.dtype().lanes} / 8;
  tensor.writable = writable;
  if (array.device_type() == nb::device::cuda::value) tensor.gpu = array.device_id();
  if (code == nb::dlpack::dtype_code::Int) tensor.kind = 'i';
  if (code == nb::dlpack::dtype_code::UInt) tensor.kind = 'u';
  for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
    tensor.axes.push_back({array.shape(axis),
                           array.stride(axis) * static_cast<std::ptrdiff_t>(tensor.element_bytes)});
  }
  return tensor;
}

std::uint32_t checked_number(std::int64_t number, const char* name, bool allow_gaps) {
  if (number < (allow_gaps ? -1 : 0) || number > std::numeric_limits<std::uint32_t>::max())
      [[unlikely]] {
    raise(invalid("{} has {}; each must be 0 to 4294967295", name, number));
  }
  return static_cast<std::uint32_t>(number);
}

template <class Element>
std::vector<std::uint32_t> read_numbers(const BorrowedMemory::Tensor& tensor, const char* name,
                                        bool allow_gaps) {
  std::vector<std::uint32_t> numbers(tensor.axes[0].length);
  if (std::is_same_v<Element, std::uint32_t> && tensor.axes[0].stride == sizeof(Element) &&
      !numbers.empty()) {
    std::memcpy(numbers.data(), tensor.data, numbers.size() * sizeof(Element));
    return numbers;
  }
  const std::byte* next = tensor.data;
  for (std::uint32_t& number : numbers) {
    Element element;
    std::memcpy(&element, std::exchange(next, next + tensor.axes[0].stride), sizeof element);
    number = checked_number(static_cast<std::int64_t>(element), name, allow_gaps);
  }
  return numbers;
}

// Returns nullopt unless every item is a plain int. Reading a plain int runs no Python code, so the
// list cannot change meanwhile.
std::optional<std::vector<std::uint32_t>> read_plain_ints(nb::handle list) {
  std::vector<std::uint32_t> numbers(static_cast<std::size_t>(PyList_Size(list.ptr())));
  Py_ssize_t next = 0;
  for (std::uint32_t& number : numbers) {
    PyObject* const item = PyList_GetItem(list.ptr(), next++);
    int overflow = 0;
    const long value = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : -1;
    if (!std::in_range<std::uint32_t>(value)) return std::nullopt;
    number = static_cast<std::uint32_t>(value);
  }
  return numbers;
}

}  // namespace

std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

Result<std::string_view> key_of(nb::handle key) {
  Py_ssize_t size = 0;
  if (PyUnicode_Check(key.ptr())) {
    const char* text = PyUnicode_AsUTF8AndSize(key.ptr(), &size);
    if (text != nullptr) return std::string_view(text, static_cast<std::size_t>(size));
    PyErr_Clear();
    return invalid("the key has a lone surrogate, which UTF-8 cannot encode; pass it as bytes");
  }
  if (!PyBytes_Check(key.ptr())) return invalid("a key is str or bytes, not {}", class_name(key));
  return std::string_view(PyBytes_AsString(key.ptr()),
                          static_cast<std::size_t>(PyBytes_Size(key.ptr())));
}

nb::tuple to_tuple(nb::handle sequence, const char* name) {
  const bool single = PyUnicode_Check(sequence.ptr()) || PyBytes_Check(sequence.ptr());
  if (single || !nb::isinstance<nb::iterable>(sequence)) {
    raise(invalid("{} must be a list, not {}", name, class_name(sequence)));
  }
  return nb::tuple(sequence);
}

BorrowedMemory::~BorrowedMemory() {
  for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
}

Result<BorrowedMemory::Tensor> BorrowedMemory::tensor(nb::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return export_dlpack(object);
  TIFFIN_LET(buffer, export_buffer(object));
  return describe(*buffer);
}

Status BorrowedMemory::append(nb::handle value, std::vector<Source>& regions) {
  return append_pieces(value, regions);
}

Status BorrowedMemory::append(nb::handle value, std::vector<Target>& regions) {
  return append_pieces(value, regions);
}

template <class Byte>
Status BorrowedMemory::append_pieces(nb::handle value, std::vector<BasicRegion<Byte>>& regions) {
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr()))
    return append_piece(value, regions);
  for (const nb::handle piece : nb::tuple(value)) TIFFIN_TRY(append_piece(piece, regions));
  return {};
}

template <class Byte>
Status BorrowedMemory::append_piece(nb::handle piece, std::vector<BasicRegion<Byte>>& regions) {
  constexpr bool kIsTarget = !std::is_const_v<Byte>;
  Result<Tensor> described;
  if (PyObject_CheckBuffer(piece.ptr()) != 0) {
    TIFFIN_LET(buffer, export_buffer(piece));
    if (is_contiguous(*buffer) && !(kIsTarget && buffer->readonly != 0)) {
      // Field by field, because wider loads from a new region would stall on its stores.
      BasicRegion<Byte>& region = regions.emplace_back();
      region.data = static_cast<Byte*>(buffer->buf);
      region.run_bytes = static_cast<std::size_t>(buffer->len);
      note_elements(static_cast<std::size_t>(buffer->itemsize), region.run_bytes);
      return require_device(kHost);
    }
    described = describe(*buffer);
  } else {
    described = export_dlpack(piece);
  }
  TIFFIN_LET(tensor, std::move(described));
  if (kIsTarget && !tensor.writable) {
    return invalid("this {} is read-only; read into a bytearray or a writable tensor",
                   class_name(piece));
  }
  if (kIsTarget && kernels::may_overlap(tensor.axes, tensor.element_bytes)) {
    return invalid("this {}'s elements share memory; read into a dense one", class_name(piece));
  }
  TIFFIN_TRY(require_device(tensor.gpu));
  if (tensor.gpu != kHost) stream_.add(piece, tensor.gpu);
  std::size_t total_bytes = tensor.element_bytes;
  for (const Axis& axis : tensor.axes) total_bytes *= axis.length;
  note_elements(tensor.element_bytes, total_bytes);
  kernels::StridedShape(tensor.axes, tensor.element_bytes)
      .append_regions<Byte>(tensor.data, regions);
  return {};
}

void BorrowedMemory::note_elements(std::size_t element_bytes, std::size_t total_bytes) {
  if (total_bytes <= largest_bytes_) return;
  largest_bytes_ = total_bytes;
  element_bytes_of_largest_ = element_bytes;
}

// Other sizes, such as those of records and of complex128, give the largest that divides them.
unsigned BorrowedMemory::element_bytes() const {
  return static_cast<unsigned>(std::gcd(element_bytes_of_largest_, std::size_t{8}));
}

Status BorrowedMemory::require_device(int gpu) {
  if (!gpu_) gpu_ = gpu;
  if (gpu_ == gpu) return {};
  return invalid("this memory is on another device than the call's first; make a call for each");
}

std::optional<Gpu> BorrowedMemory::gpu() const {
  return gpu_.value_or(kHost) != kHost ? std::optional(stream_.mark()) : std::nullopt;
}

Result<const Py_buffer*> BorrowedMemory::export_buffer(nb::handle object) {
  Py_buffer& buffer = buffers_.emplace_front();
  // For some dtypes, such as bfloat16, NumPy exports a buffer only if no format is requested.
  for (const int request : {PyBUF_RECORDS_RO, PyBUF_STRIDED_RO}) {
    if (request != PyBUF_RECORDS_RO) PyErr_Clear();
    if (PyObject_GetBuffer(object.ptr(), &buffer, request) != 0) continue;
    const bool has_pointers = request == PyBUF_RECORDS_RO
                                  ? holds_python_objects(buffer.format)
                                  : has_flag(nb::getattr(object, "dtype", nb::none()), "hasobject");
    if (!has_pointers) return &buffer;
    return invalid("this {} holds Python objects, not bytes; serialise it first",
                   class_name(object));
  }
  buffers_.pop_front();
  return cannot_export(object, nb::python_error());
}

Result<BorrowedMemory::Tensor> BorrowedMemory::export_dlpack(nb::handle object) {
  if (!nb::hasattr(object, "__dlpack__")) {
    return invalid("expected bytes, a buffer or a DLPack tensor, not {}{}", class_name(object),
                   PyUnicode_Check(object.ptr()) ? "; encode it first" : "");
  }
  nb::object capsule;
  try {
    if (nb::hasattr(object, "is_neg") && nb::bool_(object.attr("is_neg")())) {
      return invalid("the tensor is negated lazily; call resolve_neg() on it first");
    }
    capsule = dlpack_capsule(object);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return cannot_export(object, error);
  }

  const auto retain = [&]<class Array>(const Array& array, bool writable) -> Result<Tensor> {
    if (array.device_type() != nb::device::cpu::value &&
        array.device_type() != nb::device::cuda_host::value &&
        array.device_type() != nb::device::cuda::value) {
      return invalid("the tensor is on a device other than a CUDA GPU; move it to the CPU first");
    }
    if (array.dtype().bits * array.dtype().lanes % 8 != 0) {
      return invalid("the tensor's elements are not whole bytes; view it as uint8");
    }
    tensors_.push_back(std::make_shared<Array>(array));
    return describe_array(array, writable);
  };
  if (nb::ndarray<> array; nb::try_cast(capsule, array, false)) return retain(array, true);
  if (nb::ndarray<nb::ro> array; nb::try_cast(capsule, array, false)) return retain(array, false);
  return invalid("this {} did not give a DLPack tensor", class_name(object));
}

std::vector<std::uint32_t> to_uint32s(nb::handle numbers, const char* name, bool allow_gaps) {
  if (PyList_Check(numbers.ptr())) {
    if (auto plain = read_plain_ints(numbers)) return std::move(*plain);
  }
  if (PyObject_CheckBuffer(numbers.ptr()) == 0 && !nb::hasattr(numbers, "__dlpack__")) {
    const nb::tuple items = to_tuple(numbers, name);
    std::vector<std::uint32_t> values;
    values.reserve(items.size());
    for (const nb::handle item : items) {
      const long long number = allow_gaps && item.is_none() ? -1 : PyLong_AsLongLong(item.ptr());
      if (number == -1 && PyErr_Occurred() != nullptr) {
        PyErr_Clear();
        raise(invalid("{} has {}; each must be an int", name, nb::repr(item).c_str()));
      }
      values.push_back(checked_number(number, name, allow_gaps));
    }
    return values;
  }
  BorrowedMemory borrowed;
  const BorrowedMemory::Tensor tensor = value_or_raise(borrowed.tensor(numbers));
  if (tensor.gpu != kHost) raise(invalid("{} is on a GPU; move it to the CPU first", name));
  if (tensor.axes.size() == 1 && tensor.kind != 0) {
    if (tensor.element_bytes == 8) return read_numbers<std::int64_t>(tensor, name, allow_gaps);
    if (tensor.element_bytes == 4) {
      return tensor.kind == 'i' ? read_numbers<std::int32_t>(tensor, name, allow_gaps)
                                : read_numbers<std::uint32_t>(tensor, name, allow_gaps);
    }
  }
  raise(invalid("{} must be a list of ints, or a 1-D tensor of 32- or 64-bit integers", name));
}

}  // namespace tiffin::python
