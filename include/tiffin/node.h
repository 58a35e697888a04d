// A node is the server that owns a store. `tiffin serve` runs one, and a program can embed the same
// node in its own process.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"

namespace tiffin {

namespace disk {
class FileSystem;
}
namespace membership {
class MembershipStore;
}
namespace memory {
class NumaSystem;
}

enum class DiskIo : std::uint8_t {
  kAuto,      // io_uring and O_DIRECT, with a fallback for whichever is unavailable.
  kThreads,   // A thread pool instead of io_uring.
  kBuffered,  // A thread pool, and the page cache instead of O_DIRECT.
};

// Parses "auto", "threads" or "buffered". Fails with kInvalidArgument on other input.
Result<DiskIo> parse_disk_io(std::string_view name);

struct DiskOptions {
  std::string folder;  // Created if missing. Use one folder per drive.
  std::uint64_t size_bytes = 0;
  std::uint64_t write_budget_bytes = 0;  // The most bytes to write per UTC day. 0 means no limit.
  DiskIo io = DiskIo::kAuto;
};

inline constexpr std::size_t kMaxDisks = 64;

// Which unpinned KV blocks are written to a full disk or object store.
enum class DiskAdmission : std::uint8_t {
  kAdaptive,  // Those that are most likely to be read from it.
  kAll,
};

// Parses "adaptive" or "all". Fails with kInvalidArgument on other input.
Result<DiskAdmission> parse_disk_admission(std::string_view name);

// An S3 bucket as a tier for KV blocks. The credentials, region and endpoint come from the usual
// AWS variables and files. docs/operations/object-store.md explains the tier.
struct ObjectStoreOptions {
  std::string url;  // s3://BUCKET/PREFIX. If empty, the node has no such tier.
  // Sets the size limit, which is stored in the bucket and holds for all nodes that share it.
  std::optional<std::uint64_t> size_bytes;
  unsigned connections = 64;     // The most parallel reads.
  bool allow_plaintext = false;  // If false, an http endpoint is allowed only on loopback.
};

enum class Transport : std::uint8_t { kTcp, kUcx };

struct EtcdOptions {
  std::vector<std::string> urls;  // If empty, the node joins no cluster.
  // TLS files for https URLs. Without `ca_file`, the system's certificate authorities are trusted.
  std::string ca_file;
  std::string cert_file;
  std::string key_file;
  // An alternative to the three files: a certificate and its key, in PEM, that both ends present.
  // No other certificate is trusted, and the host name is not checked.
  std::string shared_certificate;
  // Credentials, if etcd has authentication enabled.
  std::string user;
  std::string password;
  bool allow_plaintext = false;  // If false, http URLs are allowed only on loopback.
  std::string name = "etcd";     // The service's name in error messages.
};

// What a node does if its disks last belonged to another cluster, or have no node record in etcd.
enum class ForceJoin : std::uint8_t {
  kNever,  // Fail to start, and change nothing.
  kHide,   // Hide the hard-pinned values and drop the rest.
  kKeep,   // Serve all values, as for disks that join a cluster for the first time.
};

// The tokens that open a tenant's namespaces: the one of its name, and those within that.
struct Tenant {
  std::vector<std::string> tokens;
  std::vector<std::string> read_tokens;  // These cannot change anything.
};

inline constexpr std::size_t kMaxTenants = 256;

// Network and cluster settings. docs/operations/cluster.md explains them.
struct NetworkOptions {
  // Returns whether the node is configured to join a cluster.
  bool is_pooled() const { return !etcd.urls.empty(); }

  // The HOST:PORT to listen on. If empty, a node with a cluster or tenants picks a free port on
  // loopback, and any other node does not listen on the network.
  std::string listen;
  std::string advertise;  // The address that other nodes connect to, if it is not `listen`.
  // The secret that authenticates connections. Required beyond loopback, unless `insecure` is set.
  // On loopback, an empty token selects the user's default one.
  std::string token;
  // Allows listening beyond loopback without a token. Anyone can then connect, unencrypted.
  bool insecure = false;
  bool tls = false;  // Encrypts loopback connections too.
  Transport transport = Transport::kTcp;
  EtcdOptions etcd;
  std::string cluster = "default";  // Distinguishes clusters that share an etcd.
  // Replicas are placed on nodes with different hosts if possible. Defaults to the host name.
  std::string host;
  std::string label;  // A name for this node that other programs can find in the membership.
  // A node that does not respond for this long is removed from the membership.
  std::chrono::seconds liveness{5};
  ForceJoin force_join = ForceJoin::kNever;
  // Leaves connections beyond loopback unencrypted if the peer allows it too. UCX requires this.
  bool plaintext = false;
  // Tokens that the node accepts beside `token`, which lets a cluster change its token while it
  // runs.
  std::vector<std::string> other_tokens;
  // By name. If set, even to none, the socket gives full access only to the node's user and to
  // root, and only if they present no tenant's token. docs/operations/tenants.md explains tenants.
  std::optional<std::map<std::string, Tenant>> tenants;
  // Replaces etcd in tests. `etcd.urls` must still not be empty.
  std::shared_ptr<membership::MembershipStore> membership_store;
};

enum class Eviction : std::uint8_t {
  kAdaptive,  // Learns which objects are reused, and after how long.
  kLru,
};

// Parses "adaptive" or "lru". Fails with kInvalidArgument on other input.
Result<Eviction> parse_eviction(std::string_view name);

inline constexpr std::size_t kMaxQuotas = 256;

struct NodeOptions {
  std::uint64_t memory_bytes = std::uint64_t{1} << 30;
  std::vector<DiskOptions> disks;
  // The path of the Unix socket. If empty, the node uses a private address that creates no file and
  // is open to processes of the same user.
  std::string socket_path;
  // The socket's permissions. Anyone who can open it can read and corrupt the whole store.
  unsigned socket_mode = 0600;
  // The node evicts when it has more objects than this, even if memory is free. 0 derives the limit
  // from `memory_bytes` and the host's available memory.
  std::uint64_t max_objects = 0;
  // For this long after a read or an existence check, a key is neither evicted nor removed without
  // `force`. At most kMaxSoftPinTtl. Meant for callers that do not take leases themselves.
  std::chrono::milliseconds lookup_lease{0};
  Eviction eviction = Eviction::kAdaptive;
  bool evict_soft_pins = true;  // If false, a soft pin acts as a hard pin until it expires.
  bool evict_from_disk = true;  // If false, a full disk keeps its contents and accepts no more.
  DiskAdmission disk_admission = DiskAdmission::kAdaptive;
  // Compresses values losslessly on their way to the disks, which costs CPU time.
  bool disk_compression = false;
  // A put of named values without a hard pin waits for a full write queue only while the drives
  // write at least this many bytes per second. With 0 it always waits.
  std::uint64_t disk_min_speed = std::uint64_t{64} << 20;
  // The most bytes of values in a namespace and those within it, in memory and on disk together.
  // In a cluster this is for all nodes together, and each must have the same quotas.
  std::map<std::string, std::uint64_t> quotas;
  // How long after its put a value is removed from a namespace, or from one within it. Hard pins
  // are kept. Up to kMaxQuotas namespaces.
  std::map<std::string, std::chrono::seconds> max_ages;
  // Allocates all memory on this NUMA node. If unset, the memory has a segment on each NUMA node.
  std::optional<unsigned> numa_node;
  // Requests are appended to this file with hashed keys, for `tiffin replay`, until the file
  // reaches `max_trace_bytes`.
  std::string trace_path;
  std::uint64_t max_trace_bytes = std::uint64_t{1} << 30;
  NetworkOptions network;
  ObjectStoreOptions object_store;
  // Receives the process's log messages while the node runs. It may be called on any thread, and
  // must not call into Tiffin.
  std::function<void(std::string_view)> log;
  // Replaces the real file system in tests. It must outlive the node.
  disk::FileSystem* file_system = nullptr;
  // Replaces the host's NUMA nodes in tests. It must outlive the node.
  const memory::NumaSystem* numa_system = nullptr;
};

// A running node, which serves on its own threads. Copies refer to the same node, and destroying
// the last copy stops it and flushes its disks. In a forked child the object does nothing, and the
// parent's node keeps serving.
class Node {
 public:
  // Starts a node, and blocks until it serves all that its disks hold. Clients may be able to
  // connect earlier. Fails if an option is invalid, if the host or the cgroup has too little
  // memory, or if another node uses the socket or a disk folder.
  static Result<Node> start(NodeOptions options);

  // Stops serving and blocks until the disks are flushed, like the destructor, but reports errors.
  // In a cluster, hard-pinned values that are on no local disk first move to other nodes. Fails if
  // a hard-pinned value is lost, unless the node has no cluster, no disk and no `socket_path`. Not
  // thread-safe.
  Status stop() const;

  // Applies the quotas, maximum ages, tokens and tenants of `options`, and ignores the rest.
  // Callers whose token is gone are disconnected. If it fails, nothing has changed. Not
  // thread-safe.
  Status reconfigure(const NodeOptions& options) const;

  // Returns the address to pass to Client::connect().
  const std::string& address() const;
  // Returns "tcp://HOST:PORT", or an empty string if the node does not listen on the network.
  std::string network_address() const;

 private:
  class Running;
  explicit Node(std::shared_ptr<Running> running) : running_(std::move(running)) {}

  std::shared_ptr<Running> running_;
};

}  // namespace tiffin
