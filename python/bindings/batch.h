// Converts the arguments of a batch call. An invalid item fails alone: it is passed to the library
// with an empty key, which has no effect, and its own error replaces the library's in the result.
#pragma once

#include <map>
#include <vector>

#include "borrowed.h"
#include "calls.h"
#include "util/errors.h"

namespace tiffin::python {

// The objects of a batch are seldom in the CPU's cache, so this fetches each a little ahead.
template <class Visit>
void for_each_item(const nb::tuple& items, Visit visit) {
  constexpr Py_ssize_t kAhead = 8;
  const auto count = static_cast<Py_ssize_t>(items.size());
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (index + kAhead < count) {
      const auto* const later =
          reinterpret_cast<char*>(PyTuple_GetItem(items.ptr(), index + kAhead));
      __builtin_prefetch(later + 64);
      __builtin_prefetch(later + 128);
    }
    visit(static_cast<std::size_t>(index), nb::handle(PyTuple_GetItem(items.ptr(), index)));
  }
}

class KeyBatch {
 public:
  explicit KeyBatch(nb::handle keys) : objects_(to_tuple(keys, "keys")), keys_(objects_.size()) {
    for_each_item(objects_, [&](std::size_t index, nb::handle object) {
      keys_[index] = text_key_of(object);
      if (!keys_[index].empty()) return;
      if (const auto key = key_of(object); check_item(index, key)) keys_[index] = *key;
    });
  }

  Keys keys() const { return keys_; }

  // Raises unless `sequence` has one entry for each key.
  nb::tuple parallel_list(nb::handle sequence, const char* name) const {
    nb::tuple items = to_tuple(sequence, name);
    if (items.size() != keys_.size()) {
      raise(invalid("there are {} keys and {} {}; give one for each key", keys_.size(),
                    items.size(), name));
    }
    return items;
  }

  // Rejects the item if one of its arguments could not be converted. Returns whether it could.
  template <class T>
  bool check_item(std::size_t index, const Result<T>& converted) {
    if (converted.ok()) return true;
    rejected_.emplace(index, converted.error());
    keys_[index] = {};
    return false;
  }

  void raise_any_rejection() const {
    if (!rejected_.empty()) raise(rejected_.begin()->second);
  }

  template <class T, class Convert>
  nb::list to_list(std::vector<Result<T>>& results, Convert convert) const {
    auto list = nb::steal<nb::list>(PyList_New(static_cast<Py_ssize_t>(results.size())));
    if (!list.is_valid()) throw nb::python_error();
    nb::object item;
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (!results[index].ok()) {
        const auto rejection = rejected_.find(index);
        item = error_as_result(rejection != rejected_.end() ? rejection->second
                                                            : results[index].error());
      } else if (!repeats_number(results, index)) {
        item = convert(*results[index]);
      }
      PyList_SetItem(list.ptr(), static_cast<Py_ssize_t>(index), item.inc_ref().ptr());
    }
    return list;
  }

 private:
  // Equal lengths are the usual case, and can share one Python object.
  template <class T>
  static bool repeats_number(const std::vector<Result<T>>& results, std::size_t index) {
    if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::optional<std::uint64_t>>) {
      return index > 0 && results[index - 1].ok() && *results[index - 1] == *results[index];
    }
    return false;
  }

  nb::tuple objects_;
  std::vector<std::string_view> keys_;
  std::map<std::size_t, Error> rejected_;
};

// A batch in which each key has a value to read from or a buffer to fill.
template <class Byte>
class MemoryBatch : public KeyBatch {
 public:
  MemoryBatch(nb::handle keys, nb::handle memory, const char* name) : KeyBatch(keys) {
    regions_.reserve(this->keys().size());
    starts_.reserve(this->keys().size() + 1);
    for_each_item(parallel_list(memory, name), [&](std::size_t index, nb::handle item) {
      check_item(index, borrowed_.append(item, regions_));
      starts_.push_back(regions_.size());
    });
    gpu_ = borrowed_.gpu();
  }

  CallOptions with_gpu(const CallOptions& options) const { return on_gpu(options, gpu_); }
  unsigned element_bytes() const { return borrowed_.element_bytes(); }

  std::span<const BasicRegion<Byte>> memory(std::size_t index) const {
    return std::span(regions_).subspan(starts_[index], starts_[index + 1] - starts_[index]);
  }

 private:
  BorrowedMemory borrowed_;
  std::optional<Gpu> gpu_;
  std::vector<BasicRegion<Byte>> regions_;
  std::vector<std::size_t> starts_{0};
};

}  // namespace tiffin::python
