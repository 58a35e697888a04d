// What the nodes of a cluster say to each other. They name keys, never memory.
#pragma once

#include "protocol/wire/messages.h"
#include "server/cluster/placement.h"

namespace tiffin::cluster {

using wire::Outcome;
using wire::Type;

// Begins every request. Members go by their incarnations.
struct Envelope {
  std::uint64_t view = 0;
  std::uint64_t from = 0;
  std::uint64_t to = 0;
  TIFFIN_FIELDS(self.view, self.from, self.to)
};

struct WireDigest : Digest {
  TIFFIN_FIELDS(self.high, self.low)
};

// What a holder says of one value.
struct Facts {
  std::uint64_t size = 0;  // 0: it has none.
  std::uint64_t version = 0;
  std::uint8_t replicas = 1;
  bool grouped = false;
  TIFFIN_FIELDS(self.size, self.version, self.replicas, self.grouped)
};

// Makes a record at a home, or with no size withdraws it. A holder's tickets count up, so its
// entries may arrive in any order.
struct Entry {
  WireDigest digest;
  std::uint64_t ticket = 0;
  bool named = false;
  Facts facts;
  TIFFIN_FIELDS(self.digest, self.ticket, self.named, self.facts)
};

struct Sightings {
  static constexpr Type kType{160};
  struct Record {
    std::uint64_t holder = 0;
    std::uint64_t ticket = 0;
    Facts facts;
    TIFFIN_FIELDS(self.holder, self.ticket, self.facts)
  };
  bool same_view = true;
  std::vector<std::uint64_t> unsettled;  // Members that may hold more than their records say.
  std::vector<std::vector<Record>> records;
  TIFFIN_FIELDS(self.same_view, self.unsettled, self.records)
};

// To a home.
struct Look {
  static constexpr Type kType{161};
  using Reply = Sightings;
  Envelope envelope;
  std::vector<WireDigest> digests;
  std::vector<Entry> claims;  // Recorded first. The sender's own records are then left out.
  bool strict = false;        // Fails in another view.
  bool writing = false;       // The values of those who are away are void from now on.
  bool watch = false;         // Asks for a Wake at each key's next record.
  TIFFIN_FIELDS(self.envelope, self.digests, self.claims, self.strict, self.writing, self.watch)
};

// To a home, before a holder publishes for a view. 1: what it published for `previous` is there.
struct Begin {
  static constexpr Type kType{162};
  using Reply = wire::Number;
  Envelope envelope;
  std::uint64_t previous = 0;
  TIFFIN_FIELDS(self.envelope, self.previous)
};

struct Publish {
  static constexpr Type kType{163};
  using Reply = wire::Number;
  Envelope envelope;
  std::vector<Entry> entries;
  bool settled = false;  // The home now has all of the holder's records.
  TIFFIN_FIELDS(self.envelope, self.entries, self.settled)
};

// To a home, from a node that was away. kYes: nobody has written or removed the key since.
struct Confirm {
  static constexpr Type kType{164};
  using Reply = wire::Outcomes;
  Envelope envelope;
  std::vector<Entry> entries;
  TIFFIN_FIELDS(self.envelope, self.entries)
};

struct Wake {
  static constexpr Type kType{165};
  using Reply = wire::Number;
  Envelope envelope;
  std::vector<WireDigest> digests;
  TIFFIN_FIELDS(self.envelope, self.digests)
};

struct Findings {
  static constexpr Type kType{166};
  struct Item {
    Facts facts;
    bool pending = false;  // A value is about to be stored.
    bool leased = false;
    bool leaving = false;  // For another node.
    Pin pin = Pin::kNone;
    bool in_memory = true;
    TIFFIN_FIELDS(self.facts, self.pending, self.leased, self.leaving, self.pin, self.in_memory)

    // Whether this copy is as good as `other`, and will stay.
    bool stands_in_for(const Item& other) const {
      return facts.version == other.facts.version && facts.replicas >= other.facts.replicas &&
             (pin == Pin::kHard || other.pin != Pin::kHard) && !leaving;
    }
  };
  std::vector<Item> items;
  TIFFIN_FIELDS(self.items)
};

// The requests from here on are to holders.
struct Probe {
  static constexpr Type kType{167};
  using Reply = Findings;
  Envelope envelope;
  wire::Keys keys;
  bool writing = false;  // "None" must then outlast a crash.
  bool lookup = false;   // A client will be told of what is found.
  TIFFIN_FIELDS(self.envelope, self.keys, self.writing, self.lookup)
};

// Removes, for good, each key's value if its version is below the key's ceiling.
struct Drop {
  static constexpr Type kType{168};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  std::vector<std::uint64_t> ceilings;
  bool force = false;
  // No caller asked for it, so a hard pin that a disk brought into the cluster is hidden instead.
  bool unasked = false;
  TIFFIN_FIELDS(self.envelope, self.keys, self.ceilings, self.force, self.unasked)
};

// All that a copy needs, but its bytes.
struct Cargo {
  std::string key;
  std::string parent;
  Facts facts;
  wire::PinSetting pin;
  TIFFIN_FIELDS(self.key, self.parent, self.facts, self.pin)
};

// Has the receiver read these from the sender. kYes: it has them now. wire::Progress may precede
// the answer.
struct Pull {
  static constexpr Type kType{169};
  using Reply = wire::Outcomes;
  Envelope envelope;
  Scope scope;
  std::vector<Cargo> cargo;
  bool evict = false;
  bool whole = false;  // All or none.
  TIFFIN_FIELDS(self.envelope, self.scope.space, self.scope.kind, self.cargo, self.evict,
                self.whole)
};

// Asks for unpinned copies of blocks.
struct Share {
  static constexpr Type kType{170};
  using Reply = wire::Number;
  Envelope envelope;
  wire::Keys keys;
  TIFFIN_FIELDS(self.envelope, self.keys)
};

struct Hold {
  static constexpr Type kType{171};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  LeaseId lease = LeaseId::kNone;
  std::uint64_t ttl_ms = 0;
  bool read_ahead = true;
  TIFFIN_FIELDS(self.envelope, self.keys, self.lease, self.ttl_ms, self.read_ahead)
};

// With no keys, ends the whole lease.
struct Unhold {
  static constexpr Type kType{172};
  using Reply = wire::Number;
  Envelope envelope;
  wire::Keys keys;
  LeaseId lease = LeaseId::kNone;
  TIFFIN_FIELDS(self.envelope, self.keys, self.lease)
};

struct Repin {
  static constexpr Type kType{173};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  wire::PinSetting pin;
  TIFFIN_FIELDS(self.envelope, self.keys, self.pin)
};

// An invalidation comes twice. The first only stops copies out of the namespace, which could
// otherwise slip from a node that has yet to invalidate it to one that has.
struct Void {
  static constexpr Type kType{174};
  using Reply = wire::Number;
  Envelope envelope;
  std::string_view space;
  std::uint64_t id = 0;
  std::uint32_t freeze_ms = 0;  // 0 the second time.
  TIFFIN_FIELDS(self.envelope, self.space, self.id, self.freeze_ms)
};

struct ListHere {
  static constexpr Type kType{175};
  using Reply = wire::Listing;
  Envelope envelope;
  Scope scope;
  std::string_view prefix;
  std::uint32_t cursor = 0;
  TIFFIN_FIELDS(self.envelope, self.scope.space, self.scope.kind, self.prefix, self.cursor)
};

// wire::Progress may precede the answer.
struct FlushHere {
  static constexpr Type kType{176};
  using Reply = wire::Number;
  Envelope envelope;
  TIFFIN_FIELDS(self.envelope)
};

struct Describe {
  static constexpr Type kType{177};
  using Reply = wire::NodeList;
  Envelope envelope;
  TIFFIN_FIELDS(self.envelope)
};

// From a node that cannot reach the roster. An answer promises to keep it in view for so long.
struct Vouch {
  static constexpr Type kType{178};
  using Reply = wire::Number;
  Envelope envelope;
  std::uint32_t for_ms = 0;
  TIFFIN_FIELDS(self.envelope, self.for_ms)
};

// From a node that is about to stop, and so will drop nobody from its view any more.
struct Stopping {
  static constexpr Type kType{179};
  using Reply = wire::Number;
  Envelope envelope;
  TIFFIN_FIELDS(self.envelope)
};

// A named key that a member wrote, or a namespace that it invalidated.
struct LoggedWrite {
  std::uint64_t digest = 0;   // The low half. A namespace has that of its empty named key.
  std::uint64_t version = 0;  // Of the value that the key was left with, if any.
  bool replaces = false;      // The caller asked for the earlier value to go.
  TIFFIN_FIELDS(self.digest, self.version, self.replaces)
};

struct LogPage {
  static constexpr Type kType{180};
  bool is_kept = true;  // Or else the log no longer goes back so far.
  std::vector<LoggedWrite> writes;
  TIFFIN_FIELDS(self.is_kept, self.writes)
};

// To a writer, from a node that was away.
struct ReadLog {
  static constexpr Type kType{181};
  using Reply = LogPage;
  Envelope envelope;
  std::uint64_t position = 0;
  TIFFIN_FIELDS(self.envelope, self.position)
};

// kYes: the holder has synced this version of the key, or a later one, to its disk. wire::Progress
// may precede the answer.
struct Persist {
  static constexpr Type kType{182};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  std::vector<std::uint64_t> versions;
  TIFFIN_FIELDS(self.envelope, self.keys, self.versions)
};

}  // namespace tiffin::cluster
