#include "tiffin/documents.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "layouts.h"
#include "task.h"
#include "util/errors.h"

namespace tiffin::python {
namespace {

using PythonDocumentPages = BorrowedPages<kv::DocumentPages>;

kv::Document document_of(nb::handle document) {
  kv::Document read{
      {}, count_of(document.attr("origin"), "origin"), count_of(document.attr("length"), "length")};
  const std::string digest = text_of(document.attr("digest"), "digest");
  if (digest.size() != read.digest.size() || read.tokens > kv::kMaxPromptTokens)
    raise(invalid("the document is damaged; make it with kv.Document"));
  std::ranges::copy(digest, read.digest.begin());
  return read;
}

nb::bytes document_digest(nb::handle tokens, nb::handle preamble, nb::handle adapter,
                          nb::handle salt) {
  const kv::Context context = context_of(adapter, salt, nb::tuple());
  return bytes_of(
      value_of(kv::Document::create(numbers_of(tokens, "tokens"), numbers_of(preamble, "preamble"),
                                    context.adapter, context.salt))
          .digest);
}

kv::Rotary rotary_of(nb::handle given) {
  kv::Rotary rotary{{},
                    number_of(given, "start"),
                    number_of(given, "size"),
                    static_cast<bool>(nb::bool_(given.attr("interleaved")))};
  for (const nb::handle frequency : items_of(given.attr("frequencies"), "frequencies"))
    rotary.frequencies.push_back(nb::cast<float>(frequency));
  return rotary;
}

void make_document_pages(PythonDocumentPages* self, nb::handle model, nb::handle part,
                         nb::handle given) {
  auto memory = std::make_shared<Borrowed>();
  std::vector<kv::TokenTensor> tensors;
  nb::object last;
  for (const nb::handle item : items_of(given, "tensors")) {
    last = item.attr("tensor");
    kv::TokenTensor& tensor =
        tensors.emplace_back(value_of(memory->tensor(last)), text_of(item.attr("dtype"), "dtype"));
    if (const nb::object rotary = item.attr("rotary"); !rotary.is_none())
      tensor.rotary = rotary_of(rotary);
    tensor.table = number_of(item, "table");
  }
  const int gpu = tensors.empty() ? kHost : tensors[0].tensor.gpu;
  const std::string model_name = text_of(model, "model");
  const std::string part_name = text_of(part, "part");
  const auto create = [&] {
    return kv::DocumentPages::create(model_name, part_name, std::move(tensors));
  };
  new (self) PythonDocumentPages{memory, value_of(without_gil(create)), last, gpu};
}

Task save_one(const PythonDocumentPages& pages, const Client& client, nb::handle document,
              const kv::Transfer& transfer, const std::optional<Gpu>& after) {
  const auto call = [=, read = document_of(document)](const Client& self,
                                                      const CallOptions& options) {
    return kv::save_document(self, read, pages.pages, transfer.page_tables, on_gpu(options, after));
  };
  return make_task(client, call, kCast);
}

Task load_placed(const PythonDocumentPages& pages, const Client& client, nb::handle given,
                 const kv::Transfer& transfer, const std::optional<Gpu>& after) {
  std::vector<kv::Placement> placements;
  for (const nb::handle placement : items_of(given, "placements")) {
    placements.push_back({document_of(placement[0]), count_of(placement[1], "position")});
    if (nb::len(placement) > 2) placements.back().turned_to = count_of(placement[2], "turned_to");
  }
  const auto call = [=](const Client& self, const CallOptions& options) {
    return kv::load_documents(self, placements, pages.pages, transfer, on_gpu(options, after));
  };
  return make_task(client, call, kCast);
}

}  // namespace

void bind_documents(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("document_digest", &document_digest, any, any, any, any);
  module.def("document_keys", [](nb::handle document, nb::handle format) {
    return document_of(document).keys(text_of(format, "format"));
  });
  nb::class_<PythonDocumentPages>(module, "DocumentPages")
      .def("__init__", &make_document_pages, any, any, any)
      .def_prop_ro("format", [](const PythonDocumentPages& self) { return self.pages.format(); })
      .def("mark", &PythonDocumentPages::mark)
      .def("save", &save_one, nb::arg(), nb::arg(), nb::arg(), any)
      .def("load", &load_placed, nb::arg(), nb::arg(), nb::arg(), any);
  nb::class_<kv::DocumentFinder>(module, "DocumentFinder")
      .def(nb::init<>())
      .def(
          "add",
          [](kv::DocumentFinder& self, nb::handle tokens) {
            return value_of(self.add(numbers_of(tokens, "tokens")));
          },
          any)
      .def("remove", &kv::DocumentFinder::remove)
      .def(
          "find",
          [](const kv::DocumentFinder& self, nb::handle prompt) {
            nb::list found;
            for (const auto& [id, position] : self.find(numbers_of(prompt, "prompt")))
              found.append(nb::make_tuple(id, position));
            return found;
          },
          any);
}

}  // namespace tiffin::python
