// Binds the page pools, the block manager and the job tracker.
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
  return limit.is_none() ? UINT64_MAX : to_count(limit, name);
}

void make_pools(kv::Pools* self, const kv::Layout& layout, std::uint64_t memory_bytes,
                nb::handle max_tokens, nb::handle typical_tokens, nb::handle extra_tokens,
                nb::handle draft_tokens, std::uint8_t split, std::vector<double> shares) {
  const kv::Budget budget{
      memory_bytes,
      max_tokens.is_none() ? kv::kMaxPromptTokens : to_count(max_tokens, "max_tokens"),
      typical_tokens.is_none() ? 0 : to_count(typical_tokens, "typical_tokens"),
      to_count(extra_tokens, "extra_tokens"),
      to_count(draft_tokens, "draft_tokens"),
      kv::Split{split},
      std::move(shares)};
  new (self) kv::Pools(value_or_raise(kv::Pools::create(layout, budget)));
}

void bind_pools(nb::module_& module) {
  nb::class_<kv::Pools>(module, "Pools")
      .def("__init__", &make_pools, nb::arg(), nb::arg(), kAnyOrNone, kAnyOrNone, kAnyOrNone,
           kAnyOrNone, nb::arg(), nb::arg())
      .def("pools",
           [](const kv::Pools& self) {
             nb::list tuples;
             for (const kv::Pool& pool : self.pools()) {
               tuples.append(nb::make_tuple(pool.groups, static_cast<int>(pool.attention),
                                            pool.window, pool.block_tokens, pool.page_bytes,
                                            pool.share, pool.pages));
             }
             return tuples;
           })
      .def_prop_ro("max_tokens", &kv::Pools::max_tokens)
      .def_prop_ro("bytes", &kv::Pools::bytes)
      .def_prop_ro("available_tokens",
                   [](const kv::Pools& self) { return self.available_tokens(); })
      .def("sequences", [](const kv::Pools& self, nb::handle tokens) {
        return self.sequences(to_count(tokens, "tokens"));
      });
}

struct PythonRequest {
  std::vector<kv::Token> tokens;
  kv::Request request;
};

void make_request(PythonRequest* self, nb::handle tokens, nb::handle max_new_tokens,
                  nb::handle adapter, nb::handle salt, nb::handle media, nb::handle retention,
                  nb::handle max_reused_tokens, nb::handle max_step_tokens) {
  std::vector<kv::Token> ids = to_uint32s(tokens, "tokens");
  kv::Request request{ids,
                      to_count(max_new_tokens, "max_new_tokens"),
                      context_of(adapter, salt, media),
                      {},
                      limit_of(max_reused_tokens, "max_reused_tokens"),
                      limit_of(max_step_tokens, "max_step_tokens")};
  for (const nb::handle range : to_tuple(retention, "retention")) {
    request.retention.push_back({to_uint32s(nb::make_tuple(range.attr("priority")), "priority")[0],
                                 to_count(range.attr("start"), "start"),
                                 limit_of(range.attr("stop"), "stop")});
    if (const auto seconds = nb::cast<Seconds>(range.attr("duration"))) {
      request.retention.back().duration = milliseconds_of(*seconds, "duration");
    }
  }
  // `request` points into `ids`. Moving a vector does not move its elements.
  new (self) PythonRequest{std::move(ids), std::move(request)};
}

class PythonManager {
 public:
  PythonManager(const kv::Pools& pools, bool reuse, bool partial_reuse, nb::handle max_events,
                nb::handle offload_priority, double store_timeout, double prefill_rate)
      : manager_(value_or_raise(BlockManager::create(
            pools, {reuse, partial_reuse, to_count(max_events, "max_events"),
                    to_uint32s(nb::make_tuple(offload_priority), "offload_priority")[0],
                    duration_of(store_timeout, "store_timeout"), std::chrono::steady_clock::now,
                    prefill_rate}))) {}

  // Releases the GIL, since `call` may wait for the store.
  template <class F>
  auto run_locked(F call) {
    if (lock_owner_ == std::this_thread::get_id())
      raise(invalid("copy_page must not call the manager"));
    return without_gil([&] {
      const std::scoped_lock lock(mutex_);
      lock_owner_ = std::this_thread::get_id();
      auto result = call(manager_);
      lock_owner_ = std::thread::id();
      return result;
    });
  }

  void attach(const PythonPages& pages, const Client* store) {
    const auto client = store != nullptr ? std::optional(*store) : std::nullopt;
    value_or_raise(
        run_locked([&](BlockManager& manager) { return manager.attach(pages.pages, client); }));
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
        error.restore();  // raise() propagates it.
        return invalid("copy_page failed");
      }
    };
    value_or_raise(run_locked([&](BlockManager& manager) { return manager.attach(call); }));
  }

 private:
  std::shared_ptr<BorrowedMemory> memory_;  // Declared before `manager_`, whose jobs use it.
  BlockManager manager_;
  std::mutex mutex_;
  std::atomic<std::thread::id> lock_owner_;
};

// Returns nullopt if the pools are full, and raises for any other error.
template <class T>
std::optional<T> value_unless_full(Result<T>&& result) {
  if (!result.ok() && result.error().code == Code::kStoreFull) return std::nullopt;
  return value_or_raise(std::move(result));
}

std::optional<std::uint64_t> add(PythonManager& self, const PythonRequest& wrapper) {
  const auto id = value_unless_full(
      self.run_locked([&](BlockManager& manager) { return manager.add(wrapper.request); }));
  return id ? std::optional(static_cast<std::uint64_t>(*id)) : std::nullopt;
}

bool grow(PythonManager& self, std::uint64_t id, nb::handle tokens, nb::handle max_step_tokens) {
  const std::vector<kv::Token> ids = to_uint32s(tokens, "tokens");
  const std::uint64_t max_tokens = limit_of(max_step_tokens, "max_step_tokens");
  return value_unless_full(self.run_locked([&](BlockManager& manager) {
           return manager.grow(SequenceId{id}, ids, max_tokens);
         }))
      .has_value();
}

void rewind(PythonManager& self, std::uint64_t id, nb::handle tokens) {
  const std::uint64_t count = to_count(tokens, "tokens");
  value_or_raise(self.run_locked(
      [&](BlockManager& manager) { return manager.rewind(SequenceId{id}, count); }));
}

nb::tuple info(PythonManager& self, std::uint64_t id) {
  const auto snapshot = value_or_raise(
      self.run_locked([&](BlockManager& manager) { return manager.info(SequenceId{id}); }));
  return nb::make_tuple(snapshot.tokens, snapshot.start, snapshot.stop, snapshot.reused_tokens,
                        snapshot.loaded_tokens, snapshot.loading);
}

std::vector<std::int32_t> page_table(PythonManager& self, std::uint64_t id, nb::handle group) {
  const std::uint64_t number = to_count(group, "group");
  return value_or_raise(
      self.run_locked([&](BlockManager& manager) -> Result<std::vector<std::int32_t>> {
        TIFFIN_LET(table, manager.page_table(SequenceId{id}, number));
        return std::vector<std::int32_t>(table.begin(), table.end());  // kNoPage becomes -1.
      }));
}

nb::list take_events(PythonManager& self) {
  nb::list tuples;
  for (const kv::BlockEvent& event :
       self.run_locked([](BlockManager& manager) { return manager.take_events(); })) {
    tuples.append(nb::make_tuple(event.number,
                                 event.kind == kv::BlockEvent::Kind::kStored ? "stored" : "removed",
                                 event.pool, to_bytes(event.key),
                                 event.parent ? nb::object(to_bytes(*event.parent)) : nb::none(),
                                 event.tokens, event.priority));
  }
  return tuples;
}

nb::tuple stats(PythonManager& self) {
  const kv::ManagerStats snapshot =
      self.run_locked([](BlockManager& manager) { return manager.stats(); });
  return nb::make_tuple(
      snapshot.prompt_tokens, snapshot.reused_tokens, snapshot.loaded_tokens,
      snapshot.evicted_blocks, snapshot.offloaded_blocks, snapshot.copied_pages,
      snapshot.store_errors,
      snapshot.last_store_error ? nb::cast(snapshot.last_store_error->message) : nb::none());
}

// These two bind a method whose only argument is a request or a sequence id.
template <auto kMethod>
auto request_method(PythonManager& self, const PythonRequest& wrapper) {
  return value_or_raise(
      self.run_locked([&](BlockManager& manager) { return (manager.*kMethod)(wrapper.request); }));
}

template <auto kMethod>
auto sequence_method(PythonManager& self, std::uint64_t id) {
  const auto value = value_or_raise(
      self.run_locked([&](BlockManager& manager) { return (manager.*kMethod)(SequenceId{id}); }));
  if constexpr (std::is_enum_v<decltype(value)>) return static_cast<std::uint64_t>(value);
}

void bind_manager(nb::module_& module) {
  nb::class_<PythonRequest>(module, "Request")
      .def("__init__", &make_request, kAnyOrNone, kAnyOrNone, kAnyOrNone, kAnyOrNone, kAnyOrNone,
           kAnyOrNone, kAnyOrNone, kAnyOrNone);
  nb::class_<PythonManager>(module, "BlockManager")
      .def(nb::init<const kv::Pools&, bool, bool, nb::handle, nb::handle, double, double>())
      .def("attach", &PythonManager::attach, nb::arg(), kAnyOrNone)
      .def("attach_copy", &PythonManager::attach_copy)
      .def("free_pages",
           [](PythonManager& self) {
             return self.run_locked(std::mem_fn(&BlockManager::free_pages));
           })
      .def("available_tokens",
           [](PythonManager& self) {
             return self.run_locked(std::mem_fn(&BlockManager::available_tokens));
           })
      .def("demand", &request_method<&BlockManager::demand>)
      .def("fits", &request_method<&BlockManager::fits>)
      .def("add", &add)
      .def("grow", &grow, nb::arg(), kAnyOrNone, kAnyOrNone)
      .def("rewind", &rewind, nb::arg(), kAnyOrNone)
      .def("advance", &sequence_method<&BlockManager::advance>)
      .def("fork", &sequence_method<&BlockManager::fork>)
      .def("free", &sequence_method<&BlockManager::free>)
      .def("info", &info)
      .def("page_table", &page_table, nb::arg(), kAnyOrNone)
      .def("take_events", &take_events)
      .def("stats", &stats);
}

std::vector<JobTracker::Page> tracked_pages_of(nb::handle pages) {
  const std::vector<std::uint32_t> numbers = to_uint32s(pages, "pages");
  return {numbers.begin(), numbers.end()};
}

nb::list job_id_list(const std::vector<kv::JobId>& ids) {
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
                 value_or_raise(self.start(owner, access, tracked_pages_of(pages), ranks)));
           })
      .def("finish",
           [](JobTracker& self, std::uint64_t job, std::uint32_t rank, bool ok) -> nb::object {
             const auto ended = value_or_raise(self.finish(kv::JobId{job}, rank, ok));
             if (!ended) return nb::none();
             return nb::make_tuple(ended->owner, ended->pages, ended->ok, ended->abandoned);
           })
      .def("abandon",
           [](JobTracker& self, std::uint64_t owner) { return job_id_list(self.abandon(owner)); })
      .def("jobs_of",
           [](JobTracker& self, std::uint64_t owner) { return job_id_list(self.jobs_of(owner)); })
      .def("jobs_using",
           [](JobTracker& self, nb::handle pages) {
             return job_id_list(self.jobs_using(tracked_pages_of(pages)));
           })
      .def("__len__", &JobTracker::jobs)
      .def_prop_ro("held_pages", &JobTracker::held_pages);
}

}  // namespace

void bind_block_manager(nb::module_& module) {
  bind_pools(module);
  bind_manager(module);
  bind_tracker(module);
}

}  // namespace tiffin::python
