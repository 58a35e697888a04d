#include "client/lookup.h"

#include <algorithm>

#include "client/split_for_frames.h"
#include "util/blocking.h"

namespace tiffin::client {
namespace {

Error node_gone_error() {
  return {Code::kUnavailable, "the node went away during the call; try it again"};
}

}  // namespace

LookupResult checked_result(std::optional<unsigned> reported, bool is_found) {
  if (reported && *reported < shm::kLookupResults) {
    const auto result = static_cast<LookupResult>(*reported);
    if (shm::is_hit(result) == is_found) return result;
  }
  return is_found ? LookupResult::kRemote : LookupResult::kAbsent;
}

std::vector<std::uint32_t> merge_nodes(std::span<const std::string> added,
                                       std::vector<std::string>& nodes) {
  std::vector<std::uint32_t> numbers;
  for (const std::string& address : added) {
    numbers.push_back(
        static_cast<std::uint32_t>(std::ranges::find(nodes, address) - nodes.begin()));
    if (numbers.back() == nodes.size()) nodes.push_back(address);
  }
  return numbers;
}

std::vector<std::uint32_t> merge_reply_nodes(const Session& session, std::vector<std::string> added,
                                             std::vector<std::string>& nodes) {
  // The session's address is known to work, whatever address the node advertises.
  if (!session.is_local()) added[0] = session.address();
  return merge_nodes(added, nodes);
}

Status Lookup::run(Keys keys) {
  const Session& session = call_.session();
  if (!session.has_remote_keys()) [[likely]]
    return lookup_local(keys);
  const auto sole_member_epoch = [&] {
    return session.is_local() ? session.table().header().sole_member_epoch.get() : 0;
  };
  const std::uint64_t epoch_before = sole_member_epoch();
  TIFFIN_TRY(run_local(keys));
  const bool is_final = epoch_before != 0 && sole_member_epoch() == epoch_before && is_trusted_;
  return is_final ? Status() : lookup_remote(keys);
}

Status Lookup::run_local(Keys keys) {
  const Session& session = call_.session();
  if (session.is_local()) TIFFIN_TRY(lookup_local(keys));
  // The clock is read last, because the node's membership lease may have expired during the lookup.
  is_trusted_ = session.is_local() && (call_.scope().kind == KeyKind::kBlock ||
                                       Clock::now().time_since_epoch().count() <
                                           session.table().header().named_keys_valid_until.get());
  if (!is_trusted_) {
    release_all();
    reset_results(keys.size());
  }
  remote_.clear();
  if (mode_ != Mode::kReference || !session.is_clustered()) return {};
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!found_[i].is_on_disk()) continue;
    remote_.resize(keys.size());
    remote_[i] = {.key = keys[i], .size_on_disk = found_[i].size};
  }
  return {};
}

Status Lookup::find_elsewhere(std::span<const std::size_t> key_indices) {
  if (remote_.empty() || call_.device() != nullptr) return {};
  TIFFIN_TRY(find(key_indices, true));
  // The caller has accepted a block by its size, so a replica of another size is of no use.
  for (const std::size_t i : key_indices) {
    if (call_.scope().kind == KeyKind::kBlock && found_[i].size != remote_[i].size_on_disk)
      release(i);
  }
  return {};
}

void Lookup::release(std::size_t key_index) {
  const shm::FoundEntry found = take_reference(key_index);
  if (found.slot == kRemoteSlot) {
    remote_[key_index].copy.reset();
  } else if (found) {
    call_.session().reader().release(found.slot);
  }
}

LookupResult Lookup::miss_reason(std::size_t key_index) const {
  const shm::FoundEntry& found = found_[key_index];
  if (shm::is_hit(found.result)) return LookupResult::kLost;
  const Session& session = call_.session();
  return session.is_local() ? session.table().miss_reason(found.hash) : found.result;
}

void Lookup::set_hint(std::size_t key_index, std::string_view key, std::uint32_t node,
                      std::uint64_t size) {
  remote_.resize(found_.size());
  remote_[key_index] = {key, {node}, nullptr, true};
  shm::FoundEntry& found = found_[key_index];
  found = {.slot = kRemoteSlot, .hash = found.hash, .result = LookupResult::kRemote, .size = size};
}

Status Lookup::lookup_remote(Keys keys) {
  std::vector<std::size_t> missing;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!found_[i] && check_key(keys[i]).ok()) missing.push_back(i);
  }
  if (missing.empty()) return {};
  remote_.resize(keys.size());
  for (const std::size_t i : missing) remote_[i].key = keys[i];
  return find(missing, mode_ == Mode::kPeek);
}

Status Lookup::find(std::span<const std::size_t> key_indices, bool verify) {
  for (const std::span<const std::size_t> part : split_for_frames(key_indices)) {
    wire::Find request{{call_.scope(), {}}, verify};
    for (const std::size_t i : part) request.keys.keys.push_back(remote_[i].key);
    TIFFIN_LET(reply, call_.send_request(request));
    if (reply.items.size() != part.size() || reply.nodes.empty()) return Channel::malformed_reply();
    const std::vector<std::uint32_t> numbers =
        merge_reply_nodes(call_.session(), std::move(reply.nodes), nodes_);
    for (std::size_t item_index = 0; item_index < part.size(); ++item_index) {
      const wire::Locations::Item& item = reply.items[item_index];
      if (item.size > kMaxValueBytes) return Channel::malformed_reply();
      std::vector<std::uint32_t>& replicas = remote_[part[item_index]].replicas;
      replicas.clear();
      remote_[part[item_index]].is_hint = false;
      for (const std::uint16_t replica : item.replicas) {
        if (replica >= numbers.size() || item.size == 0) return Channel::malformed_reply();
        replicas.push_back(numbers[replica]);
      }
      shm::FoundEntry& found = found_[part[item_index]];
      if (!replicas.empty() || !shm::is_hit(found.result)) {
        const std::vector<std::uint8_t>& results = reply.lookup_results;
        found.result = checked_result(item_index < results.size()
                                          ? std::optional<unsigned>(results[item_index])
                                          : std::nullopt,
                                      !replicas.empty());
      }
      found.slot = replicas.empty() ? shm::kNoSlot : kRemoteSlot;
      found.size = replicas.empty() ? 0 : item.size;
    }
  }
  return {};
}

// A standalone node serves no named key until it has restored all that its drives hold.
Status Lookup::await_restore() const {
  constexpr std::chrono::milliseconds kPollInterval{2};
  const Session& session = call_.session();
  while (session.table().header().named_keys_valid_until.get() == 0 && !session.has_remote_keys()) {
    if (!session.usable()) return node_gone_error();
    TIFFIN_TRY(call_.deadline().check("the node to finish scanning its drives; try again later"));
    sleep_for(kPollInterval);
  }
  return {};
}

Status Lookup::lookup_local(Keys keys) {
  if (call_.scope().kind == KeyKind::kNamed &&
      call_.session().table().header().named_keys_valid_until.get() == 0) [[unlikely]] {
    TIFFIN_TRY(await_restore());
  }
  for (unsigned retries = 0;; ++retries) {
    TIFFIN_LET(consistent, try_lookup_local(keys));
    if (consistent) break;
    release_all();
    TIFFIN_TRY(back_off(retries));
  }
  if (call_.session().table().header().lookup_lease_ms.get() == 0) return {};
  const Time now = Clock::now();
  for (const shm::FoundEntry& found : found_) {
    if (found) call_.session().reader().report_hit(found.slot, found.hash, now);
  }
  has_reported_ = true;
  return {};
}

Result<bool> Lookup::try_lookup_local(Keys keys) {
  const shm::Table& table = call_.session().table();
  const std::uint32_t group_at_start = table.header().last_group.get();
  reset_results(keys.size());

  constexpr shm::Domain kNamespaces = shm::Domain::kNamespaces;
  const std::string_view name = call_.scope().namespace_name;
  shm::FoundEntry namespace_entry;
  TIFFIN_TRY(probe(kNamespaces, name, table.hash(kNamespaces, name), nullptr, namespace_entry));
  if (!namespace_entry) return true;
  const shm::Domain domain = shm::domain_of(namespace_entry.offset, call_.scope().kind);

  shm::ReaderTable* const reader_table =
      mode_ == Mode::kReference ? &call_.session().reader() : nullptr;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (i % shm::kMaxPreparedKeys == 0) {
      const std::size_t count = std::min(shm::kMaxPreparedKeys, keys.size() - i);
      shm::prepare_probes(table, domain, keys.subspan(i, count), found_.subspan(i, count));
    }
    const std::uint32_t hash = found_[i].hash;
    if (shm::probe(table, domain, keys[i], hash, reader_table, found_[i]) !=
        shm::ProbeResult::kDone) [[unlikely]] {
      TIFFIN_TRY(probe(domain, keys[i], hash, reader_table, found_[i]));
    }
    if (i > 0 && shm::committed_since(table, found_[i], group_at_start)) return false;
  }
  return true;
}

Status Lookup::probe(shm::Domain domain, std::string_view key, std::uint32_t hash,
                     shm::ReaderTable* reader_table, shm::FoundEntry& found) const {
  for (unsigned retries = 0;; ++retries) {
    const shm::ProbeResult outcome =
        shm::probe(call_.session().table(), domain, key, hash, reader_table, found);
    if (outcome == shm::ProbeResult::kDone) [[likely]]
      return {};
    if (outcome == shm::ProbeResult::kTooManyReferences) {
      return invalid(
          "this client has referenced '{}' {} times, which is the limit; close some views, or read "
          "it once",
          printable(key), shm::ReaderTable::kMaxReferences);
    }
    TIFFIN_TRY(back_off(retries));
  }
}

// An index update usually takes under a microsecond, but the node may stop or die during one.
Status Lookup::back_off(unsigned retries) const {
  constexpr unsigned kSpins = 256;
  constexpr unsigned kYields = 512;
  if (retries < kSpins && call_.deadline().expiry() > Clock::now()) return {};
  if (!call_.session().usable()) return node_gone_error();
  TIFFIN_TRY(call_.deadline().check(kAwaitingNode));
  if (retries < kYields) {
    yield();
  } else {
    sleep_for(std::chrono::microseconds(200));
  }
  return {};
}

void Lookup::release_all() {
  if (mode_ != Mode::kReference) return;
  for (std::size_t i = 0; i < found_.size(); ++i) release(i);
}

}  // namespace tiffin::client
