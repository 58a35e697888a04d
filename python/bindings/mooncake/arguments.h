// Defines the argument types of Mooncake's Python API, and the object that its calls are bound to.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "apps/mooncake/ranges.h"
#include "calls.h"

namespace tiffin::python::drop_in {

using namespace tiffin::mooncake;
using namespace nb::literals;

// A str or bytes. The text is copied, since the caller's list may change during a call.
struct Key {
  std::string text;
};
// A bool or any number.
struct Flag {
  bool on = false;
};

using KeyList = std::vector<Key>;
using Integers = std::vector<std::uint64_t>;
using IntegerLists = std::vector<Integers>;

inline std::vector<std::string_view> views_of(const KeyList& keys) {
  std::vector<std::string_view> views;
  views.reserve(keys.size());
  for (const Key& key : keys) views.emplace_back(key.text);
  return views;
}

template <class Byte>
BasicRegion<Byte> region_at(std::uint64_t address, std::uint64_t size) {
  return {std::bit_cast<Byte*>(address), size};
}

inline std::int64_t report_unequal_lists() {
  return report_error(invalid("the lists differ in length; give each the same number of entries"));
}

// The state of one MooncakeDistributedStore. The GIL guards `store`.
struct PythonStore {
  // Runs `call` on the store, without the GIL. Returns `if_closed` if no store is open.
  template <class Output, class Call>
  Output run(Output if_closed, Call call) {
    std::shared_ptr<Store> open_store = store;
    if (open_store)
      return without_gil([&]() -> Output { return call(*std::exchange(open_store, nullptr)); });
    report_error(invalid("the store is not set up; call setup first"));
    return if_closed;
  }

  // Like run(), for a call that returns a code for each of `count` keys.
  template <class Call>
  Codes run_batch(std::size_t count, Call call) {
    if (count == 0) return {};
    Codes codes = run(Codes(), std::move(call));
    codes.resize(count, kInvalid);
    return codes;
  }

  // The config is copied, since callers change theirs on other threads.
  Codes put(std::span<const PutItem> items, const Config& config, WriteMode mode,
            MemoryLocation memory) {
    return run_batch(items.size(), [&, copy = config](Store& open_store) {
      return open_store.put(items, copy, mode, memory);
    });
  }

  std::shared_ptr<Store> store;
  Sessions sessions;
};

using StoreClass = nb::class_<PythonStore>;

// Mooncake accepts `prefer_alloc_in_same_node` only in batch_put_from_multi_buffers.
inline bool rejects_single_buffer_put(const Config& config) {
  if (!config.prefer_alloc_in_same_node) return false;
  report_error(
      invalid("prefer_alloc_in_same_node is only for batch_put_from_multi_buffers; unset it"));
  return true;
}

inline std::int64_t first_failure(const Codes& codes) {
  const auto failed = std::ranges::find_if(codes, [](std::int64_t code) { return code < 0; });
  return failed != codes.end() ? *failed : 0;
}

void bind_types(nb::module_& module);
void bind_keys(StoreClass& store);
void bind_values(StoreClass& store);
void bind_pointers(StoreClass& store);
void bind_ranges(StoreClass& store);
void bind_tensors(StoreClass& store);

}  // namespace tiffin::python::drop_in

namespace nanobind::detail {

template <>
struct type_caster<tiffin::python::drop_in::Key> {
  NB_TYPE_CASTER(tiffin::python::drop_in::Key, const_name("str"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    Py_ssize_t size = 0;
    const char* text = nullptr;
    if (PyUnicode_Check(source.ptr())) {
      text = PyUnicode_AsUTF8AndSize(source.ptr(), &size);
    } else if (PyBytes_Check(source.ptr())) {
      text = PyBytes_AsString(source.ptr());
      size = PyBytes_Size(source.ptr());
    }
    if (text == nullptr) return PyErr_Clear(), false;
    value.text.assign(text, static_cast<std::size_t>(size));
    return true;
  }

  static handle from_cpp(const Value& key, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_DecodeUTF8(key.text.data(), static_cast<Py_ssize_t>(key.text.size()),
                                "surrogateescape");
  }
};

template <>
struct type_caster<tiffin::python::drop_in::Flag> {
  NB_TYPE_CASTER(tiffin::python::drop_in::Flag, const_name("bool"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const int truth = PyNumber_Check(source.ptr()) != 0 ? PyObject_IsTrue(source.ptr()) : -1;
    if (truth < 0) return PyErr_Clear(), false;
    value.on = truth != 0;
    return true;
  }
};

}  // namespace nanobind::detail
