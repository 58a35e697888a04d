// Implements the Client calls that start with a lookup: get, view, exists, prefetch and wait.
#include <algorithm>
#include <cstring>

#include "client/copier.h"
#include "client/fetch.h"
#include "client/leases.h"
#include "client/lookup.h"
#include "client/pipelined_get.h"
#include "client/remote_reads.h"
#include "client/transfer_tasks.h"
#include "tiffin/client.h"

namespace tiffin {

using client::Call;
using client::Lookup;
using client::Operation;
using client::size_of;

namespace {

// Returns the length of the part of the value that `item` requests.
Result<std::uint64_t> wanted_length(const GetItem& item, std::uint64_t size) {
  const std::uint64_t buffer_bytes = size_of(item.buffer);
  if (!item.offset) {
    if (buffer_bytes >= size) return size;
    return invalid(
        "the buffer has {} bytes and the value of '{}' has {}; pass a larger buffer, "
        "or an offset to read a part",
        buffer_bytes, printable(item.key), size);
  }
  if (*item.offset > size) {
    return invalid("offset {} is past the end of '{}', which has {} bytes", *item.offset,
                   printable(item.key), size);
  }
  return std::min(buffer_bytes, size - *item.offset);
}

Batch<std::uint64_t> sizes_of(const Call& call, Keys keys, Status (Lookup::*run)(Keys)) {
  Lookup lookup(call, Lookup::Mode::kPeek);
  TIFFIN_TRY((lookup.*run)(keys));
  std::vector<Result<std::uint64_t>> results(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Status valid = check_key(keys[i]);
    results[i] = valid.ok() ? Result<std::uint64_t>(lookup[i].size) : valid.error();
  }
  return results;
}

Batch<std::optional<std::uint64_t>> read_found(Call& call, Lookup& lookup,
                                               std::span<const GetItem> items, LeaseId lease) {
  std::vector<Result<std::optional<std::uint64_t>>> results(items.size());
  shm::ReadCounters counts;
  std::vector<std::string_view> keys_read;
  // Records the result of a hit, and returns whether the value is to be copied.
  const auto accept = [&](std::size_t i, std::uint64_t size) {
    const Result<std::uint64_t> length = wanted_length(items[i], size);
    if (!length.ok()) return results[i] = length.error(), false;
    results[i] = *length;
    counts.add_key(lookup.hit_source(i), *length);
    if (lease != LeaseId::kNone) keys_read.push_back(items[i].key);
    return true;
  };
  std::vector<std::size_t> wanted;
  wanted.reserve(items.size());
  std::vector<client::RemoteRead> direct;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const GetItem& item = items[i];
    if (const Status valid = check_key(item.key); !valid.ok()) results[i] = valid.error();
    if (!lookup[i]) continue;
    if (!lookup.is_remote(i)) {
      // A value that does not fit its buffer is not worth reading from the disk.
      if (wanted_length(item, lookup[i].size).ok() || accept(i, lookup[i].size)) {
        wanted.push_back(i);
      } else {
        lookup.release(i);
      }
    } else if (client::can_receive_into(call, item.buffer)) {
      direct.push_back(
          {i,
           {{item.key, item.offset.value_or(0), size_of(item.buffer), !item.offset}, item.buffer}});
    } else {
      wanted.push_back(i);
    }
  }

  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    kernels::CopyPlan plan;
    plan.reserve(ready.size());
    for (const std::size_t i : ready) {
      if (!accept(i, lookup[i].size)) continue;
      plan.scatter(lookup.bytes(i).subspan(items[i].offset.value_or(0), results[i]->value()),
                   items[i].buffer);
    }
    TIFFIN_TRY(client::copy(call, plan, client::Direction::kToDevice));
    for (const std::size_t i : ready) lookup.release(i);
    return {};
  };
  TIFFIN_TRY(client::fetch(call, lookup, std::move(wanted), std::ref(copy)));
  if (!direct.empty()) TIFFIN_TRY(client::read_remotely(call, lookup, direct));
  for (const auto& [i, request] : direct) {
    if (request.size != 0) accept(i, request.size);
  }
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (results[i].ok() && !*results[i])
      counts.add_key(lookup.miss_reason(i), size_of(items[i].buffer));
  }
  client::finish_read(call, lease, keys_read, counts);
  return results;
}

Batch<std::optional<std::uint64_t>> read_into(Call& call, std::span<const GetItem> items,
                                              LeaseId lease) {
  std::vector<std::string_view> keys(items.size());
  std::ranges::transform(items, keys.begin(), &GetItem::key);
  client::PipelinedGet pipeline(call);
  TIFFIN_LET(results, pipeline.run(items, keys));
  std::size_t done = results.size();
  std::optional<Lookup> rest;
  if (done < items.size()) {
    TIFFIN_TRY(rest.emplace(call, Lookup::Mode::kReference).run(Keys(keys).subspan(done)));
    // A batch sees all of an atomic put or none of it, so the first values are read again.
    if (done > 0 && pipeline.is_overtaken_by(*rest, items.size() - done)) {
      done = 0;
      TIFFIN_TRY(rest.emplace(call, Lookup::Mode::kReference).run(keys));
    }
    if (done == 0) return read_found(call, *rest, items, lease);
  }
  shm::ReadCounters counts;
  for (const auto& length : results)
    counts.add_key(shm::LookupResult::kMemory, length->value_or(0));
  if (rest) {
    TIFFIN_LET(later, read_found(call, *rest, items.subspan(done), lease));
    std::ranges::move(later, std::back_inserter(results));
  }
  client::finish_read(call, lease, Keys(keys).first(done), counts);
  return results;
}

void count_single_hit(const Call& call, const Lookup& lookup) {
  lookup.report_use(0);
  shm::ReadCounters counts;
  counts.add_key(lookup.hit_source(0), lookup[0].size);
  call.count_reads(counts);
}

// A fast path, because a batch's vectors would cost more than the copy of one small value.
Result<std::optional<std::uint64_t>> read_one_into(Call& call, const GetItem& item) {
  Lookup lookup(call, Lookup::Mode::kReference);
  TIFFIN_TRY(lookup.run({&item.key, 1}));
  const Target& buffer = item.buffer[0];
  const std::uint64_t size = lookup[0].size;
  if (!lookup.is_in_memory(0) || call.device() != nullptr || buffer.runs != 1 ||
      size > buffer.run_bytes || size >= kernels::kMinNonTemporalBytes) {
    return client::single_result(read_found(call, lookup, {&item, 1}, LeaseId::kNone));
  }
  std::memcpy(buffer.data, lookup.bytes(0).data(), size);
  count_single_hit(call, lookup);
  return std::optional(size);
}

View make_view(const Call& call, Lookup& lookup, std::size_t i) {
  const shm::FoundEntry found = lookup.take_reference(i);
  return {call.shared_session(), found.slot,
          call.session().read_only_bytes(found.offset, found.size)};
}

Batch<std::optional<View>> view_found(Call& call, Lookup& lookup, Keys keys) {
  std::vector<Result<std::optional<View>>> results(keys.size());
  shm::ReadCounters counts;
  std::vector<std::size_t> wanted;
  std::uint64_t wanted_bytes = 0;
  bool any_on_disk = false;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Status valid = check_key(keys[i]);
    if (!valid.ok()) results[i] = valid.error();
    if (lookup[i]) wanted.push_back(i);
    wanted_bytes += lookup[i].size;
    any_on_disk = any_on_disk || lookup[i].is_on_disk();
  }

  // Views of all values would leave no memory to load the rest into, so copies are returned.
  const bool as_copies =
      any_on_disk && wanted.size() > 1 && wanted_bytes > call.session().capacity() / 2;
  const auto open = [&](std::span<const std::size_t> ready) -> Status {
    for (const std::size_t i : ready) {
      counts.add_key(lookup.hit_source(i), lookup[i].size);
      if (lookup.is_remote(i)) {
        results[i]->emplace(lookup.copy(i), lookup[i].size);
      } else if (as_copies) {
        TIFFIN_LET(copy, client::allocate_staging(lookup[i].size));
        std::ranges::copy(lookup.bytes(i), copy.get());
        results[i]->emplace(std::move(copy), lookup[i].size);
        lookup.release(i);
      } else {
        results[i]->emplace(make_view(call, lookup, i));
      }
    }
    return {};
  };
  const auto open_with_credit = [&](std::span<const std::size_t> ready) {
    if (!as_copies) return open(ready);
    const Time start = Clock::now();
    Status opened = open(ready);
    call.extend(Clock::now() - start);
    return opened;
  };
  TIFFIN_TRY(client::fetch(call, lookup, std::move(wanted), std::ref(open_with_credit)));
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (results[i].ok() && !*results[i]) counts.add_key(lookup.miss_reason(i));
  }
  call.count_reads(counts);
  return results;
}

Batch<std::optional<View>> open_views(Call& call, Keys keys) {
  Lookup lookup(call, Lookup::Mode::kReference);
  TIFFIN_TRY(lookup.run(keys));
  return view_found(call, lookup, keys);
}

Result<std::optional<View>> open_view(Call& call, std::string_view key) {
  Lookup lookup(call, Lookup::Mode::kReference);
  TIFFIN_TRY(lookup.run({&key, 1}));
  if (!lookup.is_in_memory(0)) return client::single_result(view_found(call, lookup, {&key, 1}));
  count_single_hit(call, lookup);
  return std::optional(make_view(call, lookup, 0));
}

Batch<bool> start_prefetch(const Call& call, Keys keys) {
  Lookup lookup(call, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(keys));
  std::vector<shm::Slot> on_disk;
  std::vector<Result<bool>> results(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Status valid = check_key(keys[i]);
    results[i] = valid.ok() ? Result<bool>(static_cast<bool>(lookup[i])) : valid.error();
    if (lookup[i].is_on_disk()) on_disk.push_back(lookup[i].slot);
  }
  client::read_ahead(call, on_disk);
  return results;
}

Status await_keys(const Call& call, Keys keys) {
  Lookup all(call, Lookup::Mode::kPeek);
  Lookup one(call, Lookup::Mode::kPeek);
  // A key may be removed while a later one is awaited, so only a pass with no miss ends the wait.
  for (bool complete = false; !complete;) {
    TIFFIN_TRY(all.run(keys));
    complete = true;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (all[i]) continue;
      complete = false;
      TIFFIN_TRY(one.run(keys.subspan(i, 1)));
      if (one[0]) continue;
      const std::string awaited = fmt::format("'{}' to be put", printable(keys[i]));
      TIFFIN_TRY(call.deadline().check(awaited));
      client::CancelGuard cancel_guard(call.session());
      TIFFIN_TRY(call.session().channel().send_request(
          cancel_guard.id(), wire::Wait{call.scope(), keys[i]}, call.deadline(), awaited));
      cancel_guard.dismiss();
    }
  }
  return {};
}

}  // namespace

View& View::operator=(View&& other) noexcept {
  std::swap(session_, other.session_);
  std::swap(slot_, other.slot_);
  std::swap(copy_, other.copy_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

View::~View() {
  if (session_ && !session_->stamp().is_inherited()) session_->reader().release(slot_);
}

Result<std::optional<std::uint64_t>> Client::get_into(std::string_view key, Target buffer,
                                                      const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.finish(Operation::kGet, read_one_into(active_call, {key, {&buffer, 1}}));
}

Batch<std::optional<std::uint64_t>> Client::get_many_into(std::span<const GetItem> items,
                                                          LeaseId lease,
                                                          const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call, items.size()));
  return active_call.finish(Operation::kGet, read_into(active_call, items, lease));
}

Result<std::optional<View>> Client::view(std::string_view key, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.finish(Operation::kGet, open_view(active_call, key));
}

Batch<std::optional<View>> Client::view_many(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kGet, open_views(active_call, keys));
}

Batch<bool> Client::prefetch(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kPrefetch, start_prefetch(active_call, keys));
}

Result<bool> Client::exists(std::string_view key, const CallOptions& call) const {
  TIFFIN_TRY(check_key(key));
  TIFFIN_LET(active_call, Call::begin(*this, call));
  Lookup lookup(active_call, Lookup::Mode::kPeek);
  const Status status = lookup.run({&key, 1});
  active_call.record_result(Operation::kExists, status);
  TIFFIN_TRY(status);
  return static_cast<bool>(lookup[0]);
}

Batch<std::uint64_t> Client::size_many(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kExists, sizes_of(active_call, keys, &Lookup::run));
}

Batch<std::uint64_t> Client::size_many_here(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kExists, sizes_of(active_call, keys, &Lookup::run_local));
}

Status Client::wait(Keys keys, const CallOptions& call) const {
  for (const std::string_view key : keys) TIFFIN_TRY(check_key(key));
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kWait, await_keys(active_call, keys));
}

}  // namespace tiffin
