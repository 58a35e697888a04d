// The calls that the shared index answers.
#include <algorithm>

#include "client/leasing.h"
#include "client/lookup.h"
#include "tiffin/client.h"

namespace tiffin {

using client::Call;
using client::Lookup;

namespace {

// The part of the value that `item` asks for.
Result<std::span<const std::byte>> wanted_part(const GetItem& item,
                                               std::span<const std::byte> value) {
  std::uint64_t room = 0;
  for (const Target& piece : item.buffer) room += piece.size();
  if (!item.offset) {
    if (room >= value.size()) return value;
    return invalid(
        "the buffer has {} bytes and the value of '{}' has {}; pass a larger buffer, "
        "or an offset to read a part",
        room, printable(item.key), value.size());
  }
  if (*item.offset > value.size()) {
    return invalid("offset {} is past the end of '{}', which has {} bytes", *item.offset,
                   printable(item.key), value.size());
  }
  return value.subspan(*item.offset, std::min(room, value.size() - *item.offset));
}

}  // namespace

View& View::operator=(View&& other) noexcept {
  std::swap(connection_, other.connection_);
  std::swap(slot_, other.slot_);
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
  kernels::CopyPlan plan;
  index::ReadCounts counts;
  keys.clear();  // From here on, those that are read.
  for (std::size_t at = 0; at < items.size(); ++at) {
    if (const Status valid = check_key(items[at].key); !valid.ok()) {
      results[at] = valid.error();
      continue;
    }
    if (!lookup[at]) {
      ++counts.misses;
      continue;
    }
    const auto part =
        wanted_part(items[at], begun.connection().for_copying(lookup[at].offset, lookup[at].size));
    if (!part.ok()) {
      results[at] = part.error();
      continue;
    }
    plan.scatter(*part, items[at].buffer);
    results[at] = part->size();
    counts += {.hits = 1, .hit_bytes = part->size()};
    lookup.report_use(at);
    keys.push_back(items[at].key);
  }
  TIFFIN_TRY(begun.copy(plan));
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
  for (std::size_t at = 0; at < keys.size(); ++at) {
    if (const Status valid = check_key(keys[at]); !valid.ok()) {
      results[at] = valid.error();
    } else if (!lookup[at]) {
      ++counts.misses;
    } else {
      lookup.report_use(at);
      const index::Found found = lookup.take(at);
      counts += {.hits = 1, .hit_bytes = found.size};
      results[at]->emplace(begun.shared_connection(), found.slot,
                           begun.connection().for_viewing(found.offset, found.size));
    }
  }
  begun.connection().reader().count(counts);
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
  TIFFIN_LET(begun, Call::begin(*this, call, keys.size()));
  Lookup lookup(begun, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(keys));
  std::vector<Result<std::uint64_t>> results(keys.size());
  for (std::size_t at = 0; at < keys.size(); ++at) {
    const Status valid = check_key(keys[at]);
    results[at] = valid.ok() ? Result<std::uint64_t>(lookup[at].size) : valid.error();
  }
  return results;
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
