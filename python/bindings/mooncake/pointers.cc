// The calls that move whole values from and to bare addresses.
#include "arguments.h"

namespace tiffin::python::drop_in {
namespace {

using Lists = std::vector<Numbers>;

// Not whole if the lists do not match.
template <class Item, class Byte>
class Items {
 public:
  Items(const KeyList& keys, const Numbers& addresses, const Numbers& sizes)
      : is_whole_(keys.size() == addresses.size() && add(addresses, sizes)) {
    for (std::size_t row = 0; row < keys.size() && is_whole_; ++row)
      items_.push_back({keys[row].text, {&pieces_[row], 1}});
  }

  Items(const KeyList& keys, const Lists& addresses, const Lists& sizes)
      : is_whole_(keys.size() == addresses.size() && keys.size() == sizes.size()) {
    for (std::size_t row = 0; row < keys.size() && is_whole_; ++row)
      is_whole_ = add(addresses[row], sizes[row]);
    for (std::size_t row = 0, at = 0; row < keys.size() && is_whole_; at += sizes[row++].size())
      items_.push_back({keys[row].text, std::span(pieces_).subspan(at, sizes[row].size())});
  }

  bool is_whole() const { return is_whole_; }
  std::span<const Item> all() const { return items_; }

 private:
  bool add(const Numbers& addresses, const Numbers& sizes) {
    if (addresses.size() != sizes.size()) return false;
    for (std::size_t at = 0; at < sizes.size(); ++at)
      pieces_.push_back(region_at<Byte>(addresses[at], sizes[at]));
    return true;
  }

  std::vector<BasicRegion<Byte>> pieces_;
  std::vector<Item> items_;
  bool is_whole_;
};

template <Write How, class List>
Codes put_many(Handle& self, const KeyList& keys, const List& addresses, const List& sizes,
               const Config& config) {
  const Items<PutItem, const std::byte> items(keys, addresses, sizes);
  if (!items.is_whole()) return Codes(keys.size(), unequal_lists());
  if (std::is_same_v<List, Numbers> && refuses_plain_put(config))
    return Codes(keys.size(), kInvalid);
  return self.put(items.all(), config, How, Memory::kAnywhere);
}

template <Write How>
std::int64_t put_one(Handle& self, const Key& key, std::uint64_t address, std::uint64_t size,
                     const Config& config) {
  if (size == 0 && self.store) return 0;
  return put_many<How, Numbers>(self, {key}, {address}, {size}, config)[0];
}

template <class List>
Codes get_many(Handle& self, const KeyList& keys, const List& addresses, const List& sizes) {
  const Items<GetItem, std::byte> items(keys, addresses, sizes);
  if (!items.is_whole()) return Codes(keys.size(), unequal_lists());
  return self.run_batch(keys.size(),
                        [&](Store& store) { return store.get(items.all(), Memory::kAnywhere); });
}

template <Write How>
void bind_pointer_writes(StoreClass& store, const std::string& verb) {
  const auto config = "config"_a = Config();
  store.def((verb + "_from").c_str(), &put_one<How>, "key"_a, "buffer_ptr"_a, "size"_a, config)
      .def(("batch_" + verb + "_from").c_str(), &put_many<How, Numbers>, "keys"_a, "buffer_ptrs"_a,
           "sizes"_a, config);
}

}  // namespace

void bind_pointers(StoreClass& store) {
  bind_pointer_writes<Write::kPut>(store, "put");
  bind_pointer_writes<Write::kUpsert>(store, "upsert");
  store
      .def("batch_put_from_multi_buffers", &put_many<Write::kPut, Lists>, "keys"_a,
           "all_buffer_ptrs"_a, "all_sizes"_a, "config"_a = Config())
      .def(
          "get_into",
          [](Handle& self, const Key& key, std::uint64_t address, std::uint64_t size) {
            return get_many<Numbers>(self, {key}, {address}, {size})[0];
          },
          "key"_a, "buffer_ptr"_a, "size"_a)
      .def("batch_get_into", &get_many<Numbers>, "keys"_a, "buffer_ptrs"_a, "sizes"_a)
      .def(
          "batch_get_into_multi_buffers",
          [](Handle& self, const KeyList& keys, const Lists& addresses, const Lists& sizes,
             Flag /*same_node*/) { return get_many(self, keys, addresses, sizes); },
          "keys"_a, "all_buffer_ptrs"_a, "all_sizes"_a, "prefer_alloc_in_same_node"_a = false);
}

}  // namespace tiffin::python::drop_in
