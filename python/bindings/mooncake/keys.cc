// The calls that move no bytes: lookups and removals.
#include "arguments.h"

namespace tiffin::python::drop_in {
namespace {

Codes sizes(Handle& self, Keys keys) {
  return self.run_batch(keys.size(), [&](Store& store) { return store.sizes(keys); });
}

// LMCache takes any code for a hit, so a pool that cannot answer gives misses.
Codes exist(Handle& self, Keys keys) {
  return self.run_batch(keys.size(), [&](Store& store) {
    Codes codes = store.sizes(keys);
    for (std::int64_t& code : codes) code = code > 0 ? 1 : 0;
    return codes;
  });
}

template <Codes (*Call)(Handle&, Keys)>
std::int64_t of_one(Handle& self, const Key& key) {
  const std::string_view text = key.text;
  return Call(self, {&text, 1})[0];
}

Codes remove_many(Handle& self, const KeyList& keys, Flag force) {
  return self.run_batch(keys.size(),
                        [&](Store& store) { return store.remove(views_of(keys), force.on); });
}

std::int64_t remove_matching(Handle& self, const Key& pattern, Flag force) {
  return self.run(kInvalid,
                  [&](Store& store) { return store.remove_matching(pattern.text, force.on); });
}

KeyList clear(Handle& self, const KeyList& keys, const Key& segment) {
  return self.run(KeyList(), [&](Store& store) {
    const std::vector<bool> cleared = store.clear(views_of(keys), segment.text);
    KeyList names;
    for (std::size_t row = 0; row < keys.size(); ++row) {
      if (cleared[row]) names.push_back(keys[row]);
    }
    return names;
  });
}

std::vector<std::vector<CopyInfo>> copies(Handle& self, const KeyList& keys) {
  return self.run(std::vector<std::vector<CopyInfo>>(keys.size()),
                  [&](Store& store) { return store.copies(views_of(keys)); });
}

nb::dict copies_by_key(Handle& self, const KeyList& keys) {
  const std::vector<std::vector<CopyInfo>> found = copies(self, keys);
  nb::dict by_key;
  for (std::size_t row = 0; row < keys.size(); ++row) {
    if (!found[row].empty())
      by_key[nb::cast(keys[row])] = nb::cast(found[row], nb::rv_policy::copy);
  }
  return by_key;
}

}  // namespace

void bind_keys(StoreClass& store) {
  store.def("is_exist", &of_one<exist>)
      .def(
          "batch_is_exist",
          [](Handle& self, const KeyList& keys) { return exist(self, views_of(keys)); }, "keys"_a)
      .def("get_size", &of_one<sizes>)
      .def(
          "get_replica_desc", [](Handle& self, const Key& key) { return copies(self, {key})[0]; },
          "key"_a)
      .def("batch_get_replica_desc", &copies_by_key, "keys"_a)
      .def(
          "remove",
          [](Handle& self, const Key& key, Flag force) {
            return remove_many(self, {key}, force)[0];
          },
          "key"_a, "force"_a = false)
      // TorchSpec looks for "force" in this text.
      .def("batch_remove", &remove_many, "keys"_a, "force"_a = false,
           "Gives a code for each key. With force, leased keys are removed too.")
      .def(
          "remove_all", [](Handle& self, Flag force) { return remove_matching(self, {}, force); },
          "force"_a = false)
      .def("remove_by_regex", &remove_matching, "regex_pattern"_a, "force"_a = false)
      .def("batch_replica_clear", &clear, "keys"_a, "segment_name"_a = "");
}

}  // namespace tiffin::python::drop_in
