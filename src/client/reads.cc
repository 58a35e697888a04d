// The calls that the shared index answers.
#include <algorithm>

#include "client/fetch.h"
#include "client/leasing.h"
#include "client/lookup.h"
#include "client/remote_reads.h"
#include "client/streams.h"
#include "tiffin/client.h"

namespace tiffin {

using client::Call;
using client::Lookup;

namespace {

std::uint64_t room_of(const GetItem& item) {
  std::uint64_t room = 0;
  for (const Target& piece : item.buffer) room += piece.size();
  return room;
}

// The length of the part of the value that `item` asks for.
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

Batch<std::uint64_t> sizes_of(const Client& client, Keys keys, const CallOptions& call,
                              Status (Lookup::*run)(Keys)) {
  TIFFIN_LET(begun, Call::begin(client, call, keys.size()));
  Lookup lookup(begun, Lookup::Mode::kPeek);
  TIFFIN_TRY((lookup.*run)(keys));
  std::vector<Result<std::uint64_t>> results(keys.size());
  for (std::size_t at = 0; at < keys.size(); ++at) {
    const Status valid = check_key(keys[at]);
    results[at] = valid.ok() ? Result<std::uint64_t>(lookup[at].size) : valid.error();
  }
  return results;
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
  const GetItem item{key, {&buffer, 1}};
  return client::only(get_many_into({&item, 1}, LeaseId::kNone, call));
}

Batch<std::optional<std::uint64_t>> Client::get_many_into(std::span<const GetItem> items,
                                                          LeaseId lease,
                                                          const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, items.size()));
  std::vector<std::string_view> keys(items.size());
  std::ranges::transform(items, keys.begin(), &GetItem::key);
  Lookup lookup(begun, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run(keys));

  std::vector<Result<std::optional<std::uint64_t>>> results(items.size());
  index::ReadCounts counts;
  keys.clear();  // From here on, those that are read.
  // Whether the value goes into its buffer.
  const auto accept = [&](std::size_t at, std::uint64_t size) {
    const Result<std::uint64_t> length = wanted_length(items[at], size);
    if (!length.ok()) return results[at] = length.error(), false;
    results[at] = *length;
    ++counts.hits;
    counts.hit_bytes += *length;
    if (lease != LeaseId::kNone) keys.push_back(items[at].key);
    return true;
  };
  std::vector<std::size_t> wanted;
  std::vector<client::RemoteRead> direct;
  for (std::size_t at = 0; at < items.size(); ++at) {
    const GetItem& item = items[at];
    if (const Status valid = check_key(item.key); !valid.ok()) results[at] = valid.error();
    if (!lookup[at]) continue;
    if (!lookup.is_elsewhere(at)) {
      // One that does not fit is not worth reading from the disk.
      if (wanted_length(item, lookup[at].size).ok() || accept(at, lookup[at].size)) {
        wanted.push_back(at);
      } else {
        lookup.release(at);
      }
    } else if (begun.device() == nullptr && client::suits_socket(item.buffer)) {
      direct.push_back(
          {at, {{item.key, item.offset.value_or(0), room_of(item), !item.offset}, item.buffer}});
    } else {
      wanted.push_back(at);
    }
  }

  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    kernels::CopyPlan plan;
    for (const std::size_t at : ready) {
      if (!accept(at, lookup[at].size)) continue;
      plan.scatter(lookup.bytes(at).subspan(items[at].offset.value_or(0), results[at]->value()),
                   items[at].buffer);
    }
    TIFFIN_TRY(begun.copy(plan));
    for (const std::size_t at : ready) lookup.release(at);
    return {};
  };
  index::ReadCounts fetched;
  TIFFIN_TRY(client::fetch(begun, lookup, std::move(wanted), fetched, std::ref(copy)));
  if (!direct.empty()) TIFFIN_TRY(client::read_remotely(begun, lookup, direct));
  for (const auto& [at, want] : direct) {
    if (want.size != 0) accept(at, want.size);
  }
  counts.disk_hits = fetched.disk_hits;
  for (const auto& result : results) counts.misses += result.ok() && !*result ? 1U : 0U;
  client::finish_read(begun, lease, keys, counts);
  return results;
}

Result<std::optional<View>> Client::view(std::string_view key, const CallOptions& call) const {
  return client::only(view_many({&key, 1}, call));
}

Batch<std::optional<View>> Client::view_many(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  Lookup lookup(begun, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run(keys));

  std::vector<Result<std::optional<View>>> results(keys.size());
  index::ReadCounts counts;
  std::vector<std::size_t> wanted;
  std::uint64_t wanted_bytes = 0;
  bool any_on_disk = false;
  for (std::size_t at = 0; at < keys.size(); ++at) {
    const Status valid = check_key(keys[at]);
    if (!valid.ok()) results[at] = valid.error();
    counts.misses += valid.ok() ? 1U : 0U;  // Until it has been read.
    if (lookup[at]) wanted.push_back(at);
    wanted_bytes += lookup[at].size;
    any_on_disk = any_on_disk || lookup[at].is_on_disk();
  }

  // Views of them all would leave no room to read the rest into.
  const bool as_copies =
      any_on_disk && wanted.size() > 1 && wanted_bytes > begun.connection().capacity() / 2;
  const auto open = [&](std::span<const std::size_t> ready) -> Status {
    for (const std::size_t at : ready) {
      counts.hit_bytes += lookup[at].size;
      if (lookup.is_elsewhere(at)) {
        results[at]->emplace(lookup.copy(at), lookup[at].size);
      } else if (as_copies) {
        TIFFIN_LET(copy, client::make_staging(lookup[at].size, nullptr));
        std::ranges::copy(lookup.bytes(at), copy.get());
        results[at]->emplace(std::move(copy), lookup[at].size);
        lookup.release(at);
      } else {
        const index::Found found = lookup.take(at);
        results[at]->emplace(begun.shared_connection(), found.slot,
                             begun.connection().for_viewing(found.offset, found.size));
      }
    }
    return {};
  };
  const auto open_unhurried = [&](std::span<const std::size_t> ready) {
    if (!as_copies) return open(ready);
    const Time start = Clock::now();
    Status opened = open(ready);
    begun.extend(Clock::now() - start);
    return opened;
  };
  TIFFIN_TRY(client::fetch(begun, lookup, std::move(wanted), counts, std::ref(open_unhurried)));
  counts.misses -= counts.hits;
  begun.connection().count(counts);
  return results;
}

Batch<bool> Client::prefetch(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  Lookup lookup(begun, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(keys));
  std::vector<index::Slot> on_disk;
  std::vector<Result<bool>> results(keys.size());
  for (std::size_t at = 0; at < keys.size(); ++at) {
    const Status valid = check_key(keys[at]);
    results[at] = valid.ok() ? Result<bool>(static_cast<bool>(lookup[at])) : valid.error();
    if (lookup[at].is_on_disk()) on_disk.push_back(lookup[at].slot);
  }
  client::read_ahead(begun, on_disk);
  return results;
}

Result<bool> Client::exists(std::string_view key, const CallOptions& call) const {
  TIFFIN_TRY(check_key(key));
  TIFFIN_LET(begun, Call::begin(*this, call));
  Lookup lookup(begun, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run({&key, 1}));
  return static_cast<bool>(lookup[0]);
}

Batch<std::uint64_t> Client::size_many(Keys keys, const CallOptions& call) const {
  return sizes_of(*this, keys, call, &Lookup::run);
}

Batch<std::uint64_t> Client::size_many_here(Keys keys, const CallOptions& call) const {
  return sizes_of(*this, keys, call, &Lookup::run_here);
}

Status Client::wait(Keys keys, const CallOptions& call) const {
  for (const std::string_view key : keys) TIFFIN_TRY(check_key(key));
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  Lookup all(begun, Lookup::Mode::kPeek);
  Lookup one(begun, Lookup::Mode::kPeek);
  // A key may be removed while a later one is awaited, so only a pass without a gap ends the wait.
  for (bool complete = false; !complete;) {
    TIFFIN_TRY(all.run(keys));
    complete = true;
    for (std::size_t at = 0; at < keys.size(); ++at) {
      if (all[at]) continue;
      complete = false;
      TIFFIN_TRY(one.run(keys.subspan(at, 1)));
      if (one[0]) continue;
      const std::string awaited = fmt::format("'{}' to be put", printable(keys[at]));
      TIFFIN_TRY(begun.deadline().check(awaited));
      client::Claim claim(begun.connection());
      TIFFIN_TRY(begun.connection().channel().ask(claim.id(), wire::Wait{begun.scope(), keys[at]},
                                                  begun.deadline(), awaited));
      claim.keep();
    }
  }
  return {};
}

}  // namespace tiffin
