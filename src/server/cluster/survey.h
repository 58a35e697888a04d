// LocationQuery finds the replicas of a batch of keys in two steps. It asks the directory nodes for
// candidates, which are the nodes with a location record and those that are not synced. Then it
// asks the candidates what they actually store.
#pragma once

#include <set>

#include "server/cluster/peers.h"

namespace tiffin::cluster {

class Survey {
 public:
  enum class Depth : std::uint8_t {
    kRecords,  // A location record is enough.
    kAny,      // One replica node must confirm the value.
    kAll,      // Both directory nodes and all candidates must reply.
  };
  struct Options {
    Depth depth = Depth::kAny;
    bool writing = false;
    bool watch = false;
    bool lookup = false;
    bool unasked = false;  // See DeleteOlder.
    // One claim for each key, to record at its directory nodes. The results then omit this node.
    std::span<const Entry> claims = {};
  };
  struct Holder : Findings::Item {
    Seat seat = 0;
  };
  struct Row {
    std::vector<Holder> holders;        // Newest first.
    std::uint64_t highest_version = 0;  // Includes claimed values that are not stored yet.
    bool pending = false;
    Status doubt;  // Set if no replica was found, but a candidate did not reply.
  };

  // `keys` and `digests` must outlive the query.
  Survey(Peers& peers, const View& view, const wire::Keys& keys, std::span<const Digest> digests,
         Options options, const Time& until);

  // With Depth::kAllReplicas, an error for any key fails the whole query.
  Status run(Rows rows);
  Status run() { return run(all_rows(rows_.size())); }
  // Runs only the first step.
  Status look(const Rows& rows);
  const Row& operator[](std::size_t row) const { return rows_[row]; }

  // Deletes the values below each key's version limit, including replicas that are being created.
  // Raises a key's outcome to kYes if a value was deleted, and to kLeased if a lease prevented
  // that.
  Status chase(Rows rows, std::span<const std::uint64_t> ceilings, bool force,
               std::span<Outcome> outcomes);

 private:
  struct Lead {
    Seat seat;
    std::uint64_t ticket;  // 0 for a node that has no record, but may have the key.
    Facts facts;
    bool operator==(const Lead& other) const {
      return seat == other.seat && ticket == other.ticket;
    }
  };
  struct State : Row {
    std::vector<Lead> leads;
    std::vector<Lead> earlier_leads;
    bool has_record = false;
    bool answered = false;  // A directory node has replied.
    bool complete = false;  // All members were synced with that node.
  };

  Status ask_home(Seat home, const Rows& rows, const Limit& within);
  void take(const Sightings& sightings, const Rows& rows);
  void add_lead(State& state, const Lead& lead) const;
  void probe(const Rows& rows);
  Status ask_holder(Seat holder, const Rows& rows, const Limit& within);
  Limit limit() const {
    return options_.depth == Depth::kAll ? Limit{until_} : Limit::brief(until_);
  }
  // Fails at once for a member that recently timed out, unless the query needs every reply.
  Status check_worth_asking(Seat seat);

  Peers& peers_;
  const View& view_;
  const wire::Keys& keys_;
  std::span<const Digest> digests_;
  Options options_;
  const Time& until_;
  const bool named_;
  std::mutex mutex_;  // Guards `states_` during parallel calls.
  std::vector<State> rows_;
};

}  // namespace tiffin::cluster
