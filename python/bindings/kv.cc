#include "tiffin/kv.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/errors.h"
#include "borrowed.h"
#include "task.h"

namespace tiffin::python {
namespace {

struct PythonPages {
  std::shared_ptr<Borrowed> memory;
  kv::Pages pages;
};

std::string text_of(nb::handle text, const char* name) {
  const Result<std::string_view> read = key_of(text);
  if (!read.ok()) raise(invalid("{} must be str or bytes, not {}", name, nb::repr(text).c_str()));
  return std::string(*read);
}

std::uint32_t number_of(nb::handle owner, const char* field) {
  return numbers_of(nb::make_tuple(owner.attr(field)), field)[0];
}

kv::Group group_of(nb::handle group) {
  const std::vector<std::uint32_t> shape = numbers_of(group.attr("page_shape"), "page_shape");
  return {.name = text_of(group.attr("name"), "name"),
          .layers = numbers_of(group.attr("layers"), "layers"),
          .dtype = text_of(group.attr("dtype"), "dtype"),
          .block_tokens = number_of(group, "block_tokens"),
          .page_shape = {shape.begin(), shape.end()},
          .page_format = text_of(group.attr("page_format"), "page_format"),
          .shards = number_of(group, "shards")};
}

void make_layout(kv::Layout* self, nb::handle model, nb::handle revision, nb::handle groups) {
  std::vector<kv::Group> read;
  for (const nb::handle group : items_of(groups, "groups")) read.push_back(group_of(group));
  new (self) kv::Layout(value_of(
      kv::Layout::create(text_of(model, "model"), text_of(revision, "revision"), std::move(read))));
}

void make_prompt(kv::Prompt* self, const kv::Layout& layout, nb::handle tokens, nb::handle adapter,
                 nb::handle salt, nb::handle media) {
  const std::vector<kv::Token> ids = numbers_of(tokens, "tokens");
  kv::Context context{text_of(adapter, "adapter"), text_of(salt, "salt"), {}};
  for (const nb::handle item : items_of(media, "media")) {
    context.media.push_back({text_of(item.attr("id"), "a media id"), number_of(item, "offset"),
                             number_of(item, "length")});
  }
  new (self)
      kv::Prompt(value_of(without_gil([&] { return kv::Prompt::create(layout, ids, context); })));
}

nb::list keys_of(const kv::Prompt& prompt, std::int64_t group, std::int64_t shard) {
  const std::vector<kv::Group>& groups = prompt.layout().groups();
  const auto number = static_cast<std::size_t>(group);
  if (number >= groups.size() || shard < 0 || shard >= groups[number].shards) {
    raise(invalid("the layout has no shard {} of group {}", shard, group));
  }
  nb::list keys;
  for (const kv::Digest& key : prompt.keys(number, static_cast<std::uint32_t>(shard))) {
    keys.append(nb::bytes(key.data(), key.size()));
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
  for (const nb::handle of_group : items_of(tensors, "tensors")) {
    kv::GroupPages group;
    if (groups.size() < shard_of_group.size()) group.shard = shard_of_group[groups.size()];
    for (const nb::handle tensor : items_of(of_group, "a group's tensors")) {
      group.tensors.push_back(value_of(memory->tensor(tensor)));
    }
    groups.push_back(std::move(group));
  }
  new (self) PythonPages{memory, value_of(kv::Pages::create(layout, groups))};
}

kv::Transfer make_transfer(nb::handle tables, std::int64_t start,
                           std::optional<std::int64_t> stop) {
  if (start < 0 || stop.value_or(0) < 0) raise(invalid("start and stop must be 0 or more"));
  kv::Transfer transfer{{}, static_cast<std::uint64_t>(start), stop};
  for (const nb::handle table : items_of(tables, "page_tables")) {
    transfer.page_tables.push_back(numbers_of(table, "a group's page table"));
  }
  return transfer;
}

Task match(const Client& client, const kv::Prompt& prompt) {
  const auto call = [prompt](const Client& self, const CallOptions& options) {
    return kv::match(self, prompt, options);
  };
  return make_task(client, call, kCast);
}

Task lease(const Client& client, const kv::Prompt& prompt, double seconds) {
  const auto call = [prompt, ttl = milliseconds_of(seconds, "ttl")](const Client& self,
                                                                    const CallOptions& options) {
    return kv::lease(self, prompt, ttl, options);
  };
  return make_task(client, call, [](kv::LeasedPrefix prefix) {
    return nb::make_tuple(prefix.tokens, nb::cast(std::move(prefix.lease)));
  });
}

Task load(const Client& client, const kv::Prompt& prompt, const PythonPages& pages,
          const kv::Transfer& transfer, std::uint64_t lease) {
  const auto call = [=](const Client& self, const CallOptions& options) {
    return kv::load(self, prompt, pages.pages, transfer, LeaseId{lease}, options);
  };
  return make_task(client, call, kCast);
}

Task save(const Client& client, const kv::Prompt& prompt, const PythonPages& pages,
          const kv::Transfer& transfer, const PutOptions& put) {
  const auto call = [=](const Client& self, const CallOptions& options) {
    return kv::save(self, prompt, pages.pages, transfer, put, options);
  };
  return make_task(client, call, kCast);
}

}  // namespace

void bind_kv(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<kv::Layout>(module, "Layout")
      .def("__init__", &make_layout, any, any, any)
      .def_prop_ro("alignment", &kv::Layout::alignment)
      .def_prop_ro("digest", [](const kv::Layout& self) {
        return nb::bytes(self.digest().data(), self.digest().size());
      });
  nb::class_<kv::Prompt>(module, "Prompt")
      .def("__init__", &make_prompt, nb::arg(), any, any, any, any)
      .def("__len__", &kv::Prompt::tokens)
      .def("keys", &keys_of);
  nb::class_<PythonPages>(module, "Pages").def("__init__", &make_pages, nb::arg(), any, any);
  nb::class_<kv::Transfer>(module, "Transfer").def(nb::new_(&make_transfer), any, nb::arg(), any);
  module.def("kv_match", &match);
  module.def("kv_lease", &lease);
  module.def("kv_load", &load);
  module.def("kv_save", &save);
}

}  // namespace tiffin::python
