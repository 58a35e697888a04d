// Implements the Client calls that start with a lookup: get, view, exists, prefetch and wait.
#include <algorithm>
#include <cstring>

#include "client/copier.h"
#include "client/fetch.h"
#include "client/leasing.h"
#include "client/lookup.h"
#include "client/remote_reads.h"
#include "client/streams.h"
#include "tiffin/client.h"

namespace tiffin {

using client::Call;
using client::Lookup;
using client::Operation;

namespace {

std::uint64_t room_of(const GetItem& item) {
  std::uint64_t room = 0;
  for (const Target& piece : item.buffer) room += piece.size();
  return room;
}

// Returns the length of the part of the value that `item` requests.
Result<std::uint64_t> wanted_length(const GetItem& item, std::uint64_t size) {
  const std::uint64_t room = room_of(item);
  if (!item.offset) {
    if (room >= size) return size;
    return invalid(
        "the buffer has {} bytes and the value of '{}' has {}; pass a larger buffer, "
        "or an offset to read a part",
        room, printable(item.key), size);
  }
  if (*item.offset > size) {
    return invalid("offset {} is past the end of '{}', which has {} bytes", *item.offset,
                   printable(item.key), size);
  }
  return std::min(room, size - *item.offset);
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
  index::Tally counts;
  std::vector<std::string_view> keys_read;
  // Records the result of a hit, and returns whether the value is to be copied.
  const auto accept = [&](std::size_t i, std::uint64_t size) {
    const Result<std::uint64_t> length = wanted_length(items[i], size);
    if (!length.ok()) return results[i] = length.error(), false;
    results[i] = *length;
    counts.add_key(lookup.origin(i), *length);
    if (lease != LeaseId::kNone) keys_read.push_back(items[i].key);
    return true;
  };
  std::vector<std::size_t> wanted;
  std::vector<client::RemoteRead> direct;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const GetItem& item = items[i];
    if (const Status valid = check_key(item.key); !valid.ok()) results[i] = valid.error();
    if (!lookup[i]) continue;
    if (!lookup.is_elsewhere(i)) {
      // A value that does not fit its buffer is not worth reading from the disk.
      if (wanted_length(item, lookup[i].size).ok() || accept(i, lookup[i].size)) {
        wanted.push_back(i);
      } else {
        lookup.release(i);
      }
    } else if (client::can_receive_into(call, item.buffer)) {
      direct.push_back(
          {i, {{item.key, item.offset.value_or(0), room_of(item), !item.offset}, item.buffer}});
    } else {
      wanted.push_back(i);
    }
  }

  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    kernels::CopyPlan plan;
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
  for (const auto& [i, want] : direct) {
    if (want.size != 0) accept(i, want.size);
  }
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (results[i].ok() && !*results[i]) counts.add_key(lookup.why_missed(i), room_of(items[i]));
  }
  client::finish_read(call, lease, keys_read, counts);
  return results;
}

Batch<std::optional<std::uint64_t>> read_into(Call& call, std::span<const GetItem> items,
                                              LeaseId lease) {
  std::vector<std::string_view> keys(items.size());
  std::ranges::transform(items, keys.begin(), &GetItem::key);
  Lookup lookup(call, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run(keys));
  return read_found(call, lookup, items, lease);
}

void count_only_hit(const Call& call, const Lookup& lookup) {
  lookup.report_use(0);
  index::Tally counts;
  counts.add_key(lookup.origin(0), lookup[0].size);
  call.connection().count_reads(counts);
}

// A fast path, because a batch's vectors would cost more than the copy of one small value.
Result<std::optional<std::uint64_t>> read_one_into(Call& call, const GetItem& item) {
  Lookup lookup(call, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run({&item.key, 1}));
  const Target& buffer = item.buffer[0];
  const std::uint64_t size = lookup[0].size;
  if (!lookup.is_in_memory(0) || call.device() != nullptr || buffer.runs != 1 ||
      size > buffer.run_bytes || size >= kernels::kStreamFromBytes) {
    return client::only(read_found(call, lookup, {&item, 1}, LeaseId::kNone));
  }
  std::memcpy(buffer.data, lookup.bytes(0).data(), size);
  count_only_hit(call, lookup);
  return std::optional(size);
}

View take_view(const Call& call, Lookup& lookup, std::size_t i) {
  const index::Found found = lookup.take(i);
  return {call.shared_connection(), found.slot,
          call.connection().for_viewing(found.offset, found.size)};
}

Batch<std::optional<View>> view_found(Call& call, Lookup& lookup, Keys keys) {
  std::vector<Result<std::optional<View>>> results(keys.size());
  index::Tally counts;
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
      any_on_disk && wanted.size() > 1 && wanted_bytes > call.connection().capacity() / 2;
  const auto open = [&](std::span<const std::size_t> ready) -> Status {
    for (const std::size_t i : ready) {
      counts.add_key(lookup.origin(i), lookup[i].size);
      if (lookup.is_elsewhere(i)) {
        results[i]->emplace(lookup.copy(i), lookup[i].size);
      } else if (as_copies) {
        TIFFIN_LET(copy, client::make_staging(lookup[i].size));
        std::ranges::copy(lookup.bytes(i), copy.get());
        results[i]->emplace(std::move(copy), lookup[i].size);
        lookup.release(i);
      } else {
        results[i]->emplace(take_view(call, lookup, i));
      }
    }
    return {};
  };
  const auto open_unhurried = [&](std::span<const std::size_t> ready) {
    if (!as_copies) return open(ready);
    const Time start = Clock::now();
    Status opened = open(ready);
    call.extend(Clock::now() - start);
    return opened;
  };
  TIFFIN_TRY(client::fetch(call, lookup, std::move(wanted), std::ref(open_unhurried)));
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (results[i].ok() && !*results[i]) counts.add_key(lookup.why_missed(i));
  }
  call.connection().count_reads(counts);
  return results;
}

Batch<std::optional<View>> open_views(Call& call, Keys keys) {
  Lookup lookup(call, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run(keys));
  return view_found(call, lookup, keys);
}

Result<std::optional<View>> open_view(Call& call, std::string_view key) {
  Lookup lookup(call, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run({&key, 1}));
  if (!lookup.is_in_memory(0)) return client::only(view_found(call, lookup, {&key, 1}));
  count_only_hit(call, lookup);
  return std::optional(take_view(call, lookup, 0));
}

Batch<bool> start_prefetch(const Call& call, Keys keys) {
  Lookup lookup(call, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(keys));
  std::vector<index::Slot> on_disk;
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
      client::Claim claim(call.connection());
      TIFFIN_TRY(call.connection().channel().ask(claim.id(), wire::Wait{call.scope(), keys[i]},
                                                 call.deadline(), awaited));
      claim.keep();
    }
  }
  return {};
}

}  // namespace

View& View::operator=(View&& other) noexcept {
  std::swap(connection_, other.connection_);
  std::swap(slot_, other.slot_);
  std::swap(copy_, other.copy_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

View::~View() {
  if (connection_ && !connection_->stamp().inherited()) connection_->reader().release(slot_);
}

Result<std::optional<std::uint64_t>> Client::get_into(std::string_view key, Target buffer,
                                                      const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call));
  return begun.finish(Operation::kGet, read_one_into(begun, {key, {&buffer, 1}}));
}

Batch<std::optional<std::uint64_t>> Client::get_many_into(std::span<const GetItem> items,
                                                          LeaseId lease,
                                                          const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, items.size()));
  return begun.finish(Operation::kGet, read_into(begun, items, lease));
}

Result<std::optional<View>> Client::view(std::string_view key, const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call));
  return begun.finish(Operation::kGet, open_view(begun, key));
}

Batch<std::optional<View>> Client::view_many(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  return begun.finish(Operation::kGet, open_views(begun, keys));
}

Batch<bool> Client::prefetch(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  return begun.finish(Operation::kPrefetch, start_prefetch(begun, keys));
}

Result<bool> Client::exists(std::string_view key, const CallOptions& call) const {
  TIFFIN_TRY(check_key(key));
  TIFFIN_LET(begun, Call::begin(*this, call));
  Lookup lookup(begun, Lookup::Mode::kPeek);
  const Status looked = lookup.run({&key, 1});
  begun.note_end(Operation::kExists, looked);
  TIFFIN_TRY(looked);
  return static_cast<bool>(lookup[0]);
}

Batch<std::uint64_t> Client::size_many(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  return begun.finish(Operation::kExists, sizes_of(begun, keys, &Lookup::run));
}

Batch<std::uint64_t> Client::size_many_here(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  return begun.finish(Operation::kExists, sizes_of(begun, keys, &Lookup::run_here));
}

Status Client::wait(Keys keys, const CallOptions& call) const {
  for (const std::string_view key : keys) TIFFIN_TRY(check_key(key));
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  return begun.finish(Operation::kWait, await_keys(begun, keys));
}

}  // namespace tiffin
