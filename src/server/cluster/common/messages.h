// The RPCs between the members of a cluster. They refer to keys, never to memory addresses.
#pragma once

#include "protocol/wire/messages.h"
#include "server/cluster/common/placement.h"

namespace tiffin::cluster {

using wire::Outcome;
using wire::Type;

// The first field of every request. Members are identified by their incarnations.
struct Envelope {
  std::uint64_t view_fingerprint = 0;
  std::uint64_t from = 0;
  std::uint64_t to = 0;
  TIFFIN_FIELDS(self.view_fingerprint, self.from, self.to)
};

struct WireDigest : Digest {
  TIFFIN_FIELDS(self.high, self.low)
};

// A replica node's description of one value.
struct ValueMeta {
  std::uint64_t size = 0;  // 0 if the node has no value.
  std::uint64_t version = 0;
  std::uint8_t replication_factor = 1;
  bool is_atomic = false;
  TIFFIN_FIELDS(self.size, self.version, self.replication_factor, self.is_atomic)
};

// Creates a location record on a directory node, or deletes it if the size is 0. Each replica node
// numbers its entries in increasing sequence, so they may arrive in any order.
struct DirectoryEntry {
  WireDigest digest;
  std::uint64_t sequence = 0;
  bool named = false;
  ValueMeta meta;
  TIFFIN_FIELDS(self.digest, self.sequence, self.named, self.meta)
};

struct DirectoryLookupReply {
  static constexpr Type kType{160};
  struct Record {
    std::uint64_t replica_node = 0;
    std::uint64_t sequence = 0;
    ValueMeta meta;
    TIFFIN_FIELDS(self.replica_node, self.sequence, self.meta)
  };
  bool same_view = true;
  std::vector<std::uint64_t> unsynced;  // Members whose location records may be incomplete.
  std::vector<std::vector<Record>> records;
  TIFFIN_FIELDS(self.same_view, self.unsynced, self.records)
};

// Asks a directory node for the location records of some keys.
struct DirectoryLookup {
  static constexpr Type kType{161};
  using Reply = DirectoryLookupReply;
  Envelope envelope;
  std::vector<WireDigest> digests;
  // Recorded before the lookup. The reply then omits the sender's own records.
  std::vector<DirectoryEntry> claims;
  bool require_same_view = false;  // Fail if the receiver's view differs.
  bool writing = false;            // Delete the offline nodes' records of these keys.
  bool watch = false;              // Send a WatchNotification when a key next gets a record.
  TIFFIN_FIELDS(self.envelope, self.digests, self.claims, self.require_same_view, self.writing,
                self.watch)
};

// Sent to a directory node before a replica node publishes its records for a new view. Returns 1 if
// the directory still has the sender's records from the view `previous`, so that only the
// difference needs sending.
struct BeginSync {
  static constexpr Type kType{162};
  using Reply = wire::NumberReply;
  Envelope envelope;
  std::uint64_t previous = 0;
  TIFFIN_FIELDS(self.envelope, self.previous)
};

struct PublishEntries {
  static constexpr Type kType{163};
  using Reply = wire::NumberReply;
  Envelope envelope;
  std::vector<DirectoryEntry> entries;
  bool synced = false;  // The directory node now has all of the sender's records.
  TIFFIN_FIELDS(self.envelope, self.entries, self.synced)
};

// Sent to a directory node by a node that rejoins. kYes: the key has not been written or removed
// since the sender had this version.
struct ConfirmUnchanged {
  static constexpr Type kType{164};
  using Reply = wire::Outcomes;
  Envelope envelope;
  std::vector<DirectoryEntry> entries;
  TIFFIN_FIELDS(self.envelope, self.entries)
};

// Sent by a directory node to a watcher: these keys have a new location record.
struct WatchNotification {
  static constexpr Type kType{165};
  using Reply = wire::NumberReply;
  Envelope envelope;
  std::vector<WireDigest> digests;
  TIFFIN_FIELDS(self.envelope, self.digests)
};

struct ReplicaStatReply {
  static constexpr Type kType{166};
  struct Item {
    ValueMeta meta;
    bool pending = false;  // A value is claimed, but not stored yet.
    bool leased = false;
    bool moving_out = false;  // The replica is being moved to another node.
    Pin pin = Pin::kNone;
    bool in_memory = true;
    TIFFIN_FIELDS(self.meta, self.pending, self.leased, self.moving_out, self.pin, self.in_memory)

    // Whether this replica can replace `other`: it is equivalent, and is not being moved.
    bool can_replace(const Item& other) const {
      return meta.version == other.meta.version &&
             meta.replication_factor >= other.meta.replication_factor &&
             (pin == Pin::kHard || other.pin != Pin::kHard) && !moving_out;
    }
  };
  std::vector<Item> items;
  TIFFIN_FIELDS(self.items)
};

// Asks a node for the state of its replicas of some keys.
struct ReplicaStat {
  static constexpr Type kType{167};
  using Reply = ReplicaStatReply;
  Envelope envelope;
  wire::Keys keys;
  bool writing = false;     // A reply of "absent" must then hold even after a crash.
  bool for_client = false;  // The result goes to a client, so it counts as an access.
  TIFFIN_FIELDS(self.envelope, self.keys, self.writing, self.for_client)
};

// Durably deletes each key's value if its version is below the key's limit.
struct DeleteOlder {
  static constexpr Type kType{168};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  std::vector<std::uint64_t> version_limits;
  bool force = false;
  // Set by anti-entropy. A hard pin from outside the cluster is then hidden instead of deleted.
  bool is_repair = false;
  TIFFIN_FIELDS(self.envelope, self.keys, self.version_limits, self.force, self.is_repair)
};

// Everything that a new replica needs except the value's bytes.
struct ObjectDescriptor {
  std::string key;
  std::string parent;
  ValueMeta meta;
  wire::PinSetting pin;
  TIFFIN_FIELDS(self.key, self.parent, self.meta, self.pin)
};

// Asks the receiver to read these objects from the sender and store them. kYes: it has the object
// now. wire::Progress messages may precede the reply.
struct PullReplicas {
  static constexpr Type kType{169};
  using Reply = wire::Outcomes;
  Envelope envelope;
  Scope scope;
  std::vector<ObjectDescriptor> descriptors;
  bool evict = false;
  bool atomic = false;  // Store all of the objects or none.
  TIFFIN_FIELDS(self.envelope, self.scope.namespace_name, self.scope.kind, self.descriptors,
                self.evict, self.atomic)
};

struct AcquireLease {
  static constexpr Type kType{171};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  LeaseId lease = LeaseId::kNone;
  std::uint64_t ttl_ms = 0;
  bool read_ahead = true;
  TIFFIN_FIELDS(self.envelope, self.keys, self.lease, self.ttl_ms, self.read_ahead)
};

// Releases the keys from a lease, or the whole lease if there are no keys.
struct ReleaseLease {
  static constexpr Type kType{172};
  using Reply = wire::NumberReply;
  Envelope envelope;
  wire::Keys keys;
  LeaseId lease = LeaseId::kNone;
  TIFFIN_FIELDS(self.envelope, self.keys, self.lease)
};

struct SetReplicaPin {
  static constexpr Type kType{173};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  wire::PinSetting pin;
  TIFFIN_FIELDS(self.envelope, self.keys, self.pin)
};

// Invalidation has two phases. The first only freezes replication out of the namespace. Without it,
// a value could be copied from a node that has not invalidated yet to one that has.
struct InvalidateNamespace {
  static constexpr Type kType{174};
  using Reply = wire::NumberReply;
  Envelope envelope;
  wire::Namespaces namespaces;
  std::uint64_t id = 0;
  std::uint32_t freeze_ms = 0;  // 0 in the second phase.
  // The highest of the first phase's replies. Later puts get higher versions, so that an overwrite
  // which is still deleting older versions does not delete them.
  std::uint64_t highest_version = 0;
  std::string_view object_store;  // In the first phase: the one that the sender has invalidated.
  TIFFIN_FIELDS(self.envelope, self.namespaces, self.id, self.freeze_ms, self.highest_version,
                self.object_store)
};

struct ListLocal {
  static constexpr Type kType{175};
  using Reply = wire::Listing;
  Envelope envelope;
  Scope scope;
  std::string_view prefix;
  std::uint32_t cursor = 0;
  bool is_nested = false;
  TIFFIN_FIELDS(self.envelope, self.scope.namespace_name, self.scope.kind, self.prefix, self.cursor,
                self.is_nested)
};

// wire::Progress messages may precede the reply.
struct FlushLocal {
  static constexpr Type kType{176};
  using Reply = wire::NumberReply;
  Envelope envelope;
  bool only_zeroes = false;  // See wire::Flush.
  TIFFIN_FIELDS(self.envelope, self.only_zeroes)
};

struct DescribeNode {
  static constexpr Type kType{177};
  using Reply = wire::NodeList;
  Envelope envelope;
  TIFFIN_FIELDS(self.envelope)
};

// Sent by a node that cannot reach etcd. By replying, the receiver promises not to remove any
// member from its view for `duration_ms`.
struct PeerLeaseRenew {
  static constexpr Type kType{178};
  using Reply = wire::NumberReply;
  Envelope envelope;
  std::uint32_t duration_ms = 0;
  TIFFIN_FIELDS(self.envelope, self.duration_ms)
};

// Sent by a node that is shutting down, and that will never again remove a member from its view.
struct StopNotice {
  static constexpr Type kType{179};
  using Reply = wire::NumberReply;
  Envelope envelope;
  TIFFIN_FIELDS(self.envelope)
};

// Blocks are never logged, so no logged key has the digest of a set of namespaces.
inline Digest digest_of(const NamespaceSet& set) {
  const std::string suffix = set.suffix();
  return digest_of({set.name, suffix.empty() ? KeyKind::kNamed : KeyKind::kBlock}, suffix);
}

// A named key that a member wrote, or a set of namespaces that it invalidated.
struct LoggedWrite {
  // The digest's low half.
  std::uint64_t digest = 0;
  std::uint64_t version = 0;  // The key's version after the write, or 0 if it has no value.
  bool replaces = false;      // The write was a removal or an overwrite.
  TIFFIN_FIELDS(self.digest, self.version, self.replaces)
};

struct LogPage {
  static constexpr Type kType{180};
  bool is_retained = true;  // False if the requested position has been trimmed from the log.
  std::vector<LoggedWrite> writes;
  TIFFIN_FIELDS(self.is_retained, self.writes)
};

// Sent by a node that rejoins, to read a member's log of writes from `position` on.
struct ReadLog {
  static constexpr Type kType{181};
  using Reply = LogPage;
  Envelope envelope;
  std::uint64_t position = 0;
  TIFFIN_FIELDS(self.envelope, self.position)
};

// Asks the receiver to write these replicas to its disk. kYes: this version of the key, or a later
// one, is durable there. wire::Progress messages may precede the reply.
struct MakeDurable {
  static constexpr Type kType{182};
  using Reply = wire::Outcomes;
  Envelope envelope;
  wire::Keys keys;
  std::vector<std::uint64_t> versions;
  TIFFIN_FIELDS(self.envelope, self.keys, self.versions)
};

struct ListLocalNamespaces {
  static constexpr Type kType{193};
  using Reply = wire::NamespaceList;
  Envelope envelope;
  std::string_view root;
  TIFFIN_FIELDS(self.envelope, self.root)
};

struct QuotaShares {
  static constexpr Type kType{191};
  struct Item {
    std::uint64_t share = 0;
    std::uint64_t bytes_elsewhere = 0;
    TIFFIN_FIELDS(self.share, self.bytes_elsewhere)
  };
  std::vector<Item> items;
  TIFFIN_FIELDS(self.items)
};

// See QuotaSharing.
struct ReportQuotaUsage {
  static constexpr Type kType{192};
  using Reply = QuotaShares;
  struct Item {
    std::string name;
    std::uint64_t limit = 0;
    std::uint64_t bytes = 0;
    std::uint64_t unevictable_bytes = 0;
    TIFFIN_FIELDS(self.name, self.limit, self.bytes, self.unevictable_bytes)
  };
  Envelope envelope;
  std::vector<Item> items;
  TIFFIN_FIELDS(self.envelope, self.items)
};

}  // namespace tiffin::cluster
