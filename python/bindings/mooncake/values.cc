// The calls that take and give Python's own buffers.
#include <cstring>

#include "arguments.h"
#include "borrowed.h"
#include "util/sizes.h"

namespace tiffin::python::drop_in {
namespace {

// Nothing here needs a staging area. Its size still bounds a call, since callers test for that.
bool fits_local_buffer(const Handle& self, std::uint64_t bytes) {
  if (!self.store || bytes <= self.store->settings().local_buffer_bytes) return true;
  code_of(invalid("{} do not fit the local buffer; raise local_buffer_size", format_size(bytes)));
  return false;
}

class Values {
 public:
  void add(nb::handle value) {
    if (PyObject_CheckBuffer(value.ptr()) == 0)
      throw nb::type_error("a value must be bytes-like; give bytes, a memoryview or an array");
    std::vector<Source>& regions = regions_.emplace_back();
    if (const Status lent = borrowed_.append(value, regions); !lent.ok())
      throw nb::type_error(lent.error().message.c_str());
    const std::uint64_t before = bytes_;
    for (const Source& region : regions) bytes_ += region.size();
    has_empty_ = has_empty_ || bytes_ == before;
  }

  const std::vector<std::vector<Source>>& regions() const { return regions_; }
  std::uint64_t bytes() const { return bytes_; }
  bool has_empty() const { return has_empty_; }

 private:
  Borrowed borrowed_;
  std::vector<std::vector<Source>> regions_;
  std::uint64_t bytes_ = 0;
  bool has_empty_ = false;
};

template <Write How>
std::int64_t put_batch(Handle& self, const KeyList& keys, const std::vector<nb::object>& given,
                       const Config& config) {
  Values values;
  for (const nb::object& value : given) values.add(value);
  if (keys.size() != given.size()) return unequal_lists();
  if (values.has_empty()) return code_of(invalid("a value is empty; store at least 1 byte"));
  if (refuses_plain_put(config) || !fits_local_buffer(self, values.bytes())) return kInvalid;
  std::vector<PutItem> items;
  for (std::size_t row = 0; row < keys.size(); ++row)
    items.push_back({keys[row].text, values.regions()[row]});
  return first_failure(self.put(items, config, How, Memory::kHost));
}

template <Write How>
std::int64_t put(Handle& self, const Key& key, const nb::object& value, const Config& config) {
  return put_batch<How>(self, {key}, {value}, config);
}

template <Write How>
std::int64_t put_parts(Handle& self, const Key& key, const nb::args& parts, const Config& config) {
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
  if (refuses_plain_put(config) || !fits_local_buffer(self, values.bytes())) return kInvalid;
  if (values.bytes() == 0 && self.store) return 0;
  const PutItem item{key.text, joined};
  return self.put({&item, 1}, config, How, Memory::kHost)[0];
}

std::vector<nb::bytes> get_batch(Handle& self, const KeyList& keys) {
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
    for (std::size_t row = 0; row < views.size(); ++row) {
      if (const std::optional<View> view = std::move(views[row]))
        std::memcpy(targets[row], view->bytes().data(), view->bytes().size());
    }
  });
  return values;
}

std::vector<std::optional<Staged>> get_buffers(Handle& self, const KeyList& keys) {
  std::vector<Staged> staged =
      self.run(std::vector<Staged>(), [&](Store& store) { return store.stage(views_of(keys)); });
  std::vector<std::optional<Staged>> handles(keys.size());
  for (std::size_t row = 0; row < staged.size(); ++row) {
    if (staged[row].memory) handles[row] = std::move(staged[row]);
  }
  return handles;
}

template <Write How>
void bind_value_writes(StoreClass& store, const std::string& verb) {
  const auto config = "config"_a = Config();
  store.def(verb.c_str(), &put<How>, "key"_a, "value"_a, config)
      .def((verb + "_parts").c_str(), &put_parts<How>, "key"_a, "parts"_a, config)
      .def((verb + "_batch").c_str(), &put_batch<How>, "keys"_a, "values"_a, config);
}

}  // namespace

void bind_values(StoreClass& store) {
  bind_value_writes<Write::kPut>(store, "put");
  bind_value_writes<Write::kUpsert>(store, "upsert");
  store.def("get", [](Handle& self, const Key& key) { return get_batch(self, {key})[0]; })
      .def("get_batch", &get_batch)
      .def("get_buffer", [](Handle& self, const Key& key) { return get_buffers(self, {key})[0]; })
      .def("batch_get_buffer", &get_buffers);
}

}  // namespace tiffin::python::drop_in
