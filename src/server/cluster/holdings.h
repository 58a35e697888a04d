// What this node holds, as the cluster sees it: each value's record, the keys that are about to
// change, and the answers that a holder gives.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "server/cluster/membership.h"

namespace tiffin::cluster {

using store::Slot;

class Holdings {
 public:
  // The right to store some keys. No other put or copy of them runs on this node meanwhile. It is
  // made and destroyed under the desk's lock.
  class Turn {
   public:
    Turn(Holdings& holdings, const Scope& scope) : holdings_(holdings), scope_(scope) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    // Gives the entry to claim the reserved slot with. The key must be free, or this turn's.
    Entry add(Slot slot, const Digest& digest, std::string_view key);
    // A removal has overtaken it, so it must not be stored as it is.
    bool is_doomed(const Digest& digest) const { return holdings_.pending_.at(digest).doomed; }

   private:
    Holdings& holdings_;
    Scope scope_;
    std::vector<std::pair<Entry, std::string_view>> claims_;
  };

  Holdings(Desk& desk, Peers& peers, Membership& membership, std::function<void()> on_change);

  // Before the node serves.
  void take_stock();

  // Calls `visit`, under the lock, for the next stretch of live slots. False after the last.
  bool scan(Slot& cursor, const std::function<void(Slot)>& visit);

  // The rest needs the desk's lock.
  Status await_turn(Desk::Lock& lock, std::span<const Digest> digests, Time until);
  // Gives a reserved slot its digest and a ticket.
  Entry enter(Slot slot, const Digest& digest);
  Entry entry_of(Slot slot);
  Facts facts_of(Slot slot);
  Cargo cargo_of(Slot slot);
  // Above all versions so far, and `seen`.
  std::uint64_t next_version(std::uint64_t seen);

  // Entries that the homes have yet to get.
  void queue(const Entry& entry);
  bool has_changes() const { return !changes_.empty(); }
  std::vector<Entry> take_changes() { return std::exchange(changes_, {}); }

  std::unordered_set<Digest, Digest::Hash> leaving;
  bool draining = false;

 private:
  static constexpr std::size_t kMaxChanges = std::size_t{1} << 20U;

  struct Mark {
    Digest digest;
    std::uint64_t ticket = 0;
  };
  struct Pending {
    std::uint64_t version = 0;
    bool doomed = false;
  };

  Result<Findings> probe(const Probe& request);
  Result<wire::Outcomes> drop(const Drop& request);

  Desk& desk_;
  Peers& peers_;
  Membership& membership_;
  std::function<void()> on_change_;
  ChunkedArray<Mark> marks_;
  std::unordered_map<Digest, Pending, Digest::Hash> pending_;
  std::vector<Entry> changes_;
  std::uint64_t last_ticket_ = 0;
  std::uint64_t last_version_ = 0;
};

}  // namespace tiffin::cluster
