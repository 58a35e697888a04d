// Batches whose memory is given as addresses in the host's memory, as engines' pools describe it.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "batch.h"
#include "task.h"

namespace tiffin::python {
namespace {

using Numbers = std::vector<std::uint64_t>;

// Key `i` has the next `counts[i]` pieces.
template <class Item, class Byte>
struct AddressBatch : KeyBatch {
  AddressBatch(nb::handle names, const Numbers& addresses, const Numbers& sizes,
               const Numbers& counts)
      : KeyBatch(names) {
    const auto is_in_range = [&](std::uint64_t count) { return count <= sizes.size(); };
    if (counts.size() != keys().size() || addresses.size() != sizes.size() ||
        !std::ranges::all_of(counts, is_in_range) ||
        std::reduce(counts.begin(), counts.end()) != sizes.size()) {
      raise(invalid("give a count for each key, and an address and a size for each piece"));
    }
    for (std::size_t at = 0; at < sizes.size(); ++at) {
      if (addresses[at] == 0) raise(invalid("an address is 0; give that of allocated memory"));
      pieces.push_back({std::bit_cast<Byte*>(addresses[at]), sizes[at]});
    }
    for (std::size_t at = 0, first = 0; at < counts.size(); first += counts[at++]) {
      items.push_back({keys()[at], std::span(pieces).subspan(first, counts[at])});
    }
  }

  std::vector<BasicRegion<Byte>> pieces;
  std::vector<Item> items;
};

Task put_from(const Client& client, nb::handle keys, const Numbers& addresses, const Numbers& sizes,
              const Numbers& counts, const PutOptions& put) {
  using Puts = AddressBatch<PutItem, const std::byte>;
  const auto call = [put](const Client& self, const Puts& all, const CallOptions& options) {
    return self.put_many(all.items, put, options);
  };
  return batch_task(client, std::make_shared<Puts>(keys, addresses, sizes, counts), call, kCast);
}

Task get_to(const Client& client, nb::handle keys, const Numbers& addresses, const Numbers& sizes,
            const Numbers& counts, std::uint64_t lease) {
  using Gets = AddressBatch<GetItem, std::byte>;
  const auto call = [lease](const Client& self, const Gets& all, const CallOptions& options) {
    return self.get_many_into(all.items, LeaseId{lease}, options);
  };
  return batch_task(client, std::make_shared<Gets>(keys, addresses, sizes, counts), call, kCast);
}

}  // namespace

void bind_addresses(nb::module_& module) {
  module.def("put_from_addresses", &put_from);
  module.def("get_to_addresses", &get_to);
}

}  // namespace tiffin::python
