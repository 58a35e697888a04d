// Finds out who holds a batch of keys: from their homes, and then from the holders themselves.
#pragma once

#include <set>

#include "server/cluster/peers.h"

namespace tiffin::cluster {

class Survey {
 public:
  enum class Depth : std::uint8_t {
    kRecords,  // A record is enough.
    kAny,      // One holder's word is enough.
    kAll,      // Everyone who may hold a key must answer.
  };
  struct Options {
    Depth depth = Depth::kAny;
    bool writing = false;
    bool watch = false;
    bool lookup = false;
    bool unasked = false;  // See Drop.
    // One for each key, made at its homes. This node is then left out of the findings.
    std::span<const Entry> claims = {};
  };
  struct Holder : Findings::Item {
    Seat seat = 0;
  };
  struct Row {
    std::vector<Holder> holders;        // Newest first.
    std::uint64_t highest_version = 0;  // Also of values that are not stored yet.
    bool pending = false;
    Status doubt;  // Why there may be a holder, though none was found.
  };

  // `keys` and `digests` must outlive it.
  Survey(Peers& peers, const View& view, const wire::Keys& keys, std::span<const Digest> digests,
         Options options, const Time& until);

  // With Depth::kAll, a doubt is a failure.
  Status run(Rows rows);
  Status run() { return run(all_rows(rows_.size())); }
  // Only asks the homes.
  Status look(const Rows& rows);
  const Row& operator[](std::size_t row) const { return rows_[row]; }

  // Drops the values below each row's ceiling, wherever they are or are being copied to. Raises
  // `outcomes` to kYes for a key that had one, and to kLeased if one had to stay.
  Status chase(Rows rows, std::span<const std::uint64_t> ceilings, bool force,
               std::span<Outcome> outcomes);

 private:
  struct Lead {
    Seat seat;
    std::uint64_t ticket;  // 0 for a member that is unsettled.
    Facts facts;
    bool operator==(const Lead& other) const {
      return seat == other.seat && ticket == other.ticket;
    }
  };
  struct State : Row {
    std::vector<Lead> leads;
    std::vector<Lead> earlier_leads;
    bool has_record = false;
    bool answered = false;  // By a home.
    bool complete = false;  // And that home had all records.
  };

  Status ask_home(Seat home, const Rows& rows, const Limit& within);
  void take(const Sightings& sightings, const Rows& rows);
  void add_lead(State& state, const Lead& lead) const;
  void probe(const Rows& rows);
  Status ask_holder(Seat holder, const Rows& rows, const Limit& within);
  Limit limit() const {
    return options_.depth == Depth::kAll ? Limit{until_} : Limit::brief(until_);
  }
  // A member that has just been silent is passed over, if that can be done.
  Status check_worth_asking(Seat seat);

  Peers& peers_;
  const View& view_;
  const wire::Keys& keys_;
  std::span<const Digest> digests_;
  Options options_;
  const Time& until_;
  const bool named_;
  std::mutex mutex_;  // Guards the rows while several members are asked.
  std::vector<State> rows_;
};

}  // namespace tiffin::cluster
