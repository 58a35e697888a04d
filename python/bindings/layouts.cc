#include "layouts.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "calls.h"
#include "tiffin/model.h"
#include "util/errors.h"
#include "util/kernels/hash.h"
#include "util/paths.h"

namespace tiffin::python {
namespace {

// Returns the XXH3 of a contiguous buffer. It releases the GIL, so threads can hash in parallel.
std::uint64_t checksum_of(nb::handle bytes) {
  Py_buffer view{};
  if (PyObject_GetBuffer(bytes.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::span<const std::byte> memory(static_cast<const std::byte*>(view.buf),
                                          static_cast<std::size_t>(view.len));
  const std::uint64_t checksum = without_gil([&] { return kernels::hash(memory, 0); });
  PyBuffer_Release(&view);
  return checksum;
}

std::vector<std::uint64_t> uint64s_field(nb::handle owner, const char* field) {
  const std::vector<std::uint32_t> numbers = to_uint32s(owner.attr(field), field);
  return {numbers.begin(), numbers.end()};
}

std::optional<kv::Canonical> canonical_of(nb::handle canonical) {
  if (canonical.is_none()) return std::nullopt;
  return kv::Canonical{uint32_field(canonical, "page_tokens"),
                       to_uint32s(canonical.attr("stage_layers"), "stage_layers")};
}

kv::Group group_of(nb::handle group) {
  return {.name = to_text(group.attr("name"), "name"),
          .layers = to_uint32s(group.attr("layers"), "layers"),
          .dtype = to_text(group.attr("dtype"), "dtype"),
          .block_tokens = uint32_field(group, "block_tokens"),
          .page_shape = uint64s_field(group, "page_shape"),
          .page_format = to_text(group.attr("page_format"), "page_format"),
          .shards = uint32_field(group, "shards"),
          .attention = static_cast<kv::Attention>(uint32_field(group, "attention")),
          .window = uint32_field(group, "window"),
          .context_shards = uint32_field(group, "context_shards"),
          .stage = uint32_field(group, "stage"),
          .canonical = canonical_of(group.attr("canonical"))};
}

// The tuple is in the order of the fields of Python's kv.Group.
nb::tuple fields_of(const kv::Group& group) {
  return nb::make_tuple(group.name, group.layers, group.dtype, group.page_shape, group.block_tokens,
                        group.page_format, group.shards, static_cast<int>(group.attention),
                        group.window, group.context_shards, group.stage);
}

// `config` is the text of a config as str, its path as bytes, or None.
Result<kv::Model> model_of(nb::handle config, nb::handle options) {
  if (config.is_none()) {
    return kv::Model::uniform(uint32_field(options, "layers"), uint32_field(options, "kv_heads"),
                              uint32_field(options, "head_dim"));
  }
  const std::string text = to_text(config, "config");
  if (!nb::isinstance<nb::bytes>(config)) return kv::Model::from_config(text);
  TIFFIN_LET(path, expand_home(text));
  return kv::Model::from_file(path);
}

nb::list model_groups(nb::handle config, nb::handle options) {
  const kv::Model model = value_or_raise(model_of(config, options));
  const kv::Deployment deployment{
      .block_tokens = uint32_field(options, "block_tokens"),
      .snapshot_tokens = uint32_field(options, "snapshot_tokens"),
      .dtype = to_text(options.attr("dtype"), "dtype"),
      .indexer_dtype = to_text(options.attr("indexer_dtype"), "indexer_dtype"),
      .tensor_parallel = uint32_field(options, "tensor_parallel"),
      .pipeline_parallel = uint32_field(options, "pipeline_parallel"),
      .context_parallel = uint32_field(options, "context_parallel"),
      .windows = uint64s_field(options, "windows")};
  nb::list groups;
  for (const kv::Group& group : value_or_raise(kv::groups_of(model, deployment))) {
    groups.append(fields_of(group));
  }
  return groups;
}

void make_layout(kv::Layout* self, nb::handle model, nb::handle revision, nb::handle groups) {
  std::vector<kv::Group> converted;
  for (const nb::handle group : to_tuple(groups, "groups")) converted.push_back(group_of(group));
  new (self) kv::Layout(value_or_raise(kv::Layout::create(
      to_text(model, "model"), to_text(revision, "revision"), std::move(converted))));
}

std::size_t group_number(const kv::Layout& layout, nb::handle group) {
  const std::uint64_t number = to_count(group, "group");
  if (number >= layout.groups().size()) raise(invalid("the layout has no group {}", number));
  return number;
}

void make_prompt(kv::Prompt* self, const kv::Layout& layout, nb::handle tokens, nb::handle adapter,
                 nb::handle salt, nb::handle media) {
  const std::vector<kv::Token> ids = to_uint32s(tokens, "tokens");
  const kv::Context context = context_of(adapter, salt, media);
  new (self) kv::Prompt(
      value_or_raise(without_gil([&] { return kv::Prompt::create(layout, ids, context); })));
}

nb::list keys_of(const kv::Prompt& prompt, std::int64_t group, std::int64_t shard, nb::handle first,
                 const kv::Locations& leased) {
  const std::vector<kv::Group>& groups = prompt.layout().groups();
  const auto number = static_cast<std::size_t>(group);
  if (number >= groups.size() || shard < 0 || shard >= groups[number].shards) {
    raise(invalid("the layout has no shard {} of group {}", shard, group));
  }
  nb::list keys;
  for (const kv::Digest& key :
       prompt.keys(number, static_cast<std::uint32_t>(shard), to_count(first, "first"), leased)) {
    keys.append(to_bytes(key));
  }
  return keys;
}

void make_pages(PythonPages* self, const kv::Layout& layout, nb::handle tensors, nb::handle shards,
                nb::handle shared, nb::handle stage, nb::handle savers) {
  auto memory = std::make_shared<BorrowedMemory>();
  const std::vector<std::uint32_t> shard_of_group = to_uint32s(shards, "shard");
  if (shard_of_group.size() != layout.groups().size()) {
    raise(invalid("give one shard, or one for each of the {} groups", layout.groups().size()));
  }
  const nb::tuple shared_of_group = to_tuple(shared, "shared");
  if (shared_of_group.size() != layout.groups().size()) {
    raise(invalid("give `shared` once, or for each of the {} groups", layout.groups().size()));
  }
  const nb::tuple savers_of_group = to_tuple(savers, "savers");
  if (savers_of_group.size() != layout.groups().size())
    raise(invalid("give `savers` for each of the {} groups", layout.groups().size()));
  std::vector<kv::GroupPages> groups;
  nb::object last;
  int gpu = kHost;
  for (const nb::handle group_tensors : to_tuple(tensors, "tensors")) {
    kv::GroupPages group;
    if (groups.size() < shard_of_group.size()) {
      group.shard = shard_of_group[groups.size()];
      const nb::handle is_shared = shared_of_group[groups.size()];
      if (!is_shared.is_none()) group.shared = static_cast<bool>(nb::bool_(is_shared));
      group.stage = to_uint32s(nb::make_tuple(stage), "stage")[0];
      const std::vector<std::uint32_t> pair = to_uint32s(savers_of_group[groups.size()], "savers");
      if (pair.size() != 2) raise(invalid("give a group's `savers` as (this rank's index, count)"));
      group.saver = pair[0];
      group.savers = pair[1];
    }
    for (const nb::handle tensor : to_tuple(group_tensors, "a group's tensors")) {
      group.tensors.push_back(value_or_raise(memory->tensor(tensor)));
      last = nb::borrow(tensor);
      gpu = group.tensors.back().gpu;
    }
    groups.push_back(std::move(group));
  }
  new (self) PythonPages{
      memory, value_or_raise(without_gil([&] { return kv::Pages::create(layout, groups); })), last,
      gpu};
}

}  // namespace

std::string to_text(nb::handle text, const char* name) {
  const Result<std::string_view> converted = key_of(text);
  if (!converted.ok())
    raise(invalid("{} must be str or bytes, not {}", name, nb::repr(text).c_str()));
  return std::string(*converted);
}

std::uint64_t to_count(nb::handle count, const char* name) {
  const long long number = PyLong_AsLongLong(count.ptr());
  if (number >= 0) return static_cast<std::uint64_t>(number);
  PyErr_Clear();
  raise(invalid("{} is {}; give an int, 0 or more", name, nb::repr(count).c_str()));
}

std::uint32_t uint32_field(nb::handle owner, const char* field) {
  return to_uint32s(nb::make_tuple(owner.attr(field)), field)[0];
}

kv::Context context_of(nb::handle adapter, nb::handle salt, nb::handle media) {
  kv::Context context{adapter.is_none() ? "" : to_text(adapter, "adapter"),
                      salt.is_none() ? "" : to_text(salt, "salt"),
                      {}};
  for (const nb::handle item : to_tuple(media, "media")) {
    context.media.push_back({to_text(item.attr("id"), "a media id"), uint32_field(item, "offset"),
                             uint32_field(item, "length")});
  }
  return context;
}

void bind_layouts(nb::module_& module) {
  module.def("checksum", &checksum_of);
  nb::class_<kv::Layout>(module, "Layout")
      .def("__init__", &make_layout, kAnyOrNone, kAnyOrNone, kAnyOrNone)
      .def_prop_ro("alignment", &kv::Layout::alignment)
      .def_prop_ro("digest", [](const kv::Layout& self) { return to_bytes(self.digest()); })
      .def("block_bytes",
           [](const kv::Layout& self, nb::handle group) {
             return self.block_bytes(group_number(self, group));
           })
      .def("first_needed_block",
           [](const kv::Layout& self, nb::handle group, nb::handle tokens) {
             return kv::first_needed_block(self.groups()[group_number(self, group)],
                                           to_count(tokens, "tokens"));
           })
      .def("shards_of", [](const kv::Layout& self, nb::handle rank_argument,
                           nb::handle ranks_argument) {
        const std::uint64_t rank = to_count(rank_argument, "rank");
        const std::uint64_t ranks = to_count(ranks_argument, "tensor_parallel");
        if (rank >= ranks || ranks > kv::kMaxShards) {
          raise(invalid("there is no rank {} among {}; count from 0 in each stage", rank, ranks));
        }
        std::vector<std::uint32_t> shards;
        for (const kv::Group& group : self.groups()) {
          shards.push_back(kv::shard_of(group, static_cast<std::uint32_t>(rank),
                                        static_cast<std::uint32_t>(ranks)));
        }
        return shards;
      });
  nb::class_<kv::Prompt>(module, "Prompt")
      .def("__init__", &make_prompt, nb::arg(), kAnyOrNone, kAnyOrNone, kAnyOrNone, kAnyOrNone)
      .def("__len__", &kv::Prompt::tokens)
      .def("keys", &keys_of)
      .def(
          "extended",
          [](const kv::Prompt& self, nb::handle tokens) {
            return value_or_raise(self.extended(to_uint32s(tokens, "tokens")));
          },
          kAnyOrNone);
  nb::class_<Gpu>(module, "Mark").def_prop_ro("gpu", &Gpu::ordinal);
  nb::class_<PythonPages>(module, "Pages")
      .def("__init__", &make_pages, nb::arg(), kAnyOrNone, kAnyOrNone, kAnyOrNone, kAnyOrNone,
           kAnyOrNone)
      .def("mark", &PythonPages::mark);
  module.def("model_groups", &model_groups, kAnyOrNone, kAnyOrNone);
}

}  // namespace tiffin::python
