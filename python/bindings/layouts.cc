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

// XXH3 of a contiguous buffer. Several threads can compute one each at the same time.
std::uint64_t checksum_of(nb::handle bytes) {
  Py_buffer view{};
  if (PyObject_GetBuffer(bytes.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::span<const std::byte> memory(static_cast<const std::byte*>(view.buf),
                                          static_cast<std::size_t>(view.len));
  const std::uint64_t checksum = without_gil([&] { return kernels::hash(memory, 0); });
  PyBuffer_Release(&view);
  return checksum;
}

std::vector<std::uint64_t> wide_numbers_of(nb::handle owner, const char* field) {
  const std::vector<std::uint32_t> numbers = numbers_of(owner.attr(field), field);
  return {numbers.begin(), numbers.end()};
}

kv::Group group_of(nb::handle group) {
  return {.name = text_of(group.attr("name"), "name"),
          .layers = numbers_of(group.attr("layers"), "layers"),
          .dtype = text_of(group.attr("dtype"), "dtype"),
          .block_tokens = number_of(group, "block_tokens"),
          .page_shape = wide_numbers_of(group, "page_shape"),
          .page_format = text_of(group.attr("page_format"), "page_format"),
          .shards = number_of(group, "shards"),
          .attention = static_cast<kv::Attention>(number_of(group, "attention")),
          .window = number_of(group, "window"),
          .context_shards = number_of(group, "context_shards"),
          .stage = number_of(group, "stage")};
}

// In the order of the fields of kv.Group.
nb::tuple fields_of(const kv::Group& group) {
  return nb::make_tuple(group.name, group.layers, group.dtype, group.page_shape, group.block_tokens,
                        group.page_format, group.shards, static_cast<int>(group.attention),
                        group.window, group.context_shards, group.stage);
}

// `config` is the text of a config as str, its path as bytes, or None.
Result<kv::Model> model_of(nb::handle config, nb::handle given) {
  if (config.is_none()) {
    return kv::Model::uniform(number_of(given, "layers"), number_of(given, "kv_heads"),
                              number_of(given, "head_dim"));
  }
  const std::string text = text_of(config, "config");
  if (!nb::isinstance<nb::bytes>(config)) return kv::Model::from_config(text);
  TIFFIN_LET(path, expand_home(text));
  return kv::Model::from_file(path);
}

nb::list model_groups(nb::handle config, nb::handle given) {
  const kv::Model model = value_of(model_of(config, given));
  const kv::Deployment deployment{
      .block_tokens = number_of(given, "block_tokens"),
      .snapshot_tokens = number_of(given, "snapshot_tokens"),
      .dtype = text_of(given.attr("dtype"), "dtype"),
      .indexer_dtype = text_of(given.attr("indexer_dtype"), "indexer_dtype"),
      .tensor_parallel = number_of(given, "tensor_parallel"),
      .pipeline_parallel = number_of(given, "pipeline_parallel"),
      .context_parallel = number_of(given, "context_parallel"),
      .windows = wide_numbers_of(given, "windows")};
  nb::list groups;
  for (const kv::Group& group : value_of(kv::groups_of(model, deployment))) {
    groups.append(fields_of(group));
  }
  return groups;
}

void make_layout(kv::Layout* self, nb::handle model, nb::handle revision, nb::handle groups) {
  std::vector<kv::Group> read;
  for (const nb::handle group : items_of(groups, "groups")) read.push_back(group_of(group));
  new (self) kv::Layout(value_of(
      kv::Layout::create(text_of(model, "model"), text_of(revision, "revision"), std::move(read))));
}

std::size_t group_number(const kv::Layout& layout, nb::handle group) {
  const std::uint64_t number = count_of(group, "group");
  if (number >= layout.groups().size()) raise(invalid("the layout has no group {}", number));
  return number;
}

void make_prompt(kv::Prompt* self, const kv::Layout& layout, nb::handle tokens, nb::handle adapter,
                 nb::handle salt, nb::handle media) {
  const std::vector<kv::Token> ids = numbers_of(tokens, "tokens");
  const kv::Context context = context_of(adapter, salt, media);
  new (self)
      kv::Prompt(value_of(without_gil([&] { return kv::Prompt::create(layout, ids, context); })));
}

nb::list keys_of(const kv::Prompt& prompt, std::int64_t group, std::int64_t shard,
                 nb::handle first) {
  const std::vector<kv::Group>& groups = prompt.layout().groups();
  const auto number = static_cast<std::size_t>(group);
  if (number >= groups.size() || shard < 0 || shard >= groups[number].shards) {
    raise(invalid("the layout has no shard {} of group {}", shard, group));
  }
  nb::list keys;
  for (const kv::Digest& key :
       prompt.keys(number, static_cast<std::uint32_t>(shard), count_of(first, "first"))) {
    keys.append(bytes_of(key));
  }
  return keys;
}

void make_pages(PythonPages* self, const kv::Layout& layout, nb::handle tensors,
                nb::handle shards) {
  auto memory = std::make_shared<Borrowed>();
  const std::vector<std::uint32_t> shard_of_group = numbers_of(shards, "shard");
  if (shard_of_group.size() != layout.groups().size()) {
    raise(invalid("give one shard, or one for each of the {} groups", layout.groups().size()));
  }
  std::vector<kv::GroupPages> groups;
  nb::object last;
  int gpu = kHost;
  for (const nb::handle of_group : items_of(tensors, "tensors")) {
    kv::GroupPages group;
    if (groups.size() < shard_of_group.size()) group.shard = shard_of_group[groups.size()];
    for (const nb::handle tensor : items_of(of_group, "a group's tensors")) {
      group.tensors.push_back(value_of(memory->tensor(tensor)));
      last = nb::borrow(tensor);
      gpu = group.tensors.back().gpu;
    }
    groups.push_back(std::move(group));
  }
  new (self) PythonPages{
      memory, value_of(without_gil([&] { return kv::Pages::create(layout, groups); })), last, gpu};
}

}  // namespace

std::string text_of(nb::handle text, const char* name) {
  const Result<std::string_view> read = key_of(text);
  if (!read.ok()) raise(invalid("{} must be str or bytes, not {}", name, nb::repr(text).c_str()));
  return std::string(*read);
}

std::uint64_t count_of(nb::handle count, const char* name) {
  const long long number = PyLong_AsLongLong(count.ptr());
  if (number >= 0) return static_cast<std::uint64_t>(number);
  PyErr_Clear();
  raise(invalid("{} is {}; give an int, 0 or more", name, nb::repr(count).c_str()));
}

std::uint32_t number_of(nb::handle owner, const char* field) {
  return numbers_of(nb::make_tuple(owner.attr(field)), field)[0];
}

kv::Context context_of(nb::handle adapter, nb::handle salt, nb::handle media) {
  kv::Context context{adapter.is_none() ? "" : text_of(adapter, "adapter"),
                      salt.is_none() ? "" : text_of(salt, "salt"),
                      {}};
  for (const nb::handle item : items_of(media, "media")) {
    context.media.push_back({text_of(item.attr("id"), "a media id"), number_of(item, "offset"),
                             number_of(item, "length")});
  }
  return context;
}

void bind_layouts(nb::module_& module) {
  module.def("checksum", &checksum_of);
  const auto any = nb::arg().none();
  nb::class_<kv::Layout>(module, "Layout")
      .def("__init__", &make_layout, any, any, any)
      .def_prop_ro("alignment", &kv::Layout::alignment)
      .def_prop_ro("digest", [](const kv::Layout& self) { return bytes_of(self.digest()); })
      .def("block_bytes",
           [](const kv::Layout& self, nb::handle group) {
             return self.block_bytes(group_number(self, group));
           })
      .def("first_needed_block",
           [](const kv::Layout& self, nb::handle group, nb::handle tokens) {
             return kv::first_needed_block(self.groups()[group_number(self, group)],
                                           count_of(tokens, "tokens"));
           })
      .def("shards_of", [](const kv::Layout& self, nb::handle given_rank, nb::handle given_ranks) {
        const std::uint64_t rank = count_of(given_rank, "rank");
        const std::uint64_t ranks = count_of(given_ranks, "tensor_parallel");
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
      .def("__init__", &make_prompt, nb::arg(), any, any, any, any)
      .def("__len__", &kv::Prompt::tokens)
      .def("keys", &keys_of)
      .def(
          "extended",
          [](const kv::Prompt& self, nb::handle tokens) {
            return value_of(self.extended(numbers_of(tokens, "tokens")));
          },
          any);
  nb::class_<Gpu>(module, "Mark").def_prop_ro("gpu", &Gpu::ordinal);
  nb::class_<PythonPages>(module, "Pages")
      .def("__init__", &make_pages, nb::arg(), any, any)
      .def("mark", &PythonPages::mark);
  module.def("model_groups", &model_groups, any, any);
}

}  // namespace tiffin::python
