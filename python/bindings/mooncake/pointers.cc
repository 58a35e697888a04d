// Binds Mooncake's calls that transfer whole values from and to raw addresses.
#include "arguments.h"

namespace tiffin::python::drop_in {
namespace {

// Builds a batch from parallel lists. is_valid() is false if their lengths differ.
template <class Item, class Byte>
class Items {
 public:
  Items(const KeyList& keys, const Integers& addresses, const Integers& sizes)
      : is_valid_(keys.size() == addresses.size() && add(addresses, sizes)) {
    for (std::size_t index = 0; index < keys.size() && is_valid_; ++index)
      items_.push_back({keys[index].text, {&pieces_[index], 1}});
  }

  Items(const KeyList& keys, const IntegerLists& addresses, const IntegerLists& sizes)
      : is_valid_(keys.size() == addresses.size() && keys.size() == sizes.size()) {
    for (std::size_t index = 0; index < keys.size() && is_valid_; ++index)
      is_valid_ = add(addresses[index], sizes[index]);
    for (std::size_t index = 0, position = 0; index < keys.size() && is_valid_;
         position += sizes[index++].size())
      items_.push_back(
          {keys[index].text, std::span(pieces_).subspan(position, sizes[index].size())});
  }

  bool is_valid() const { return is_valid_; }
  std::span<const Item> all() const { return items_; }

 private:
  bool add(const Integers& addresses, const Integers& sizes) {
    if (addresses.size() != sizes.size()) return false;
    for (std::size_t position = 0; position < sizes.size(); ++position)
      pieces_.push_back(region_at<Byte>(addresses[position], sizes[position]));
    return true;
  }

  std::vector<BasicRegion<Byte>> pieces_;
  std::vector<Item> items_;
  bool is_valid_;
};

template <WriteMode kMode, class List>
Codes put_many(PythonStore& self, const KeyList& keys, const List& addresses, const List& sizes,
               const Config& config) {
  const Items<PutItem, const std::byte> items(keys, addresses, sizes);
  if (!items.is_valid()) return Codes(keys.size(), report_unequal_lists());
  if (std::is_same_v<List, Integers> && rejects_single_buffer_put(config))
    return Codes(keys.size(), kInvalid);
  return self.put(items.all(), config, kMode, MemoryLocation::kAnywhere);
}

template <WriteMode kMode>
std::int64_t put_one(PythonStore& self, const Key& key, std::uint64_t address, std::uint64_t size,
                     const Config& config) {
  if (size == 0 && self.store) return 0;
  return put_many<kMode, Integers>(self, {key}, {address}, {size}, config)[0];
}

template <class List>
Codes get_many(PythonStore& self, const KeyList& keys, const List& addresses, const List& sizes) {
  const Items<GetItem, std::byte> items(keys, addresses, sizes);
  if (!items.is_valid()) return Codes(keys.size(), report_unequal_lists());
  return self.run_batch(
      keys.size(), [&](Store& store) { return store.get(items.all(), MemoryLocation::kAnywhere); });
}

template <WriteMode kMode>
void bind_pointer_writes(StoreClass& store, const std::string& verb) {
  const auto config = "config"_a = Config();
  store.def((verb + "_from").c_str(), &put_one<kMode>, "key"_a, "buffer_ptr"_a, "size"_a, config)
      .def(("batch_" + verb + "_from").c_str(), &put_many<kMode, Integers>, "keys"_a,
           "buffer_ptrs"_a, "sizes"_a, config);
}

}  // namespace

void bind_pointers(StoreClass& store) {
  bind_pointer_writes<WriteMode::kPut>(store, "put");
  bind_pointer_writes<WriteMode::kUpsert>(store, "upsert");
  store
      .def("batch_put_from_multi_buffers", &put_many<WriteMode::kPut, IntegerLists>, "keys"_a,
           "all_buffer_ptrs"_a, "all_sizes"_a, "config"_a = Config())
      .def(
          "get_into",
          [](PythonStore& self, const Key& key, std::uint64_t address, std::uint64_t size) {
            return get_many<Integers>(self, {key}, {address}, {size})[0];
          },
          "key"_a, "buffer_ptr"_a, "size"_a)
      .def("batch_get_into", &get_many<Integers>, "keys"_a, "buffer_ptrs"_a, "sizes"_a)
      .def(
          "batch_get_into_multi_buffers",
          [](PythonStore& self, const KeyList& keys, const IntegerLists& addresses,
             const IntegerLists& sizes,
             Flag /*same_node*/) { return get_many(self, keys, addresses, sizes); },
          "keys"_a, "all_buffer_ptrs"_a, "all_sizes"_a, "prefer_alloc_in_same_node"_a = false);
}

}  // namespace tiffin::python::drop_in
