#include "client/lookup.h"

#include <algorithm>
#include <thread>

#include "client/parts.h"

namespace tiffin::client {
namespace {

// Uses the result that a node on the network reports only if it agrees with the list of replicas.
Fate fate_in(const wire::Whereabouts& reply, std::size_t row) {
  const bool is_found = !reply.items[row].holders.empty();
  if (row < reply.fates.size() && reply.fates[row] < index::kFates) {
    const auto told = static_cast<Fate>(reply.fates[row]);
    if (index::is_hit(told) == is_found) return told;
  }
  return is_found ? Fate::kRemote : Fate::kAbsent;
}

}  // namespace

Status Lookup::run(Keys keys) {
  const Connection& connection = call_.connection();
  if (!connection.reaches_further()) [[likely]]
    return look_here(keys);
  const auto alone_in = [&] {
    return connection.is_local() ? connection.table().header().alone_in.get() : 0;
  };
  const std::uint64_t alone_before = alone_in();
  TIFFIN_TRY(run_here(keys));
  const bool is_final = alone_before != 0 && alone_in() == alone_before && is_trusted_;
  return is_final ? Status() : look_further(keys);
}

Status Lookup::run_here(Keys keys) {
  const Connection& connection = call_.connection();
  if (connection.is_local()) TIFFIN_TRY(look_here(keys));
  // The clock is read last, because the node's membership lease may have expired during the lookup.
  is_trusted_ = connection.is_local() && (call_.scope().kind == KeyKind::kBlock ||
                                          Clock::now().time_since_epoch().count() <
                                              connection.table().header().names_until.get());
  if (!is_trusted_) {
    release_all();
    start_with(keys.size());
  }
  return {};
}

void Lookup::release(std::size_t position) {
  const index::Found found = take(position);
  if (found.slot == kElsewhere) {
    away_[position].copy.reset();
  } else if (found) {
    call_.connection().reader().release(found.slot);
  }
}

Fate Lookup::why_missed(std::size_t position) const {
  const index::Found& found = found_[position];
  if (index::is_hit(found.fate)) return Fate::kLost;
  const Connection& connection = call_.connection();
  return connection.is_local() ? connection.table().why_absent(found.hash) : found.fate;
}

Status Lookup::look_further(Keys keys) {
  std::vector<std::size_t> missing;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!found_[i] && check_key(keys[i]).ok()) missing.push_back(i);
  }
  if (missing.empty()) return {};
  away_.assign(keys.size(), {});
  for (const std::size_t i : missing) away_[i].key = keys[i];
  return find(missing, mode_ == Mode::kPeek);
}

Status Lookup::find(std::span<const std::size_t> positions, bool verify) {
  for (const std::span<const std::size_t> part : parts_of(positions)) {
    wire::Find request{{call_.scope(), {}}, verify};
    for (const std::size_t i : part) request.keys.keys.push_back(away_[i].key);
    TIFFIN_LET(reply, call_.ask(request));
    if (reply.items.size() != part.size() || reply.nodes.empty())
      return Channel::malformed_answer();
    // The session's address is known to work, whatever address the node advertises.
    if (!call_.connection().is_local()) reply.nodes[0] = call_.connection().address();
    std::vector<std::uint32_t> numbers;
    for (std::string& address : reply.nodes) {
      numbers.push_back(
          static_cast<std::uint32_t>(std::ranges::find(nodes_, address) - nodes_.begin()));
      if (numbers.back() == nodes_.size()) nodes_.push_back(std::move(address));
    }
    for (std::size_t row = 0; row < part.size(); ++row) {
      const wire::Whereabouts::Item& item = reply.items[row];
      if (item.size > kMaxValueBytes) return Channel::malformed_answer();
      std::vector<std::uint32_t>& holders = away_[part[row]].holders;
      holders.clear();
      for (const std::uint16_t holder : item.holders) {
        if (holder >= numbers.size() || item.size == 0) return Channel::malformed_answer();
        holders.push_back(numbers[holder]);
      }
      index::Found& found = found_[part[row]];
      if (!holders.empty() || !index::is_hit(found.fate)) found.fate = fate_in(reply, row);
      found.slot = holders.empty() ? index::kNoSlot : kElsewhere;
      found.size = holders.empty() ? 0 : item.size;
    }
  }
  return {};
}

Status Lookup::look_here(Keys keys) {
  for (unsigned retries = 0;; ++retries) {
    TIFFIN_LET(consistent, attempt(keys));
    if (consistent) break;
    release_all();
    TIFFIN_TRY(pause(retries));
  }
  if (call_.connection().table().header().lookup_lease_ms.get() == 0) return {};
  const Time now = Clock::now();
  for (const index::Found& found : found_) {
    if (found) call_.connection().reader().report_hit(found.slot, found.hash, now);
  }
  has_reported_ = true;
  return {};
}

Result<bool> Lookup::attempt(Keys keys) {
  const index::Table& table = call_.connection().table();
  const std::uint32_t group_at_start = table.header().last_group.get();
  start_with(keys.size());

  constexpr index::Domain kNames = index::Domain::kNamespaces;
  const Scope& scope = call_.scope();
  index::Found space;
  TIFFIN_TRY(probe(kNames, scope.space, table.hash(kNames, scope.space), nullptr, space));
  if (!space) return true;
  const index::Domain domain = index::domain_of(space.offset, scope.kind);

  index::ReaderTable* const reader_table =
      mode_ == Mode::kHold ? &call_.connection().reader() : nullptr;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (i % index::kPreparedKeys == 0) {
      const std::size_t count = std::min(index::kPreparedKeys, keys.size() - i);
      index::prepare_probes(table, domain, keys.subspan(i, count), found_.subspan(i, count));
    }
    const std::uint32_t hash = found_[i].hash;
    if (index::probe(table, domain, keys[i], hash, reader_table, found_[i]) != index::Probe::kDone)
        [[unlikely]] {
      TIFFIN_TRY(probe(domain, keys[i], hash, reader_table, found_[i]));
    }
    if (i > 0 && index::committed_since(table, found_[i], group_at_start)) return false;
  }
  return true;
}

Status Lookup::probe(index::Domain domain, std::string_view key, std::uint32_t hash,
                     index::ReaderTable* reader_table, index::Found& found) const {
  for (unsigned retries = 0;; ++retries) {
    const index::Probe outcome =
        index::probe(call_.connection().table(), domain, key, hash, reader_table, found);
    if (outcome == index::Probe::kDone) [[likely]]
      return {};
    if (outcome == index::Probe::kTooManyHolds) {
      return invalid(
          "this client has referenced '{}' {} times, which is the limit; close some views, or read "
          "it once",
          printable(key), index::ReaderTable::kMaxHolds);
    }
    TIFFIN_TRY(pause(retries));
  }
}

// An index update usually takes under a microsecond, but the node may stop or die during one.
Status Lookup::pause(unsigned retries) const {
  constexpr unsigned kSpins = 256;
  constexpr unsigned kYields = 512;
  if (retries < kSpins && call_.deadline().at() > Clock::now()) return {};
  if (!call_.connection().usable()) {
    return fail(Code::kUnavailable, "the node went away during the call; try it again");
  }
  TIFFIN_TRY(call_.deadline().check(kAwaitingNode));
  if (retries < kYields) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return {};
}

void Lookup::release_all() {
  if (mode_ != Mode::kHold) return;
  for (std::size_t i = 0; i < found_.size(); ++i) release(i);
}

}  // namespace tiffin::client
