// Pools, the block manager and the job tracker.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "calls.h"
#include "layouts.h"
#include "tiffin/block_manager.h"
#include "tiffin/job_tracker.h"
#include "util/errors.h"

namespace tiffin::python {
namespace {

using kv::BlockManager;
using kv::JobTracker;
using kv::SequenceId;

std::uint64_t limit_of(nb::handle limit, const char* name) {
  return limit.is_none() ? UINT64_MAX : count_of(limit, name);
}

void make_pools(kv::Pools* self, const kv::Layout& layout, std::uint64_t memory_bytes,
                nb::handle max_tokens, nb::handle typical_tokens, nb::handle extra_tokens,
                nb::handle draft_tokens, std::uint8_t split, std::vector<double> shares) {
  const kv::Budget budget{
      memory_bytes,
      max_tokens.is_none() ? kv::kMaxPromptTokens : count_of(max_tokens, "max_tokens"),
      typical_tokens.is_none() ? 0 : count_of(typical_tokens, "typical_tokens"),
      count_of(extra_tokens, "extra_tokens"),
      count_of(draft_tokens, "draft_tokens"),
      kv::Split{split},
      std::move(shares)};
  new (self) kv::Pools(value_of(kv::Pools::create(layout, budget)));
}

void bind_pools(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<kv::Pools>(module, "Pools")
      .def("__init__", &make_pools, nb::arg(), nb::arg(), any, any, any, any, nb::arg(), nb::arg())
      .def("pools",
           [](const kv::Pools& self) {
             nb::list rows;
             for (const kv::Pool& pool : self.pools()) {
               rows.append(nb::make_tuple(pool.groups, static_cast<int>(pool.attention),
                                          pool.window, pool.block_tokens, pool.page_bytes,
                                          pool.share, pool.pages));
             }
             return rows;
           })
      .def_prop_ro("max_tokens", &kv::Pools::max_tokens)
      .def_prop_ro("bytes", &kv::Pools::bytes)
      .def_prop_ro("available_tokens",
                   [](const kv::Pools& self) { return self.available_tokens(); })
      .def("sequences", [](const kv::Pools& self, nb::handle tokens) {
        return self.sequences(count_of(tokens, "tokens"));
      });
}

struct PythonRequest {
  std::vector<kv::Token> tokens;
  kv::Request request;
};

void make_request(PythonRequest* self, nb::handle tokens, nb::handle max_new_tokens,
                  nb::handle adapter, nb::handle salt, nb::handle media, nb::handle retention,
                  nb::handle max_reused_tokens, nb::handle max_step_tokens) {
  std::vector<kv::Token> ids = numbers_of(tokens, "tokens");
  kv::Request request{ids,
                      count_of(max_new_tokens, "max_new_tokens"),
                      context_of(adapter, salt, media),
                      {},
                      limit_of(max_reused_tokens, "max_reused_tokens"),
                      limit_of(max_step_tokens, "max_step_tokens")};
  for (const nb::handle range : items_of(retention, "retention")) {
    request.retention.push_back({numbers_of(nb::make_tuple(range.attr("priority")), "priority")[0],
                                 count_of(range.attr("start"), "start"),
                                 limit_of(range.attr("stop"), "stop")});
    if (const auto seconds = nb::cast<Seconds>(range.attr("duration"))) {
      request.retention.back().duration = milliseconds_of(*seconds, "duration");
    }
  }
  // Moving a vector keeps its elements where the request points.
  new (self) PythonRequest{std::move(ids), std::move(request)};
}

class PythonManager {
 public:
  PythonManager(const kv::Pools& pools, bool reuse, bool partial_reuse, nb::handle max_events,
                nb::handle offload_priority, double store_timeout)
      : manager_(value_of(BlockManager::create(
            pools, {reuse, partial_reuse, count_of(max_events, "max_events"),
                    numbers_of(nb::make_tuple(offload_priority), "offload_priority")[0],
                    duration_of(store_timeout, "store_timeout")}))) {}

  // Runs `call` without the GIL, since it may wait for the store, and one thread at a time.
  template <class F>
  auto with(F call) {
    if (user_ == std::this_thread::get_id()) raise(invalid("copy_page must not call the manager"));
    return without_gil([&] {
      const std::scoped_lock lock(mutex_);
      user_ = std::this_thread::get_id();
      auto result = call(manager_);
      user_ = std::thread::id();
      return result;
    });
  }

  void attach(const PythonPages& pages, const Client* store) {
    const auto client = store != nullptr ? std::optional(*store) : std::nullopt;
    value_of(with([&](BlockManager& manager) { return manager.attach(pages.pages, client); }));
    memory_ = pages.memory;
  }

  // The caller keeps `copy` alive, where the garbage collector can see it.
  void attach_copy(nb::handle copy) {
    const auto call = [copy](std::size_t group, kv::PageId from, kv::PageId to) -> Status {
      const nb::gil_scoped_acquire gil;
      try {
        copy(group, from, to);
        return {};
      } catch (nb::python_error& error) {
        error.restore();  // raise() passes it on.
        return invalid("copy_page failed");
      }
    };
    value_of(with([&](BlockManager& manager) { return manager.attach(call); }));
  }

 private:
  std::shared_ptr<Borrowed> memory_;  // Before the manager, whose jobs use it.
  BlockManager manager_;
  std::mutex mutex_;
  std::atomic<std::thread::id> user_;
};

// Nothing if there was no room.
template <class T>
std::optional<T> unless_full(Result<T>&& result) {
  if (!result.ok() && result.error().code == Code::kStoreFull) return std::nullopt;
  return value_of(std::move(result));
}

std::optional<std::uint64_t> add(PythonManager& self, const PythonRequest& given) {
  const auto id = unless_full(self.with([&](BlockManager& of) { return of.add(given.request); }));
  return id ? std::optional(static_cast<std::uint64_t>(*id)) : std::nullopt;
}

bool grow(PythonManager& self, std::uint64_t id, nb::handle tokens, nb::handle max_step_tokens) {
  const std::vector<kv::Token> ids = numbers_of(tokens, "tokens");
  const std::uint64_t most = limit_of(max_step_tokens, "max_step_tokens");
  return unless_full(
             self.with([&](BlockManager& of) { return of.grow(SequenceId{id}, ids, most); }))
      .has_value();
}

void rewind(PythonManager& self, std::uint64_t id, nb::handle tokens) {
  const std::uint64_t count = count_of(tokens, "tokens");
  value_of(self.with([&](BlockManager& of) { return of.rewind(SequenceId{id}, count); }));
}

nb::tuple info(PythonManager& self, std::uint64_t id) {
  const auto now = value_of(self.with([&](BlockManager& of) { return of.info(SequenceId{id}); }));
  return nb::make_tuple(now.tokens, now.start, now.stop, now.reused_tokens, now.loaded_tokens,
                        now.loading);
}

std::vector<std::int32_t> page_table(PythonManager& self, std::uint64_t id, nb::handle group) {
  const std::uint64_t number = count_of(group, "group");
  return value_of(self.with([&](BlockManager& of) -> Result<std::vector<std::int32_t>> {
    TIFFIN_LET(table, of.page_table(SequenceId{id}, number));
    return std::vector<std::int32_t>(table.begin(), table.end());  // kNoPage becomes -1.
  }));
}

nb::list take_events(PythonManager& self) {
  nb::list rows;
  for (const kv::BlockEvent& event : self.with([](BlockManager& of) { return of.take_events(); })) {
    rows.append(nb::make_tuple(event.number,
                               event.kind == kv::BlockEvent::Kind::kStored ? "stored" : "removed",
                               event.pool, bytes_of(event.key),
                               event.parent ? nb::object(bytes_of(*event.parent)) : nb::none(),
                               event.tokens, event.priority));
  }
  return rows;
}

nb::tuple stats(PythonManager& self) {
  const kv::ManagerStats now = self.with([](BlockManager& of) { return of.stats(); });
  return nb::make_tuple(
      now.prompt_tokens, now.reused_tokens, now.loaded_tokens, now.evicted_blocks,
      now.offloaded_blocks, now.copied_pages, now.store_errors,
      now.last_store_error ? nb::cast(now.last_store_error->message) : nb::none());
}

// Binds a method that takes a request, or a sequence, alone.
template <auto kMethod>
auto of_request(PythonManager& self, const PythonRequest& given) {
  return value_of(self.with([&](BlockManager& of) { return (of.*kMethod)(given.request); }));
}

template <auto kMethod>
auto of_sequence(PythonManager& self, std::uint64_t id) {
  const auto value =
      value_of(self.with([&](BlockManager& of) { return (of.*kMethod)(SequenceId{id}); }));
  if constexpr (std::is_enum_v<decltype(value)>) return static_cast<std::uint64_t>(value);
}

void bind_manager(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<PythonRequest>(module, "Request")
      .def("__init__", &make_request, any, any, any, any, any, any, any, any);
  nb::class_<PythonManager>(module, "BlockManager")
      .def(nb::init<const kv::Pools&, bool, bool, nb::handle, nb::handle, double>())
      .def("attach", &PythonManager::attach, nb::arg(), any)
      .def("attach_copy", &PythonManager::attach_copy)
      .def("free_pages",
           [](PythonManager& self) { return self.with(std::mem_fn(&BlockManager::free_pages)); })
      .def("available_tokens",
           [](PythonManager& self) {
             return self.with(std::mem_fn(&BlockManager::available_tokens));
           })
      .def("demand", &of_request<&BlockManager::demand>)
      .def("fits", &of_request<&BlockManager::fits>)
      .def("add", &add)
      .def("grow", &grow, nb::arg(), any, any)
      .def("rewind", &rewind, nb::arg(), any)
      .def("advance", &of_sequence<&BlockManager::advance>)
      .def("fork", &of_sequence<&BlockManager::fork>)
      .def("free", &of_sequence<&BlockManager::free>)
      .def("info", &info)
      .def("page_table", &page_table, nb::arg(), any)
      .def("take_events", &take_events)
      .def("stats", &stats);
}

std::vector<JobTracker::Page> tracked_pages_of(nb::handle pages) {
  const std::vector<std::uint32_t> numbers = numbers_of(pages, "pages");
  return {numbers.begin(), numbers.end()};
}

nb::list numbers_of_jobs(const std::vector<kv::JobId>& ids) {
  nb::list numbers;
  for (const kv::JobId id : ids) numbers.append(static_cast<std::uint64_t>(id));
  return numbers;
}

void bind_tracker(nb::module_& module) {
  nb::class_<JobTracker>(module, "JobTracker")
      .def(nb::init<>())
      .def("start",
           [](JobTracker& self, std::uint64_t owner, bool writes, nb::handle pages,
              std::uint32_t ranks) {
             const auto access = writes ? JobTracker::Access::kWrite : JobTracker::Access::kRead;
             return static_cast<std::uint64_t>(
                 value_of(self.start(owner, access, tracked_pages_of(pages), ranks)));
           })
      .def("finish",
           [](JobTracker& self, std::uint64_t job, std::uint32_t rank, bool ok) -> nb::object {
             const auto ended = value_of(self.finish(kv::JobId{job}, rank, ok));
             if (!ended) return nb::none();
             return nb::make_tuple(ended->owner, ended->pages, ended->ok, ended->abandoned);
           })
      .def("abandon", [](JobTracker& self,
                         std::uint64_t owner) { return numbers_of_jobs(self.abandon(owner)); })
      .def("jobs_of", [](JobTracker& self,
                         std::uint64_t owner) { return numbers_of_jobs(self.jobs_of(owner)); })
      .def("jobs_using",
           [](JobTracker& self, nb::handle pages) {
             return numbers_of_jobs(self.jobs_using(tracked_pages_of(pages)));
           })
      .def("__len__", &JobTracker::jobs)
      .def_prop_ro("held_pages", &JobTracker::held_pages);
}

}  // namespace

void bind_paging(nb::module_& module) {
  bind_pools(module);
  bind_manager(module);
  bind_tracker(module);
}

}  // namespace tiffin::python
