// Binds Mooncake's calls that take and return Python buffers.
#include <cstring>

#include "arguments.h"
#include "borrowed.h"
#include "util/sizes.h"

namespace tiffin::python::drop_in {
namespace {

// These calls do not copy through the local buffer, but callers expect its size to limit them.
bool fits_local_buffer(const PythonStore& self, std::uint64_t bytes) {
  if (!self.store || bytes <= self.store->settings().local_buffer_bytes) return true;
  report_error(
      invalid("{} do not fit the local buffer; raise local_buffer_size", format_size(bytes)));
  return false;
}

class Values {
 public:
  void add(nb::handle value) {
    if (PyObject_CheckBuffer(value.ptr()) == 0)
      throw nb::type_error("a value must be bytes-like; give bytes, a memoryview or an array");
    std::vector<Source>& regions = regions_.emplace_back();
    if (const Status exported = borrowed_.append(value, regions); !exported.ok())
      throw nb::type_error(exported.error().message.c_str());
    const std::uint64_t before = bytes_;
    for (const Source& region : regions) bytes_ += region.size();
    has_empty_ = has_empty_ || bytes_ == before;
  }

  const std::vector<std::vector<Source>>& regions() const { return regions_; }
  std::uint64_t bytes() const { return bytes_; }
  bool has_empty() const { return has_empty_; }

 private:
  BorrowedMemory borrowed_;
  std::vector<std::vector<Source>> regions_;
  std::uint64_t bytes_ = 0;
  bool has_empty_ = false;
};

template <WriteMode kMode>
std::int64_t put_batch(PythonStore& self, const KeyList& keys,
                       const std::vector<nb::object>& objects, const Config& config) {
  Values values;
  for (const nb::object& value : objects) values.add(value);
  if (keys.size() != objects.size()) return report_unequal_lists();
  if (values.has_empty()) return report_error(invalid("a value is empty; store at least 1 byte"));
  if (rejects_single_buffer_put(config) || !fits_local_buffer(self, values.bytes()))
    return kInvalid;
  std::vector<PutItem> items;
  for (std::size_t index = 0; index < keys.size(); ++index)
    items.push_back({keys[index].text, values.regions()[index]});
  return first_failure(self.put(items, config, kMode, MemoryLocation::kHost));
}

template <WriteMode kMode>
std::int64_t put(PythonStore& self, const Key& key, const nb::object& value, const Config& config) {
  return put_batch<kMode>(self, {key}, {value}, config);
}

template <WriteMode kMode>
std::int64_t put_parts(PythonStore& self, const Key& key, const nb::args& parts,
                       const Config& config) {
  Values values;
  std::vector<Source> joined;
  for (const nb::handle part : parts) {
    values.add(part);
    const nb::object view = nb::steal(PyMemoryView_FromObject(part.ptr()));
    if (!view.is_valid()) throw nb::python_error();
    if (nb::cast<int>(view.attr("ndim")) != 1 || nb::cast<int>(view.attr("itemsize")) != 1) {
      throw std::runtime_error("each part must be 1-D, of bytes; give memoryview(part).cast('B')");
    }
    joined.insert(joined.end(), values.regions().back().begin(), values.regions().back().end());
  }
  if (rejects_single_buffer_put(config) || !fits_local_buffer(self, values.bytes()))
    return kInvalid;
  if (values.bytes() == 0 && self.store) return 0;
  const PutItem item{key.text, joined};
  return self.put({&item, 1}, config, kMode, MemoryLocation::kHost)[0];
}

std::vector<nb::bytes> get_batch(PythonStore& self, const KeyList& keys) {
  std::vector<std::optional<View>> views =
      self.run(std::vector<std::optional<View>>(),
               [&](Store& store) { return store.views(views_of(keys)); });
  views.resize(keys.size());
  std::vector<nb::bytes> values;
  for (std::optional<View>& view : views) {
    if (view && !fits_local_buffer(self, view->bytes().size())) view.reset();
    values.emplace_back(nullptr, view ? view->bytes().size() : 0);
  }
  std::vector<char*> targets;
  for (const nb::bytes& value : values) targets.push_back(PyBytes_AsString(value.ptr()));
  without_gil([&] {
    for (std::size_t index = 0; index < views.size(); ++index) {
      if (const std::optional<View> view = std::move(views[index]))
        std::memcpy(targets[index], view->bytes().data(), view->bytes().size());
    }
  });
  return values;
}

std::vector<std::optional<BufferHandle>> get_buffers(PythonStore& self, const KeyList& keys) {
  std::vector<BufferHandle> staged = self.run(
      std::vector<BufferHandle>(), [&](Store& store) { return store.get_buffers(views_of(keys)); });
  std::vector<std::optional<BufferHandle>> handles(keys.size());
  for (std::size_t index = 0; index < staged.size(); ++index) {
    if (staged[index].memory) handles[index] = std::move(staged[index]);
  }
  return handles;
}

template <WriteMode kMode>
void bind_value_writes(StoreClass& store, const std::string& verb) {
  const auto config = "config"_a = Config();
  store.def(verb.c_str(), &put<kMode>, "key"_a, "value"_a, config)
      .def((verb + "_parts").c_str(), &put_parts<kMode>, "key"_a, "parts"_a, config)
      .def((verb + "_batch").c_str(), &put_batch<kMode>, "keys"_a, "values"_a, config);
}

}  // namespace

void bind_values(StoreClass& store) {
  bind_value_writes<WriteMode::kPut>(store, "put");
  bind_value_writes<WriteMode::kUpsert>(store, "upsert");
  store.def("get", [](PythonStore& self, const Key& key) { return get_batch(self, {key})[0]; })
      .def("get_batch", &get_batch)
      .def("get_buffer",
           [](PythonStore& self, const Key& key) { return get_buffers(self, {key})[0]; })
      .def("batch_get_buffer", &get_buffers);
}

}  // namespace tiffin::python::drop_in
