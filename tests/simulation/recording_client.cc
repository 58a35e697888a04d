#include "recording_client.h"

#include <cstring>

#include "util/errors.h"

namespace tiffin::simulation {
namespace {

constexpr std::size_t kMaxValueSize = 16 << 10;

template <class T>
Result<T> result_at(const Batch<T>& results, std::size_t index) {
  return results.ok() ? (*results)[index] : results.error();
}

template <class T>
Result<bool> has_succeeded(const Result<T>& result) {
  return result.ok() ? Result<bool>(true) : result.error();
}

}  // namespace

bool RecordingClient::put(std::span<const Key> keys, const PutOptions& options,
                          std::size_t max_size) {
  std::vector<Operation*> puts;
  std::vector<std::string> values;
  for (const Key& key : keys) {
    const ValueId id = history_.operations.size();
    const std::size_t size =
        sizeof id + scheduler_.random.below(std::min(max_size, kMaxValueSize) - sizeof id);
    puts.push_back(&begin({Operation::Kind::kPut, key, options.overwrite, options.pin == Pin::kHard,
                           options.replicas, id, size}));
    values.push_back(history_.value_of(id));
  }
  std::vector<Source> sources(keys.size());
  std::vector<PutItem> items;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    sources[i] = source_of(values[i]);
    items.push_back({keys[i].name, {&sources[i], 1}});
    if (i > 0 && keys[i].kind == KeyKind::kBlock) items.back().parent = keys[i - 1].name;
  }
  const Batch<bool> results = timed("put", [&](const CallOptions& call) {
    return client_for(keys[0]).put_many(items, options, call);
  });
  for (std::size_t i = 0; i < keys.size(); ++i) end(*puts[i], result_at(results, i));
  return std::ranges::all_of(puts, &Operation::has_returned);
}

std::vector<const Operation*> RecordingClient::get(std::span<const Key> keys, LeaseId lease) {
  std::vector<Operation*> reads;
  std::string buffer(keys.size() * kMaxValueSize, '\0');
  std::vector<Target> targets(keys.size());
  std::vector<GetItem> items;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    reads.push_back(&begin({Operation::Kind::kGet, keys[i]}));
    targets[i] = {target_of(buffer).data + (i * kMaxValueSize), kMaxValueSize};
    items.push_back({keys[i].name, {&targets[i], 1}});
  }
  const auto results = timed("get", [&](const CallOptions& call) {
    return client_for(keys[0]).get_many_into(items, lease, call);
  });
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Result<std::optional<std::uint64_t>> size = result_at(results, i);
    if (size.ok() && *size) {
      const auto bytes = std::string_view(buffer).substr(i * kMaxValueSize, size->value());
      end(*reads[i], identify(*reads[i], bytes));
    } else {
      end(*reads[i], size.ok() ? Result<bool>(false) : size.error());
    }
  }
  return {reads.begin(), reads.end()};
}

Result<bool> RecordingClient::identify(Operation& read, std::string_view bytes) {
  ValueId id = SIZE_MAX;
  if (bytes.size() >= sizeof id) std::memcpy(&id, bytes.data(), sizeof id);
  if (id < history_.operations.size() && history_.operations[id].kind == Operation::Kind::kPut &&
      history_.operations[id].key == read.key && history_.value_of(id) == bytes) {
    read.value = id;
    return true;
  }
  history_.violate("a read is not exact", read.text());
  return invalid("wrong bytes");
}

void RecordingClient::lease_and_get(std::span<const Key> keys) {
  std::vector<std::string_view> names;
  for (const Key& key : keys) names.emplace_back(key.name);
  const Result<Lease> lease = timed(
      "lease", [&](const CallOptions& call) { return client_for(keys[0]).lease(names, 2s, call); });
  if (!lease.ok()) return;
  scheduler_.sleep_for(scheduler_.random.between(0ms, 200ms));
  get(keys, lease->id());
}

bool RecordingClient::remove(const Key& key, bool force) {
  Operation& removal = begin({Operation::Kind::kRemove, key});
  end(removal, timed("remove", [&](const CallOptions& call) {
        return client_for(key).remove(key.name, force, call);
      }));
  return removal.has_returned();
}

void RecordingClient::set_pin(const Key& key, Pin pin) {
  Operation* const unpin = pin != Pin::kHard ? &begin({Operation::Kind::kUnpin, key}) : nullptr;
  const std::string_view name = key.name;
  const Batch<bool> results = timed("pin", [&](const CallOptions& call) {
    return client_for(key).pin_many({&name, 1}, pin, 1s, call);
  });
  if (unpin != nullptr) end(*unpin, result_at(results, 0));
}

void RecordingClient::invalidate(const std::string& namespace_name) {
  Operation& invalidation = begin({Operation::Kind::kInvalidate, {namespace_name}});
  end(invalidation, has_succeeded(timed("invalidate", [&](const CallOptions& call) {
        return client_for(invalidation.key).invalidate(call);
      })));
}

void RecordingClient::flush() {
  Operation& operation = begin({Operation::Kind::kFlush});
  end(operation,
      has_succeeded(timed("flush", [&](const CallOptions& call) { return client_.flush(call); })));
}

void RecordingClient::wait(const Key& key) {
  const std::string_view name = key.name;
  static_cast<void>(timed(
      "wait", [&](const CallOptions& call) { return client_for(key).wait({&name, 1}, call); }));
}

void RecordingClient::demote(const Key& key) {
  const std::string_view name = key.name;
  static_cast<void>(timed(
      "demote", [&](const CallOptions& call) { return client_for(key).demote({&name, 1}, call); }));
}

Operation& RecordingClient::begin(Operation operation) {
  operation.host = host_.id;
  operation.boot = host_.boot();
  operation.host_has_disk = host_.options.has_disk;
  operation.begin = scheduler_.now();
  if (scheduler_.is_verbose && operation.kind != Operation::Kind::kGet)
    scheduler_.trace("begins {}", operation.text());
  return history_.operations.emplace_back(std::move(operation));
}

void RecordingClient::end(Operation& operation, const Result<bool>& result) {
  operation.end = scheduler_.now();
  operation.ended_before_join = host_.is_about_to_join();
  if (result.ok()) operation.outcome = *result ? Operation::Outcome::kYes : Operation::Outcome::kNo;
  scheduler_.record(static_cast<std::uint64_t>(operation.outcome) + (operation.value << 2U));
  if (scheduler_.is_verbose)
    scheduler_.trace("{} {}", operation.text(), result.ok() ? "" : result.error().message);
}

}  // namespace tiffin::simulation
