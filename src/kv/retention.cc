#include "tiffin/retention.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "client/pins.h"
#include "kv/presence_cache.h"
#include "util/clock.h"
#include "util/stats.h"

namespace tiffin::kv {
namespace {

using std::chrono::milliseconds;

constexpr std::string_view kRecordPrefix = "tiffin-retained/";

milliseconds now_since_1970() {
  return std::chrono::duration_cast<milliseconds>(wall_time().time_since_epoch());
}

std::string record_key(std::string_view name) { return fmt::format("{}{}", kRecordPrefix, name); }

// A record is its expiry in milliseconds since 1970, and then its sorted keys. Returns nothing for
// one that is missing, malformed or expired.
Result<std::optional<RetainedPrefix>> read_record(const Client& client, std::string_view name,
                                                  const CallOptions& call) {
  TIFFIN_LET(view, client.with_kind(KeyKind::kNamed).view(record_key(name), call));
  std::int64_t expiry = 0;
  if (!view || view->bytes().size() % sizeof(Digest) != sizeof(expiry))
    return std::optional<RetainedPrefix>();
  std::memcpy(&expiry, view->bytes().data(), sizeof(expiry));
  const milliseconds now = now_since_1970();
  const std::span<const std::byte> keys = view->bytes().subspan(sizeof(expiry));
  if (expiry <= now.count() || keys.size() > kMaxRetainedObjects * sizeof(Digest))
    return std::optional<RetainedPrefix>();
  RetainedPrefix record{client.namespace_name(), std::string(name),
                        std::min<milliseconds>(milliseconds(expiry) - now, kMaxSoftPinTtl),
                        std::vector<Digest>(keys.size() / sizeof(Digest))};
  std::ranges::copy(keys, std::as_writable_bytes(std::span(record.keys)).begin());
  return std::optional(std::move(record));
}

Status write_record(const Client& client, const RetainedPrefix& record, const CallOptions& call) {
  const std::array<std::int64_t, 1> expiry{(now_since_1970() + record.time_left).count()};
  const std::array value{source_of(expiry), source_of(record.keys)};
  const std::string key = record_key(record.name);
  const PutItem item{key, value};
  const PutOptions options{.pin = Pin::kSoft, .soft_pin_ttl = record.time_left, .overwrite = true};
  TIFFIN_LET(results, client.with_kind(KeyKind::kNamed).put_many({&item, 1}, options, call));
  TIFFIN_TRY(results[0]);
  return {};
}

// Reads one record at a time, since all together may be large.
Status for_each_record(const Client& client, bool is_nested, const CallOptions& call,
                       const std::function<void(RetainedPrefix)>& visit) {
  const Client named = client.with_kind(KeyKind::kNamed);
  TIFFIN_LET(objects, is_nested ? named.list_nested(kRecordPrefix, kMaxRetentions, call)
                                : named.list(kRecordPrefix, kMaxRetentions, call));
  for (const ObjectInfo& object : objects) {
    if (object.pin == Pin::kNone) continue;  // It has expired.
    TIFFIN_LET(scoped, is_nested ? client.in_namespace(object.space) : client);
    TIFFIN_LET(record, read_record(scoped, object.key.substr(kRecordPrefix.size()), call));
    if (record) visit(std::move(*record));
  }
  return {};
}

Status set_pins(const Client& blocks, std::span<const Digest> keys, Pin pin, milliseconds ttl,
                const CallOptions& call) {
  TIFFIN_TRY(client::pin_unless_stronger(blocks, as_keys(keys), pin, ttl, call));
  return {};
}

Status check_budget(const Client& client, const CallOptions& call) {
  TIFFIN_LET(stats, client.stats(call));
  const auto stat = [&](std::string_view name) { return get_stat<std::uint64_t>(stats, name); };
  if (stat("soft_pinned_bytes") <=
      std::max(stat("memory_capacity_bytes"), stat("disk_capacity_bytes")) / 2)
    return {};
  return fail(Code::kStoreFull, "soft pins already cover half of the node; release some prefixes");
}

// Appends the keys of all blocks before the hit's end, and returns that end. A sliding window's
// earlier blocks are included, since a later prompt may share only a part of this one.
Result<std::uint64_t> append_hit_keys(const Client& blocks, const Prompt& prompt,
                                      const Range& range, const CallOptions& call,
                                      std::vector<Digest>& keys) {
  TIFFIN_LET(bounds, bounds_of(prompt, range));
  TIFFIN_LET(active_call, client::Call::begin(blocks, call));
  PresenceCache presence(active_call, prompt.chains(), bounds, {.verify = true});
  presence.use_object_store_until(0);
  const std::uint64_t end = longest_hit(
      prompt.layout(), bounds,
      [&](std::size_t group, std::uint64_t block) { return presence.has(group, block); });
  TIFFIN_TRY(presence.status());
  std::vector<Move> moves;
  for (std::size_t group = 0; group < prompt.layout().groups().size(); ++group) {
    for (std::uint64_t block = 0; block < end / prompt.layout().groups()[group].block_tokens;
         ++block)
      moves.push_back(prompt.chains().move(group, block, kNoPage));
  }
  std::ranges::copy(presence.keys(moves), std::back_inserter(keys));
  return end;
}

// Returns those that are stored, sorted and without duplicates.
Result<std::vector<Digest>> stored_keys(const Client& blocks, std::vector<Digest> keys,
                                        const CallOptions& call) {
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  TIFFIN_LET(sizes, blocks.size_many(as_keys(keys), call));
  std::vector<Digest> stored;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (sizes[i].ok() && *sizes[i] != 0) stored.push_back(keys[i]);
  }
  return stored;
}

}  // namespace

Result<std::uint64_t> retain(const Client& client, const Prompt& prompt, std::string_view name,
                             milliseconds ttl, std::optional<std::uint64_t> stop,
                             const CallOptions& call) {
  if (name.empty()) return invalid("the retention has no name; give one");
  if (ttl.count() <= 0 || ttl > kMaxSoftPinTtl)
    return invalid("the retention lasts {} ms; give 1 ms to {} hours", ttl.count(),
                   kMaxSoftPinTtl.count());
  const Client blocks = client.with_kind(KeyKind::kBlock);
  TIFFIN_TRY(check_budget(client, call));
  TIFFIN_LET(earlier, read_record(client, name, call));
  RetainedPrefix record = std::move(earlier).value_or(RetainedPrefix{.name = std::string(name)});
  TIFFIN_LET(tokens, append_hit_keys(blocks, prompt, {.stop = stop}, call, record.keys));
  TIFFIN_LET(keys, stored_keys(blocks, std::move(record.keys), call));
  if (keys.empty()) return 0;
  if (keys.size() > kMaxRetainedObjects)
    return invalid("'{}' would retain over {} objects; use several names", printable(name),
                   kMaxRetainedObjects);
  record.keys = std::move(keys);
  record.time_left = std::max(record.time_left, ttl);
  // The record comes first, for release().
  TIFFIN_TRY(write_record(client, record, call));
  TIFFIN_TRY(set_pins(blocks, record.keys, Pin::kSoft, record.time_left, call));
  return tokens;
}

// It unpins all of its blocks, and only then looks for other names and restores their pins. A
// concurrent retain() thus either has its record found, or sets its pins after they were removed.
Result<bool> release(const Client& client, std::string_view name, bool removes,
                     const CallOptions& call) {
  TIFFIN_LET(record, read_record(client, name, call));
  if (!record) return false;
  const Client blocks = client.with_kind(KeyKind::kBlock);
  const std::vector<Digest>& keys = record->keys;
  TIFFIN_TRY(set_pins(blocks, keys, Pin::kNone, {}, call));
  std::vector<milliseconds> kept_for(keys.size());
  TIFFIN_TRY(for_each_record(client, false, call, [&](const RetainedPrefix& other) {
    if (other.name == name) return;
    for (const Digest& key : other.keys) {
      const auto index =
          static_cast<std::size_t>(std::ranges::lower_bound(keys, key) - keys.begin());
      if (index < keys.size() && keys[index] == key)
        kept_for[index] = std::max(kept_for[index], other.time_left);
    }
  }));
  std::map<milliseconds, std::vector<Digest>> by_time;
  for (std::size_t i = 0; i < keys.size(); ++i) by_time[kept_for[i]].push_back(keys[i]);
  for (const auto& [time, group] : by_time) {
    if (time.count() > 0) {
      TIFFIN_TRY(set_pins(blocks, group, Pin::kSoft, time, call));
    } else if (removes) {
      TIFFIN_TRY(blocks.remove_many(as_keys(group), /*force=*/true, call));
    }
  }
  TIFFIN_TRY(client.with_kind(KeyKind::kNamed).remove(record_key(name), /*force=*/true, call));
  return true;
}

Result<std::vector<RetainedPrefix>> retained(const Client& client, const CallOptions& call) {
  std::vector<RetainedPrefix> records;
  TIFFIN_TRY(for_each_record(client, true, call,
                             [&](RetainedPrefix record) { records.push_back(std::move(record)); }));
  return records;
}

}  // namespace tiffin::kv
