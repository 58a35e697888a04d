// Transfers that one process plans and others carry out.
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
  std::shared_ptr<const std::vector<kv::Move>> moves;
};

Plan make_plan(const kv::Digest& layout, std::vector<kv::Move> moves) {
  return {layout, std::make_shared<const std::vector<kv::Move>>(std::move(moves))};
}

template <auto kPlanner>
Plan planned(const kv::Prompt& prompt, const kv::Transfer& transfer) {
  return make_plan(prompt.layout().digest(), value_of(kPlanner(prompt, transfer)));
}

Plan joined(const std::vector<Plan>& plans) {
  if (plans.empty()) raise(invalid("there is no plan to join; give at least one"));
  std::vector<kv::Move> moves;
  for (const Plan& plan : plans) {
    if (plan.layout != plans[0].layout) raise(invalid("the plans are of different layouts"));
    moves.insert(moves.end(), plan.moves->begin(), plan.moves->end());
  }
  return make_plan(plans[0].layout, std::move(moves));
}

nb::tuple state_of(const Plan& plan) {
  return nb::make_tuple(bytes_of(plan.layout),
                        nb::bytes(plan.moves->data(), std::span(*plan.moves).size_bytes()));
}

void restore(Plan* self, const nb::tuple& state) {
  const auto layout = nb::cast<nb::bytes>(state[0]);
  const auto packed = nb::cast<nb::bytes>(state[1]);
  kv::Digest digest{};
  if (layout.size() != digest.size() || packed.size() % sizeof(kv::Move) != 0) {
    raise(invalid("the plan is damaged, or from another release"));
  }
  std::vector<kv::Move> moves(packed.size() / sizeof(kv::Move));
  std::memcpy(digest.data(), layout.data(), digest.size());
  if (!moves.empty()) std::memcpy(moves.data(), packed.data(), packed.size());
  new (self) Plan(make_plan(digest, std::move(moves)));
}

std::vector<kv::PageId> pages_of(const Plan& plan) {
  std::vector<kv::PageId> pages;
  for (const kv::Move& move : *plan.moves) pages.push_back(move.page);
  return pages;
}

// Its result is the pages that were not moved, and the bytes that were.
template <class Call>
Task transfer_task(const Plan& plan, const Client& client, const PythonPages& pages,
                   const std::optional<Gpu>& after, const Call& call) {
  if (plan.layout != pages.pages.state().layout.digest()) {
    raise(invalid("the plan and the pages are of different layouts; make both from one"));
  }
  return make_task(
      client,
      [=](const Client& self, const CallOptions& options) {
        return call(self, pages.pages, *plan.moves, on_gpu(options, after));
      },
      [plan](const kv::Moved& moved) {
        std::vector<kv::PageId> failed;
        for (std::size_t at = 0; at < moved.done.size(); ++at) {
          if (!moved.done[at]) failed.push_back((*plan.moves)[at].page);
        }
        return nb::make_tuple(failed, moved.bytes);
      });
}

Task load(const Plan& plan, const Client& client, const PythonPages& pages,
          const std::optional<Gpu>& after, bool leased,
          const std::optional<kv::LayerProgress>& by_layer) {
  return transfer_task(
      plan, client, pages, after,
      [how = kv::LoadOptions{leased, by_layer}](const Client& self, const kv::Pages& into,
                                                const auto& moves, const CallOptions& options) {
        return kv::load_blocks(self, into, moves, how, options);
      });
}

Task save(const Plan& plan, const Client& client, const PythonPages& pages,
          const std::optional<Gpu>& after) {
  return transfer_task(
      plan, client, pages, after,
      [](const Client& self, const kv::Pages& from, const auto& moves, const CallOptions& options) {
        return kv::save_blocks(self, from, moves, {.wait_for_room = false}, options);
      });
}

}  // namespace

void bind_plans(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<kv::LayerProgress>(module, "LayerProgress")
      .def(nb::init<>())
      .def("is_assured", &kv::LayerProgress::is_assured)
      .def("wait_for", [](const kv::LayerProgress& self, std::uint32_t layer) {
        value_of(without_gil([&] { return self.wait_for(layer); }));
      });
  nb::class_<Plan>(module, "Plan")
      .def_static("for_load", &planned<&kv::plan_load>)
      .def_static("for_save", &planned<&kv::plan_save>)
      .def_static("joined", &joined)
      .def("__len__", [](const Plan& self) { return self.moves->size(); })
      .def("__getstate__", &state_of)
      .def("__setstate__", &restore)
      .def("pages", &pages_of)
      .def("load", &load, nb::arg(), nb::arg(), any, nb::arg(), any)
      .def("save", &save, nb::arg(), nb::arg(), any);
}

}  // namespace tiffin::python
