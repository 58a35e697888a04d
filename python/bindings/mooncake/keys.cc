// Binds Mooncake's calls that transfer no values: lookups and removals.
#include "arguments.h"

namespace tiffin::python::drop_in {
namespace {

Codes sizes(PythonStore& self, Keys keys) {
  return self.run_batch(keys.size(), [&](Store& store) { return store.sizes(keys); });
}

// LMCache treats any nonzero code as a hit, so failures are reported as misses.
Codes exist(PythonStore& self, Keys keys) {
  return self.run_batch(keys.size(), [&](Store& store) {
    Codes codes = store.sizes(keys);
    for (std::int64_t& code : codes) code = code > 0 ? 1 : 0;
    return codes;
  });
}

template <Codes (*Call)(PythonStore&, Keys)>
std::int64_t single_key(PythonStore& self, const Key& key) {
  const std::string_view text = key.text;
  return Call(self, {&text, 1})[0];
}

Codes remove_many(PythonStore& self, const KeyList& keys, Flag force) {
  return self.run_batch(keys.size(),
                        [&](Store& store) { return store.remove(views_of(keys), force.on); });
}

std::int64_t remove_matching(PythonStore& self, const Key& pattern, Flag force) {
  return self.run(kInvalid,
                  [&](Store& store) { return store.remove_matching(pattern.text, force.on); });
}

KeyList clear(PythonStore& self, const KeyList& keys, const Key& segment) {
  return self.run(KeyList(), [&](Store& store) {
    const std::vector<bool> cleared = store.clear(views_of(keys), segment.text);
    KeyList names;
    for (std::size_t index = 0; index < keys.size(); ++index) {
      if (cleared[index]) names.push_back(keys[index]);
    }
    return names;
  });
}

std::vector<std::vector<CopyInfo>> replicas(PythonStore& self, const KeyList& keys) {
  return self.run(std::vector<std::vector<CopyInfo>>(keys.size()),
                  [&](Store& store) { return store.replicas(views_of(keys)); });
}

nb::dict replicas_by_key(PythonStore& self, const KeyList& keys) {
  const std::vector<std::vector<CopyInfo>> found = replicas(self, keys);
  nb::dict by_key;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    if (!found[index].empty())
      by_key[nb::cast(keys[index])] = nb::cast(found[index], nb::rv_policy::copy);
  }
  return by_key;
}

}  // namespace

void bind_keys(StoreClass& store) {
  store.def("is_exist", &single_key<exist>)
      .def(
          "batch_is_exist",
          [](PythonStore& self, const KeyList& keys) { return exist(self, views_of(keys)); },
          "keys"_a)
      .def("get_size", &single_key<sizes>)
      .def(
          "get_replica_desc",
          [](PythonStore& self, const Key& key) { return replicas(self, {key})[0]; }, "key"_a)
      .def("batch_get_replica_desc", &replicas_by_key, "keys"_a)
      .def(
          "remove",
          [](PythonStore& self, const Key& key, Flag force) {
            return remove_many(self, {key}, force)[0];
          },
          "key"_a, "force"_a = false)
      // TorchSpec looks for "force" in this text.
      .def("batch_remove", &remove_many, "keys"_a, "force"_a = false,
           "Returns a code for each key. With force, leased keys are removed too.")
      .def(
          "remove_all",
          [](PythonStore& self, Flag force) { return remove_matching(self, {}, force); },
          "force"_a = false)
      .def("remove_by_regex", &remove_matching, "regex_pattern"_a, "force"_a = false)
      .def("batch_replica_clear", &clear, "keys"_a, "segment_name"_a = "");
}

}  // namespace tiffin::python::drop_in
