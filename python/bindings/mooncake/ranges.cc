// Binds Mooncake's calls that read byte ranges of values.
#include "arguments.h"

namespace tiffin::python::drop_in {
namespace {

Codes read_in_sessions(PythonStore& self, const KeyList& keys, const IntegerLists& addresses,
                       const IntegerLists& sizes, const IntegerLists& offsets) {
  if (addresses.size() != keys.size() || sizes.size() != keys.size() ||
      offsets.size() != keys.size()) {
    return Codes(keys.size(), report_unequal_lists());
  }
  return self.run_batch(keys.size(), [&](Store& store) {
    Codes codes(keys.size());
    std::vector<Range> ranges;
    Indices key_indices;
    for (std::size_t index = 0; index < keys.size(); ++index) {
      const std::size_t pieces = addresses[index].size();
      const bool lengths_match = sizes[index].size() == pieces && offsets[index].size() == pieces;
      codes[index] = lengths_match ? self.sessions.check(keys[index].text) : report_unequal_lists();
      for (std::size_t position = 0; position < pieces && codes[index] == 0; ++position) {
        ranges.push_back(
            {keys[index].text, offsets[index][position],
             region_at<std::byte>(addresses[index][position], sizes[index][position])});
        key_indices.push_back(index);
      }
    }
    const Codes lengths = read_ranges(store, ranges);
    for (std::size_t position = 0; position < lengths.size(); ++position) {
      std::int64_t& code = codes[key_indices[position]];
      if (code >= 0) code = lengths[position] < 0 ? lengths[position] : code + lengths[position];
    }
    return codes;
  });
}

// The arguments of get_into_ranges. The nested lists are indexed by buffer, key and fragment.
struct Fragments {
  using Output = std::vector<std::vector<Codes>>;

  // Returns kInvalid for every fragment, in Mooncake's shape even if the lists' lengths differ.
  Output all_invalid() const {
    Output output(buffers.size());
    for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer) {
      const std::size_t count = buffer < keys.size() ? keys[buffer].size() : 1;
      for (std::size_t key = 0; key < count; ++key) {
        const bool is_given = buffer < targets.size() && key < targets[buffer].size();
        output[buffer].emplace_back(is_given ? targets[buffer][key].size() : 1, kInvalid);
      }
    }
    return output;
  }

  // Returns whether `length_of` gives `count` for all of `targets`, `sources` and `sizes`.
  bool lengths_equal(std::size_t count, auto length_of) const {
    const bool lengths_match =
        length_of(targets) == count && length_of(sources) == count && length_of(sizes) == count;
    if (!lengths_match) report_unequal_lists();
    return lengths_match;
  }

  Output read(Store& store) const {
    Output output = all_invalid();
    if (keys.size() != buffers.size()) return report_unequal_lists(), output;
    if (!lengths_equal(buffers.size(), [](const auto& list) { return list.size(); })) return output;
    std::vector<Range> ranges;
    std::vector<std::int64_t*> code_slots;
    for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer) {
      const std::optional<std::uint64_t> available = store.buffers().bytes_after(buffers[buffer]);
      if (!available)
        report_error(invalid("get_into_ranges needs a registered buffer; register it first"));
      const auto key_count = [&](const auto& list) { return list[buffer].size(); };
      if (!available || !lengths_equal(keys[buffer].size(), key_count)) continue;
      for (std::size_t key = 0; key < keys[buffer].size(); ++key) {
        Codes& codes = output[buffer][key];
        if (!lengths_equal(codes.size(),
                           [&](const auto& list) { return list[buffer][key].size(); }))
          continue;
        for (std::size_t position = 0; position < codes.size(); ++position) {
          const std::uint64_t target = targets[buffer][key][position];
          const std::uint64_t size = sizes[buffer][key][position];
          if (target > *available || size > *available - target) {
            report_error(invalid("a range passes the end of its registered buffer; shorten it"));
            continue;
          }
          ranges.push_back({keys[buffer][key].text, sources[buffer][key][position],
                            region_at<std::byte>(buffers[buffer] + target, size)});
          code_slots.push_back(&codes[position]);
        }
      }
    }
    const Codes lengths = read_ranges(store, ranges);
    for (std::size_t position = 0; position < lengths.size(); ++position)
      *code_slots[position] = lengths[position];
    return output;
  }

  const Integers& buffers;
  const std::vector<KeyList>& keys;
  const std::vector<IntegerLists>& targets;
  const std::vector<IntegerLists>& sources;
  const std::vector<IntegerLists>& sizes;
};

Fragments::Output read_fragments(PythonStore& self, const Integers& buffers,
                                 const std::vector<KeyList>& keys,
                                 const std::vector<IntegerLists>& targets,
                                 const std::vector<IntegerLists>& sources,
                                 const std::vector<IntegerLists>& sizes) {
  const Fragments fragments{buffers, keys, targets, sources, sizes};
  return self.run(fragments.all_invalid(), [&](Store& store) { return fragments.read(store); });
}

Codes start_sessions(PythonStore& self, const KeyList& keys) {
  return self.run_batch(keys.size(),
                        [&](Store& store) { return self.sessions.start(store, views_of(keys)); });
}

std::int64_t end_sessions(PythonStore& self, const KeyList& keys) {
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
