// Binds Plan, a list of block transfers that one process computes and pickles for others to run.
#include <nanobind/stl/vector.h>

#include <cstring>

#include "kv/pages.h"
#include "layouts.h"
#include "task.h"
#include "util/errors.h"

namespace tiffin::python {
namespace {

struct Plan {
  kv::Digest layout{};
  std::shared_ptr<const std::vector<kv::Move>> transfers;
  kv::Locations locations;
};

Plan make_plan(const kv::Digest& layout, std::vector<kv::Move> transfers,
               kv::Locations locations = {}) {
  return {layout, std::make_shared<const std::vector<kv::Move>>(std::move(transfers)),
          std::move(locations)};
}

Plan plan_for_load(const kv::Prompt& prompt, const kv::Transfer& transfer,
                   const kv::Locations& locations) {
  return make_plan(prompt.layout().engine_digest(), value_or_raise(kv::plan_load(prompt, transfer)),
                   locations);
}

Plan plan_for_save(const kv::Prompt& prompt, const kv::Transfer& transfer) {
  return make_plan(prompt.layout().engine_digest(),
                   value_or_raise(kv::plan_save(prompt, transfer)));
}

// Locations describe one prompt, so a joined plan has none.
Plan join_plans(const std::vector<Plan>& plans) {
  if (plans.empty()) raise(invalid("there is no plan to join; give at least one"));
  std::vector<kv::Move> transfers;
  for (const Plan& plan : plans) {
    if (plan.layout != plans[0].layout) raise(invalid("the plans are of different layouts"));
    transfers.insert(transfers.end(), plan.transfers->begin(), plan.transfers->end());
  }
  return make_plan(plans[0].layout, std::move(transfers));
}

nb::tuple state_of(const Plan& plan) {
  return nb::make_tuple(to_bytes(plan.layout),
                        nb::bytes(plan.transfers->data(), std::span(*plan.transfers).size_bytes()),
                        to_bytes(plan.locations.encode()));
}

void restore(Plan* self, const nb::tuple& state) {
  const Error corrupt = invalid("the plan is corrupt, or from another release");
  if (state.size() != 3) raise(corrupt);
  const auto layout = nb::cast<nb::bytes>(state[0]);
  const auto packed = nb::cast<nb::bytes>(state[1]);
  kv::Digest digest{};
  if (layout.size() != digest.size() || packed.size() % sizeof(kv::Move) != 0) raise(corrupt);
  std::vector<kv::Move> transfers(packed.size() / sizeof(kv::Move));
  std::memcpy(digest.data(), layout.data(), digest.size());
  if (!transfers.empty()) std::memcpy(transfers.data(), packed.data(), packed.size());
  const auto locations = nb::cast<nb::bytes>(state[2]);
  new (self)
      Plan(make_plan(digest, std::move(transfers),
                     value_or_raise(kv::Locations::decode({locations.c_str(), locations.size()}))));
}

std::vector<kv::PageId> pages_of(const Plan& plan) {
  std::vector<kv::PageId> pages;
  for (const kv::Move& transfer : *plan.transfers) pages.push_back(transfer.page);
  return pages;
}

// The task returns (pages that failed, bytes transferred).
template <class Call>
Task transfer_task(const Plan& plan, const Client& client, const PythonPages& pages,
                   const std::optional<Gpu>& after, const Call& call) {
  if (plan.layout != pages.pages.state().layout.engine_digest()) {
    raise(invalid("the plan and the pages are of different layouts; make both from one"));
  }
  return make_task(
      client,
      [=](const Client& self, const CallOptions& options) {
        return call(self, pages.pages, *plan.transfers, on_gpu(options, after));
      },
      [plan](const kv::Moved& result) {
        std::vector<kv::PageId> failed;
        for (std::size_t index = 0; index < result.done.size(); ++index) {
          if (!result.done[index]) failed.push_back((*plan.transfers)[index].page);
        }
        return nb::make_tuple(failed, result.bytes);
      });
}

Task load(const Plan& plan, const Client& client, const PythonPages& pages,
          const std::optional<Gpu>& after, bool leased,
          const std::optional<kv::LayerProgress>& by_layer) {
  return transfer_task(plan, client, pages, after,
                       [load_options = kv::LoadOptions{leased, by_layer, plan.locations}](
                           const Client& self, const kv::Pages& into, const auto& transfers,
                           const CallOptions& options) {
                         return kv::load_blocks(self, into, transfers, load_options, options);
                       });
}

Task save(const Plan& plan, const Client& client, const PythonPages& pages,
          const std::optional<Gpu>& after) {
  return transfer_task(plan, client, pages, after,
                       [](const Client& self, const kv::Pages& from, const auto& transfers,
                          const CallOptions& options) {
                         return kv::save_blocks(self, from, transfers, {.wait_for_room = false},
                                                options);
                       });
}

}  // namespace

void bind_plans(nb::module_& module) {
  nb::class_<kv::LayerProgress>(module, "LayerProgress")
      .def(nb::init<>())
      .def("is_assured", &kv::LayerProgress::is_assured)
      .def("wait_for", [](const kv::LayerProgress& self, std::uint32_t layer) {
        value_or_raise(without_gil([&] { return self.wait_for(layer); }));
      });
  nb::class_<Plan>(module, "Plan")
      .def_static("for_load", &plan_for_load)
      .def_static("for_save", &plan_for_save)
      .def_static("joined", &join_plans)
      .def("__len__", [](const Plan& self) { return self.transfers->size(); })
      .def("__getstate__", &state_of)
      .def("__setstate__", &restore)
      .def("pages", &pages_of)
      .def("load", &load, nb::arg(), nb::arg(), kAnyOrNone, nb::arg(), kAnyOrNone)
      .def("save", &save, nb::arg(), nb::arg(), kAnyOrNone);
}

}  // namespace tiffin::python
