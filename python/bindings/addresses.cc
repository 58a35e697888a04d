// Binds the batch calls that take raw host addresses, which is how engines describe their buffers.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "batch.h"
#include "task.h"

namespace tiffin::python {
namespace {

using Integers = std::vector<std::uint64_t>;

// Key `i` has the next `counts[i]` pieces.
template <class Item, class Byte>
struct AddressBatch : KeyBatch {
  AddressBatch(nb::handle names, const Integers& addresses, const Integers& sizes,
               const Integers& counts)
      : KeyBatch(names) {
    const auto is_in_range = [&](std::uint64_t count) { return count <= sizes.size(); };
    if (counts.size() != keys().size() || addresses.size() != sizes.size() ||
        !std::ranges::all_of(counts, is_in_range) ||
        std::reduce(counts.begin(), counts.end()) != sizes.size()) {
      raise(invalid("give a count for each key, and an address and a size for each piece"));
    }
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      if (addresses[index] == 0) raise(invalid("an address is 0; give that of allocated memory"));
      pieces.push_back({std::bit_cast<Byte*>(addresses[index]), sizes[index]});
    }
    for (std::size_t index = 0, first = 0; index < counts.size(); first += counts[index++]) {
      items.push_back({keys()[index], std::span(pieces).subspan(first, counts[index])});
    }
  }

  std::vector<BasicRegion<Byte>> pieces;
  std::vector<Item> items;
};

Task put_from(const Client& client, nb::handle keys, const Integers& addresses,
              const Integers& sizes, const Integers& counts, const PutOptions& put) {
  using Puts = AddressBatch<PutItem, const std::byte>;
  const auto call = [put](const Client& self, const Puts& arguments, const CallOptions& options) {
    return self.put_many(arguments.items, put, options);
  };
  return batch_task(client, std::make_shared<Puts>(keys, addresses, sizes, counts), call, kCast);
}

Task get_to(const Client& client, nb::handle keys, const Integers& addresses, const Integers& sizes,
            const Integers& counts, std::uint64_t lease) {
  using Gets = AddressBatch<GetItem, std::byte>;
  const auto call = [lease](const Client& self, const Gets& arguments, const CallOptions& options) {
    return self.get_many_into(arguments.items, LeaseId{lease}, options);
  };
  return batch_task(client, std::make_shared<Gets>(keys, addresses, sizes, counts), call, kCast);
}

}  // namespace

void bind_addresses(nb::module_& module) {
  module.def("put_from_addresses", &put_from);
  module.def("get_to_addresses", &get_to);
}

}  // namespace tiffin::python
