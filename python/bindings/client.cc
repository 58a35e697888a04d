#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include <cstring>

#include "batch.h"
#include "holds.h"
#include "task.h"
#include "util/kernels/copy.h"
#include "util/key.h"

namespace tiffin::python {
namespace {

using Offset = std::optional<std::int64_t>;

// Any object, None included, so that a wrong one gets our error and not nanobind's.
constexpr auto kAny = nb::arg().none();

Result<std::optional<std::uint64_t>> checked_offset(Offset offset, const char* name) {
  if (offset.value_or(0) < 0) return invalid("{} is {}; give 0 or more", name, offset.value_or(0));
  return offset;
}

Pin pin_of(unsigned number) {
  if (number > static_cast<unsigned>(Pin::kHard)) raise(invalid("the pin is not a tiffin.Pin"));
  return static_cast<Pin>(number);
}

// The result is filled by `plan`.
nb::object plan_bytes(std::span<const std::byte> source, kernels::CopyPlan& plan) {
  PyObject* bytes = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(source.size()));
  if (bytes == nullptr) throw nb::python_error();
  const Target target{reinterpret_cast<std::byte*>(PyBytes_AsString(bytes)), source.size()};
  plan.scatter(source, {&target, 1});
  return nb::steal(bytes);
}

void run(const Client& client, const kernels::CopyPlan& plan) {
  if (plan.is_brief()) {
    plan.run_here();
  } else {
    without_gil([&] { return plan.run(client.options().copy_threads, [] { return true; }); });
  }
}

std::optional<View> view(const Client& client, nb::handle key, Seconds timeout) {
  const std::string_view name = value_of(key_of(key));
  const CallOptions options = blocking_call(timeout);
  return value_of(without_gil([&] { return client.view(name, options); }));
}

nb::object get(const Client& client, nb::handle key, Offset offset, Offset length,
               Seconds timeout) {
  const std::uint64_t start = value_of(checked_offset(offset, "offset")).value_or(0);
  const std::uint64_t most = value_of(checked_offset(length, "length")).value_or(UINT64_MAX);
  const std::optional<View> found = view(client, key, timeout);
  if (!found) return nb::none();
  const std::span<const std::byte> value = found->bytes();
  if (start > value.size()) {
    raise(
        invalid("offset {} is past the end of the value, which has {} bytes", start, value.size()));
  }
  kernels::CopyPlan plan;
  nb::object bytes = plan_bytes(value.subspan(start, std::min(most, value.size() - start)), plan);
  run(client, plan);
  return bytes;
}

std::optional<std::uint64_t> get_into(const Client& client, nb::handle key, nb::handle buffer,
                                      Offset offset, std::uint64_t lease, Seconds timeout) {
  Borrowed borrowed;
  std::vector<Target> regions;
  value_of(borrowed.append(buffer, regions));
  const GetItem item{value_of(key_of(key)), regions, value_of(checked_offset(offset, "offset"))};
  const CallOptions options = on_gpu(blocking_call(timeout), borrowed.gpu());
  if (regions.size() == 1 && !offset && lease == 0)
    return value_of(without_gil([&] { return client.get_into(item.key, regions[0], options); }));
  auto results = value_of(
      without_gil([&] { return client.get_many_into({&item, 1}, LeaseId{lease}, options); }));
  return value_of(std::move(results[0]));
}

bool exists(const Client& client, nb::handle key, Seconds timeout) {
  const std::string_view name = value_of(key_of(key));
  const CallOptions options = blocking_call(timeout);
  return value_of(without_gil([&] { return client.exists(name, options); }));
}

nb::object reserve(const Client& client, nb::handle key, std::int64_t size, const PutOptions& put,
                   Seconds timeout) {
  const std::string_view name = value_of(key_of(key));
  const std::uint64_t bytes = value_of(checked_offset(size, "size")).value_or(0);
  const CallOptions options = blocking_call(timeout);
  auto reserved = value_of(without_gil([&] { return client.reserve(name, bytes, put, options); }));
  return reserved ? nb::cast(PythonReservation{std::move(reserved)}) : nb::none();
}

struct PutBatch : MemoryBatch<const std::byte> {
  using MemoryBatch::MemoryBatch;
  std::vector<PutItem> items;
  nb::tuple parents;
};

Task put_many(const Client& client, nb::handle keys, nb::handle values, nb::handle parents,
              const PutOptions& put) {
  auto batch = std::make_shared<PutBatch>(keys, values, "values");
  if (!parents.is_none()) batch->parents = batch->alongside(parents, "parents");
  for (std::size_t at = 0; at < batch->keys().size(); ++at) {
    const bool has_parent = !parents.is_none() && !batch->parents[at].is_none();
    const auto parent = has_parent ? key_of(batch->parents[at]) : Result<std::string_view>();
    const std::string_view parent_key = batch->accept(at, parent) ? *parent : "";
    batch->items.push_back({batch->keys()[at], batch->memory(at), parent_key});
  }
  if (put.atomic) batch->raise_any_rejection();
  const auto call = [put](const Client& self, const PutBatch& all, const CallOptions& options) {
    return self.put_many(all.items, put, all.reaching(options));
  };
  return batch_task(client, batch, call, kCast);
}

struct GetBatch : MemoryBatch<std::byte> {
  using MemoryBatch::MemoryBatch;
  std::vector<GetItem> items;
};

Task get_many_into(const Client& client, nb::handle keys, nb::handle buffers, nb::handle offsets,
                   std::uint64_t lease) {
  auto batch = std::make_shared<GetBatch>(keys, buffers, "buffers");
  const nb::tuple starts = offsets.is_none() ? nb::tuple() : batch->alongside(offsets, "offsets");
  for (std::size_t at = 0; at < batch->keys().size(); ++at) {
    Offset given;
    const bool readable = offsets.is_none() || nb::try_cast(starts[at], given);
    const auto offset = readable ? checked_offset(given, "offset") : invalid("an offset is an int");
    const auto start = batch->accept(at, offset) ? *offset : std::nullopt;
    batch->items.push_back({batch->keys()[at], batch->memory(at), start});
  }
  const auto call = [lease](const Client& self, const GetBatch& all, const CallOptions& options) {
    return self.get_many_into(all.items, LeaseId{lease}, all.reaching(options));
  };
  return batch_task(client, batch, call, kCast);
}

Task get_many(const Client& client, nb::handle keys) {
  auto batch = std::make_shared<KeyBatch>(keys);
  return make_task(
      client,
      [batch](const Client& self, const CallOptions& options) {
        return self.view_many(batch->keys(), options);
      },
      [batch, client](auto views) {
        kernels::CopyPlan plan;
        nb::list values = batch->to_list(views, [&](const std::optional<View>& found) {
          return found ? plan_bytes(found->bytes(), plan) : nb::none();
        });
        run(client, plan);
        return values;
      });
}

template <bool kAsBool>
Task size_many(const Client& client, nb::handle keys) {
  const auto call = [](const Client& self, const KeyBatch& batch, const CallOptions& options) {
    return self.size_many(batch.keys(), options);
  };
  return batch_task(client, std::make_shared<KeyBatch>(keys), call, [](std::uint64_t size) {
    if (kAsBool) return nb::cast(size > 0);
    return size > 0 ? nb::cast(size) : nb::none();
  });
}

Task locate_many(const Client& client, nb::handle keys) {
  const auto call = [](const Client& self, const KeyBatch& batch, const CallOptions& options) {
    return self.locate_many(batch.keys(), options);
  };
  const auto rows_of = [](const std::vector<CopyInfo>& copies) -> nb::object {
    nb::list rows;
    for (const CopyInfo& copy : copies) rows.append(nb::make_tuple(copy.node, copy.in_memory));
    return rows;
  };
  return batch_task(client, std::make_shared<KeyBatch>(keys), call, rows_of);
}

Task remove_many(const Client& client, nb::handle keys, bool force) {
  const auto call = [force](const Client& self, const KeyBatch& batch, const CallOptions& options) {
    return self.remove_many(batch.keys(), force, options);
  };
  return batch_task(client, std::make_shared<KeyBatch>(keys), call, kCast);
}

Task pin_many(const Client& client, nb::handle keys, const PutOptions& put) {
  const auto call = [put](const Client& self, const KeyBatch& batch, const CallOptions& options) {
    return self.pin_many(batch.keys(), put.pin, put.soft_pin_ttl, options);
  };
  return batch_task(client, std::make_shared<KeyBatch>(keys), call, kCast);
}

// For the calls that take only keys.
template <auto kCall>
Task keys_task(const Client& client, nb::handle keys) {
  const auto call = [](const Client& self, const KeyBatch& batch, const CallOptions& options) {
    return (self.*kCall)(batch.keys(), options);
  };
  return batch_task(client, std::make_shared<KeyBatch>(keys), call, kCast);
}

Task wait(const Client& client, nb::handle keys) {
  auto batch = std::make_shared<KeyBatch>(keys);
  batch->raise_any_rejection();
  const auto call = [batch](const Client& self, const CallOptions& options) {
    return self.wait(batch->keys(), options);
  };
  return make_task(client, call, [](std::monostate) { return nb::none(); });
}

Task lease(const Client& client, nb::handle keys, double seconds) {
  auto batch = std::make_shared<KeyBatch>(keys);
  batch->raise_any_rejection();
  const auto call = [batch, ttl = milliseconds_of(seconds, "ttl")](const Client& self,
                                                                   const CallOptions& options) {
    return self.lease(batch->keys(), ttl, options);
  };
  return make_task(client, call, kCast);
}

Task list(const Client& client, nb::handle prefix, std::size_t limit) {
  const auto call = [start = std::string(value_of(key_of(prefix))), limit](
                        const Client& self, const CallOptions& options) {
    return self.list(start, limit, options);
  };
  return make_task(client, call, [](const std::vector<ObjectInfo>& objects) {
    nb::list keys;
    for (const ObjectInfo& object : objects) {
      keys.append(nb::bytes(object.key.data(), object.key.size()));
    }
    return keys;
  });
}

Task nodes(const Client& client) {
  const auto call = [](const Client& self, const CallOptions& options) {
    return self.nodes(options);
  };
  return make_task(client, call, [](const std::vector<NodeInfo>& members) {
    nb::list rows;
    for (const NodeInfo& node : members) {
      rows.append(nb::make_tuple(node.address, node.host, node.release, node.health, node.objects,
                                 node.memory_used_bytes, node.memory_capacity_bytes,
                                 node.disk_used_bytes, node.disk_capacity_bytes));
    }
    return rows;
  });
}

// For the calls that take no argument.
template <auto kCall>
Task plain_task(const Client& client) {
  return make_task(
      client, [](const Client& self, const CallOptions& options) { return (self.*kCall)(options); },
      kCast);
}

void connect(Client* self, const nb::bytes& address, double timeout, unsigned copy_threads,
             bool gpu_direct, const nb::bytes& token, unsigned streams, bool plaintext,
             bool insecure) {
  const ClientOptions options{
      std::min<std::chrono::nanoseconds>(duration_of(timeout, "timeout"), kMaxTimeout),
      copy_threads,
      gpu_direct,
      std::string(token.c_str(), token.size()),
      streams,
      plaintext,
      insecure};
  std::string path(address.c_str(), address.size());
  new (self) Client(value_of(without_gil([&] { return Client::connect(path, options); })));
}

}  // namespace

void bind_client(nb::module_& module) {
  nb::class_<PutOptions>(module, "PutOptions")
      .def(
          "__init__",
          [](PutOptions* self, unsigned pin, Seconds pin_ttl, bool overwrite, bool atomic,
             bool wait_for_room, unsigned replicas) {
            new (self) PutOptions{
                pin_of(pin),   pin_ttl ? milliseconds_of(*pin_ttl, "pin_ttl") : kDefaultSoftPinTtl,
                overwrite,     atomic,
                wait_for_room, replicas};
          },
          nb::arg(), kAny, nb::arg(), nb::arg(), nb::arg(), nb::arg());

  nb::class_<Client>(module, "Client")
      .def("__init__", &connect)
      .def(
          "in_namespace",
          [](const Client& self, nb::handle name) {
            return value_of(self.in_namespace(value_of(key_of(name))));
          },
          kAny)
      .def("for_blocks", [](const Client& self) { return self.with_kind(KeyKind::kBlock); })
      .def("close", [](const Client& self) { without_gil([&] { self.close(); }); })
      .def("gpu_direct_failure",
           [](const Client& self) {
             const Status status = without_gil([&] { return self.gpu_direct_status(); });
             return status.ok() ? nb::none() : error_as_result(status.error());
           })
      .def("gpu_stats",
           [](const Client& self) {
             const GpuStats stats = value_of(without_gil([&] { return self.gpu_stats(); }));
             return nb::make_tuple(stats.registered_bytes, stats.staged_bytes,
                                   stats.page_table_bytes, stats.registration_failure.c_str());
           })
      .def("exists", &exists, kAny, kAny)
      .def("get", &get, kAny, kAny, kAny, kAny)
      .def("get_into", &get_into, kAny, kAny, kAny, nb::arg(), kAny)
      .def(
          "view",
          [](const Client& self, nb::handle key, Seconds timeout) {
            std::optional<View> found = view(self, key, timeout);
            return found ? nb::cast(PythonView{std::move(*found)}) : nb::none();
          },
          kAny, kAny)
      .def("reserve", &reserve, kAny, nb::arg(), nb::arg(), kAny)
      .def("put_many", &put_many, kAny, kAny, kAny, nb::arg())
      .def("get_many", &get_many, kAny)
      .def("get_many_into", &get_many_into, kAny, kAny, kAny, nb::arg())
      .def("exists_many", &size_many<true>, kAny)
      .def("size_many", &size_many<false>, kAny)
      .def("locate_many", &locate_many, kAny)
      .def("remove_many", &remove_many, kAny, nb::arg())
      .def("pin_many", &pin_many, kAny, nb::arg())
      .def("wait", &wait, kAny)
      .def("lease", &lease, kAny, nb::arg())
      .def("keys", &list, kAny, nb::arg())
      .def("prefetch", &keys_task<&Client::prefetch>, kAny)
      .def("demote", &keys_task<&Client::demote>, kAny)
      .def("flush", &plain_task<&Client::flush>)
      .def("invalidate", &plain_task<&Client::invalidate>)
      .def("nodes", &nodes)
      .def("stats", &plain_task<&Client::stats>);
}

}  // namespace tiffin::python
