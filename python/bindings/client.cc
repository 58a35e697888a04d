// Binds Client. Calls on one key run directly, and batch calls return a Task.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "batch.h"
#include "handles.h"
#include "task.h"
#include "util/kernels/copy.h"

namespace tiffin::python {
namespace {

using Offset = std::optional<std::int64_t>;

Result<std::optional<std::uint64_t>> checked_offset(Offset offset, const char* name) {
  if (offset.value_or(0) < 0) return invalid("{} is {}; give 0 or more", name, offset.value_or(0));
  return offset;
}

Pin pin_of(unsigned number) {
  if (number > static_cast<unsigned>(Pin::kHard)) raise(invalid("the pin is not a tiffin.Pin"));
  return static_cast<Pin>(number);
}

// Allocates a bytes object, and adds the copy that fills it to `plan`.
nb::object allocate_bytes(std::span<const std::byte> source, kernels::CopyPlan& plan) {
  PyObject* bytes = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(source.size()));
  if (bytes == nullptr) throw nb::python_error();
  const Target target{reinterpret_cast<std::byte*>(PyBytes_AsString(bytes)), source.size()};
  plan.scatter(source, {&target, 1});
  return nb::steal(bytes);
}

void run_copies(const Client& client, const kernels::CopyPlan& plan) {
  if (plan.is_small()) {
    plan.run_on_caller();
  } else {
    without_gil([&] { return plan.run(client.options().copy_threads, [] { return true; }); });
  }
}

std::optional<View> view(const Client& client, nb::handle key, Seconds timeout) {
  const std::string_view name = value_or_raise(key_of(key));
  const CallOptions options = interruptible_options(timeout);
  return value_or_raise(without_gil([&] { return client.view(name, options); }));
}

nb::object get(const Client& client, nb::handle key, Offset offset, Offset length,
               Seconds timeout) {
  const std::uint64_t start = value_or_raise(checked_offset(offset, "offset")).value_or(0);
  const std::uint64_t max_length =
      value_or_raise(checked_offset(length, "length")).value_or(UINT64_MAX);
  const std::optional<View> found = view(client, key, timeout);
  if (!found) return nb::none();
  const std::span<const std::byte> value = found->bytes();
  if (start > value.size()) {
    raise(
        invalid("offset {} is past the end of the value, which has {} bytes", start, value.size()));
  }
  kernels::CopyPlan plan;
  nb::object bytes =
      allocate_bytes(value.subspan(start, std::min(max_length, value.size() - start)), plan);
  run_copies(client, plan);
  return bytes;
}

std::optional<std::uint64_t> get_into(const Client& client, nb::handle key, nb::handle buffer,
                                      Offset offset, std::uint64_t lease, Seconds timeout) {
  BorrowedMemory borrowed;
  std::vector<Target> regions;
  value_or_raise(borrowed.append(buffer, regions));
  const GetItem item{value_or_raise(key_of(key)), regions,
                     value_or_raise(checked_offset(offset, "offset"))};
  const CallOptions options = on_gpu(interruptible_options(timeout), borrowed.gpu());
  if (regions.size() == 1 && !offset && lease == 0)
    return value_or_raise(
        without_gil([&] { return client.get_into(item.key, regions[0], options); }));
  auto results = value_or_raise(
      without_gil([&] { return client.get_many_into({&item, 1}, LeaseId{lease}, options); }));
  return value_or_raise(std::move(results[0]));
}

bool exists(const Client& client, nb::handle key, Seconds timeout) {
  const std::string_view name = value_or_raise(key_of(key));
  const CallOptions options = interruptible_options(timeout);
  return value_or_raise(without_gil([&] { return client.exists(name, options); }));
}

nb::object reserve(const Client& client, nb::handle key, std::int64_t size, const PutOptions& put,
                   Seconds timeout) {
  const std::string_view name = value_or_raise(key_of(key));
  const std::uint64_t bytes = value_or_raise(checked_offset(size, "size")).value_or(0);
  const CallOptions options = interruptible_options(timeout);
  auto reserved =
      value_or_raise(without_gil([&] { return client.reserve(name, bytes, put, options); }));
  return reserved ? nb::cast(PythonReservation{std::move(reserved)}) : nb::none();
}

struct PutBatch : MemoryBatch<const std::byte> {
  using MemoryBatch::MemoryBatch;
  std::vector<PutItem> items;
  nb::tuple parents;
};

Task put_many(const Client& client, nb::handle keys, nb::handle values, nb::handle parents,
              PutOptions put) {
  auto batch = std::make_shared<PutBatch>(keys, values, "values");
  batch->items.reserve(batch->keys().size());
  if (!parents.is_none()) batch->parents = batch->parallel_list(parents, "parents");
  for (std::size_t index = 0; index < batch->keys().size(); ++index) {
    PutItem& item = batch->items.emplace_back();
    if (!parents.is_none() && !batch->parents[index].is_none()) {
      const auto parent = key_of(batch->parents[index]);
      if (batch->check_item(index, parent)) item.parent = *parent;
    }
    item.key = batch->keys()[index];
    item.value = batch->memory(index);
  }
  if (put.atomic) batch->raise_any_rejection();
  put.element_bytes = batch->element_bytes();
  const auto call = [put](const Client& self, const PutBatch& arguments,
                          const CallOptions& options) {
    return self.put_many(arguments.items, put, arguments.with_gpu(options));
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
  batch->items.reserve(batch->keys().size());
  const nb::tuple starts =
      offsets.is_none() ? nb::tuple() : batch->parallel_list(offsets, "offsets");
  for (std::size_t index = 0; index < batch->keys().size(); ++index) {
    GetItem& item = batch->items.emplace_back();
    if (!offsets.is_none()) {
      Offset given;
      const auto offset = nb::try_cast(starts[index], given) ? checked_offset(given, "offset")
                                                             : invalid("an offset is an int");
      if (batch->check_item(index, offset)) item.offset = *offset;
    }
    item.key = batch->keys()[index];
    item.buffer = batch->memory(index);
  }
  const auto call = [lease](const Client& self, const GetBatch& arguments,
                            const CallOptions& options) {
    return self.get_many_into(arguments.items, LeaseId{lease}, arguments.with_gpu(options));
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
          return found ? allocate_bytes(found->bytes(), plan) : nb::none();
        });
        run_copies(client, plan);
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
  const auto to_tuples = [](const std::vector<CopyInfo>& replicas) -> nb::object {
    nb::list tuples;
    for (const CopyInfo& replica : replicas)
      tuples.append(nb::make_tuple(replica.node, replica.in_memory));
    return tuples;
  };
  return batch_task(client, std::make_shared<KeyBatch>(keys), call, to_tuples);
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
  const auto call = [start = std::string(value_or_raise(key_of(prefix))), limit](
                        const Client& self, const CallOptions& options) {
    return self.list(start, limit, options);
  };
  return make_task(client, call, [](const std::vector<ObjectInfo>& objects) {
    nb::list keys;
    for (const ObjectInfo& object : objects) keys.append(to_bytes(object.key));
    return keys;
  });
}

Task forget(const Client& client, const nb::bytes& salt) {
  const auto call = [text = std::string(salt.c_str(), salt.size())](const Client& self,
                                                                    const CallOptions& options) {
    return self.forget(text, options);
  };
  return make_task(client, call, kCast);
}

Task nodes(const Client& client) {
  const auto call = [](const Client& self, const CallOptions& options) {
    return self.nodes(options);
  };
  return make_task(client, call, [](const std::vector<NodeInfo>& members) {
    nb::list tuples;
    for (const NodeInfo& node : members) {
      tuples.append(nb::make_tuple(node.address, node.host, node.release, node.health, node.objects,
                                   node.memory_used_bytes, node.memory_capacity_bytes,
                                   node.disk_used_bytes, node.disk_capacity_bytes));
    }
    return tuples;
  });
}

void connect(Client* self, const nb::bytes& address, double timeout, unsigned copy_threads,
             bool gpu_direct, const nb::bytes& token, unsigned streams, bool plaintext,
             bool insecure, const nb::bytes& token_file) {
  const ClientOptions options{
      std::min<std::chrono::nanoseconds>(duration_of(timeout, "timeout"), kMaxTimeout),
      copy_threads,
      gpu_direct,
      std::string(token.c_str(), token.size()),
      streams,
      plaintext,
      insecure,
      std::string(token_file.c_str(), token_file.size())};
  std::string path(address.c_str(), address.size());
  new (self) Client(value_or_raise(without_gil([&] { return Client::connect(path, options); })));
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
          nb::arg(), kAnyOrNone, nb::arg(), nb::arg(), nb::arg(), nb::arg());

  nb::class_<Client>(module, "Client")
      .def("__init__", &connect)
      .def(
          "in_namespace",
          [](const Client& self, nb::handle name) {
            return value_or_raise(self.in_namespace(value_or_raise(key_of(name))));
          },
          kAnyOrNone)
      .def("for_blocks", [](const Client& self) { return self.with_kind(KeyKind::kBlock); })
      .def("close", [](const Client& self) { without_gil([&] { self.close(); }); })
      .def("gpu_direct_failure",
           [](const Client& self) {
             const Status status = without_gil([&] { return self.gpu_direct_status(); });
             return status.ok() ? nb::none() : exception_of(status.error());
           })
      .def("gpu_stats",
           [](const Client& self) {
             const GpuStats stats = value_or_raise(without_gil([&] { return self.gpu_stats(); }));
             return nb::make_tuple(stats.registered_bytes, stats.staged_bytes,
                                   stats.page_table_bytes, stats.registration_failure.c_str());
           })
      .def("exists", &exists, kAnyOrNone, kAnyOrNone)
      .def("get", &get, kAnyOrNone, kAnyOrNone, kAnyOrNone, kAnyOrNone)
      .def("get_into", &get_into, kAnyOrNone, kAnyOrNone, kAnyOrNone, nb::arg(), kAnyOrNone)
      .def(
          "view",
          [](const Client& self, nb::handle key, Seconds timeout) {
            std::optional<View> found = view(self, key, timeout);
            return found ? nb::cast(PythonView{std::move(*found)}) : nb::none();
          },
          kAnyOrNone, kAnyOrNone)
      .def("reserve", &reserve, kAnyOrNone, nb::arg(), nb::arg(), kAnyOrNone)
      .def("put_many", &put_many, kAnyOrNone, kAnyOrNone, kAnyOrNone, nb::arg())
      .def("get_many", &get_many, kAnyOrNone)
      .def("get_many_into", &get_many_into, kAnyOrNone, kAnyOrNone, kAnyOrNone, nb::arg())
      .def("exists_many", &size_many<true>, kAnyOrNone)
      .def("size_many", &size_many<false>, kAnyOrNone)
      .def("locate_many", &locate_many, kAnyOrNone)
      .def("remove_many", &remove_many, kAnyOrNone, nb::arg())
      .def("pin_many", &pin_many, kAnyOrNone, nb::arg())
      .def("wait", &wait, kAnyOrNone)
      .def("lease", &lease, kAnyOrNone, nb::arg())
      .def("keys", &list, kAnyOrNone, nb::arg())
      .def("prefetch", &keys_task<&Client::prefetch>, kAnyOrNone)
      .def("demote", &keys_task<&Client::demote>, kAnyOrNone)
      .def("flush", &no_argument_task<&Client::flush>)
      .def("invalidate", &no_argument_task<&Client::invalidate>)
      .def("invalidate_nested", &no_argument_task<&Client::invalidate_nested>)
      .def("forget", &forget)
      .def("nodes", &nodes)
      .def("stats", &no_argument_task<&Client::stats>);
}

}  // namespace tiffin::python
