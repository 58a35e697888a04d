// The calls that read parts of values.
#include "arguments.h"

namespace tiffin::python::drop_in {
namespace {

using Lists = std::vector<Numbers>;

Codes read_in_sessions(Handle& self, const KeyList& keys, const Lists& addresses,
                       const Lists& sizes, const Lists& offsets) {
  if (addresses.size() != keys.size() || sizes.size() != keys.size() ||
      offsets.size() != keys.size()) {
    return Codes(keys.size(), unequal_lists());
  }
  return self.run_batch(keys.size(), [&](Store& store) {
    Codes codes(keys.size());
    std::vector<Range> ranges;
    Rows owners;
    for (std::size_t row = 0; row < keys.size(); ++row) {
      const std::size_t pieces = addresses[row].size();
      const bool is_even = sizes[row].size() == pieces && offsets[row].size() == pieces;
      codes[row] = is_even ? self.sessions.check(keys[row].text) : unequal_lists();
      for (std::size_t at = 0; at < pieces && codes[row] == 0; ++at) {
        ranges.push_back({keys[row].text, offsets[row][at],
                          region_at<std::byte>(addresses[row][at], sizes[row][at])});
        owners.push_back(row);
      }
    }
    const Codes lengths = read_ranges(store, ranges);
    for (std::size_t at = 0; at < lengths.size(); ++at) {
      std::int64_t& code = codes[owners[at]];
      if (code >= 0) code = lengths[at] < 0 ? lengths[at] : code + lengths[at];
    }
    return codes;
  });
}

// The lists of get_into_ranges, by buffer, key and fragment.
struct Fragments {
  using Answer = std::vector<std::vector<Codes>>;

  // All failures, in the shape that Mooncake gives also when the lists do not match.
  Answer refusal() const {
    Answer answer(buffers.size());
    for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer) {
      const std::size_t count = buffer < keys.size() ? keys[buffer].size() : 1;
      for (std::size_t key = 0; key < count; ++key) {
        const bool is_given = buffer < targets.size() && key < targets[buffer].size();
        answer[buffer].emplace_back(is_given ? targets[buffer][key].size() : 1, kInvalid);
      }
    }
    return answer;
  }

  // Whether `part` of each of the three lists of numbers has so many entries.
  bool all_have(std::size_t count, auto part) const {
    const bool even = part(targets) == count && part(sources) == count && part(sizes) == count;
    if (!even) unequal_lists();
    return even;
  }

  Answer read(Store& store) const {
    Answer answer = refusal();
    if (keys.size() != buffers.size()) return unequal_lists(), answer;
    if (!all_have(buffers.size(), [](const auto& list) { return list.size(); })) return answer;
    std::vector<Range> ranges;
    std::vector<std::int64_t*> places;
    for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer) {
      const std::optional<std::uint64_t> room = store.buffers().room_at(buffers[buffer]);
      if (!room) code_of(invalid("get_into_ranges needs a registered buffer; register it first"));
      const auto key_count = [&](const auto& list) { return list[buffer].size(); };
      if (!room || !all_have(keys[buffer].size(), key_count)) continue;
      for (std::size_t key = 0; key < keys[buffer].size(); ++key) {
        Codes& codes = answer[buffer][key];
        if (!all_have(codes.size(), [&](const auto& list) { return list[buffer][key].size(); }))
          continue;
        for (std::size_t at = 0; at < codes.size(); ++at) {
          const std::uint64_t target = targets[buffer][key][at];
          const std::uint64_t size = sizes[buffer][key][at];
          if (target > *room || size > *room - target) {
            code_of(invalid("a range passes the end of its registered buffer; shorten it"));
            continue;
          }
          ranges.push_back({keys[buffer][key].text, sources[buffer][key][at],
                            region_at<std::byte>(buffers[buffer] + target, size)});
          places.push_back(&codes[at]);
        }
      }
    }
    const Codes lengths = read_ranges(store, ranges);
    for (std::size_t at = 0; at < lengths.size(); ++at) *places[at] = lengths[at];
    return answer;
  }

  const Numbers& buffers;
  const std::vector<KeyList>& keys;
  const std::vector<Lists>& targets;
  const std::vector<Lists>& sources;
  const std::vector<Lists>& sizes;
};

Fragments::Answer read_fragments(Handle& self, const Numbers& buffers,
                                 const std::vector<KeyList>& keys,
                                 const std::vector<Lists>& targets,
                                 const std::vector<Lists>& sources,
                                 const std::vector<Lists>& sizes) {
  const Fragments fragments{buffers, keys, targets, sources, sizes};
  return self.run(fragments.refusal(), [&](Store& store) { return fragments.read(store); });
}

Codes start_sessions(Handle& self, const KeyList& keys) {
  return self.run_batch(keys.size(),
                        [&](Store& store) { return self.sessions.start(store, views_of(keys)); });
}

std::int64_t end_sessions(Handle& self, const KeyList& keys) {
  return self.run(kInvalid, [&](Store& /*store*/) { return self.sessions.end(views_of(keys)), 0; });
}

}  // namespace

void bind_ranges(StoreClass& store) {
  store.def("batch_get_session_start", &start_sessions, "keys"_a)
      .def("batch_get_session_end", &end_sessions, "keys"_a)
      .def("batch_get_into_multi_buffer_ranges", &read_in_sessions, "keys"_a, "all_buffer_ptrs"_a,
           "all_sizes"_a, "all_src_offsets"_a)
      .def("get_into_ranges", &read_fragments, "buffer_ptrs"_a, "all_keys"_a, "all_dst_offsets"_a,
           "all_src_offsets"_a, "all_sizes"_a);
}

}  // namespace tiffin::python::drop_in
