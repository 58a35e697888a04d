#include "client/lookup.h"

#include <thread>

namespace tiffin::client {
namespace {

// In a large index every bucket and entry is a cache miss, so they are fetched this far ahead.
constexpr std::size_t kEntryLead = 8;

}  // namespace

Status Lookup::run(Keys keys) {
  for (unsigned retries = 0;; ++retries) {
    TIFFIN_LET(consistent, attempt(keys));
    if (consistent) return {};
    release_all();
    TIFFIN_TRY(pause(retries));
  }
}

Result<bool> Lookup::attempt(Keys keys) {
  const index::Table& table = call_.connection().table();
  const std::uint32_t group_at_start = table.header().last_group.get();
  found_.assign(keys.size(), {});

  constexpr index::Domain kNames = index::Domain::kNamespaces;
  const Scope& scope = call_.scope();
  index::Found space;
  TIFFIN_TRY(probe(kNames, scope.space, table.hash(kNames, scope.space), nullptr, space));
  if (!space) return true;
  const index::Domain domain = index::domain_of(space.offset, scope.kind);

  const auto bucket_of = [&](std::size_t at) -> const index::Bucket& {
    return table.bucket(table.bucket_number(found_[at].hash));
  };
  index::ReaderTable* const holder = mode_ == Mode::kHold ? &call_.connection().reader() : nullptr;
  for (std::size_t at = 0, hashed = 0; at < keys.size(); ++at) {
    for (; hashed < std::min(keys.size(), at + (2 * kEntryLead)); ++hashed) {
      found_[hashed].hash = table.hash(domain, keys[hashed]);
      __builtin_prefetch(&bucket_of(hashed));
    }
    if (at + kEntryLead < keys.size()) {
      __builtin_prefetch(&table.entry(index::first_slot(bucket_of(at + kEntryLead))));
    }
    TIFFIN_TRY(probe(domain, keys[at], found_[at].hash, holder, found_[at]));
    if (at > 0 && index::committed_since(table, found_[at], group_at_start)) return false;
  }
  return true;
}

Status Lookup::probe(index::Domain domain, std::string_view key, std::uint32_t hash,
                     index::ReaderTable* holder, index::Found& found) const {
  for (unsigned retries = 0;; ++retries) {
    const index::Probe outcome =
        index::probe(call_.connection().table(), domain, key, hash, holder, found);
    if (outcome == index::Probe::kDone) [[likely]]
      return {};
    if (outcome == index::Probe::kTooManyHolds) {
      return invalid(
          "this client holds '{}' {} times, the limit; close some views, or read it once",
          printable(key), index::ReaderTable::kMaxHolds);
    }
    TIFFIN_TRY(pause(retries));
  }
}

// A change usually takes well under a microsecond, but the node may be stopped or dead inside one.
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
  for (index::Found& found : found_) {
    if (found) call_.connection().reader().release(std::exchange(found, {}).slot);
  }
}

}  // namespace tiffin::client
