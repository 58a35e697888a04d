// The arguments of a batch. An item that cannot be read fails alone: it goes to the library with
// an empty key, which changes nothing, and its own error replaces the library's.
#pragma once

#include <map>
#include <vector>

#include "borrowed.h"
#include "calls.h"
#include "util/errors.h"

namespace tiffin::python {

class KeyBatch {
 public:
  explicit KeyBatch(nb::handle keys) : objects_(items_of(keys, "keys")), keys_(objects_.size()) {
    for (std::size_t at = 0; at < keys_.size(); ++at) {
      if (const auto key = key_of(objects_[at]); accept(at, key)) keys_[at] = *key;
    }
  }

  Keys keys() const { return keys_; }

  // A list with one entry for each key.
  nb::tuple alongside(nb::handle sequence, const char* name) const {
    nb::tuple items = items_of(sequence, name);
    if (items.size() != keys_.size()) {
      raise(invalid("there are {} keys and {} {}; give one for each key", keys_.size(),
                    items.size(), name));
    }
    return items;
  }

  template <class T>
  bool accept(std::size_t at, const Result<T>& read) {
    if (read.ok()) return true;
    rejected_.emplace(at, read.error());
    keys_[at] = {};
    return false;
  }

  void raise_any_rejection() const {
    if (!rejected_.empty()) raise(rejected_.begin()->second);
  }

  template <class T, class Convert>
  nb::list to_list(std::vector<Result<T>>& results, Convert convert) const {
    nb::list list;
    for (std::size_t at = 0; at < results.size(); ++at) {
      if (results[at].ok()) {
        list.append(convert(*results[at]));
      } else {
        const auto own = rejected_.find(at);
        list.append(error_as_result(own != rejected_.end() ? own->second : results[at].error()));
      }
    }
    return list;
  }

 private:
  nb::tuple objects_;
  std::vector<std::string_view> keys_;
  std::map<std::size_t, Error> rejected_;
};

// Keys, each with a value or a buffer.
template <class Byte>
class MemoryBatch : public KeyBatch {
 public:
  MemoryBatch(nb::handle keys, nb::handle memory, const char* name) : KeyBatch(keys) {
    for (const nb::handle item : alongside(memory, name)) {
      accept(starts_.size() - 1, borrowed_.append(item, regions_));
      starts_.push_back(regions_.size());
    }
    gpu_ = borrowed_.gpu();
  }

  CallOptions reaching(const CallOptions& options) const { return on_gpu(options, gpu_); }

  std::span<const BasicRegion<Byte>> memory(std::size_t at) const {
    return std::span(regions_).subspan(starts_[at], starts_[at + 1] - starts_[at]);
  }

 private:
  Borrowed borrowed_;
  std::optional<Gpu> gpu_;
  std::vector<BasicRegion<Byte>> regions_;
  std::vector<std::size_t> starts_{0};
};

}  // namespace tiffin::python
