// The store itself. `tiffin serve` runs one; a program can run the same one inside itself.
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
namespace memory {
class NumaSystem;
}

enum class DiskIo : std::uint8_t {
  kAuto,      // io_uring and O_DIRECT, or whatever must stand in for either.
  kThreads,   // A pool of threads in place of io_uring.
  kBuffered,  // The pool, through the page cache.
};

// "auto", "threads" or "buffered".
Result<DiskIo> parse_disk_io(std::string_view name);

struct DiskOptions {
  std::string folder;  // Made if need be. One for each drive.
  std::uint64_t size_bytes = 0;
  std::uint64_t write_budget_bytes = 0;  // For each day, in UTC. 0 is no limit.
  DiskIo io = DiskIo::kAuto;
};

inline constexpr std::size_t kMaxDisks = 64;

enum class Transport : std::uint8_t { kTcp, kUcx };

struct EtcdOptions {
  std::vector<std::string> urls;  // None: the node stands alone.
  // For https. Without `ca_file`, the system's authorities count.
  std::string ca_file;
  std::string cert_file;
  std::string key_file;
  // In place of those three: a certificate and its key, in PEM, that both ends present. No other
  // certificate is trusted, and the host's name is not checked.
  std::string shared_certificate;
  // For an etcd with users and roles.
  std::string user;
  std::string password;
  bool allow_plaintext = false;  // Otherwise an http URL must lead to loopback.
  std::string name = "etcd";     // What errors call it.
};

// What a node does if its disks were last in another cluster, or the roster has no note of them.
enum class ForceJoin : std::uint8_t {
  kNever,  // The start fails, and changes nothing.
  kHide,   // It hides the hard pins and drops the rest.
  kKeep,   // It serves all, as a disk does that joins for the first time.
};

// docs/cluster.md explains these.
struct NetworkOptions {
  bool is_pooled() const { return !etcd.urls.empty(); }

  std::string listen;     // HOST:PORT. Empty: a free port on loopback in a cluster, or else none.
  std::string advertise;  // What the others dial, if not `listen`.
  // Needed beyond loopback, unless `insecure`. Empty on loopback: the user's default token.
  std::string token;
  bool insecure = false;  // Beyond loopback and with no token, anyone may connect, in clear.
  bool tls = false;       // Encrypts on loopback too.
  Transport transport = Transport::kTcp;
  EtcdOptions etcd;
  std::string cluster = "default";   // Tells apart the clusters that share an etcd.
  std::string host;                  // Replicas avoid sharing one. Empty: the host's name.
  std::string label;                 // What other programs call this node, for the roster.
  std::chrono::seconds liveness{5};  // A node that is silent for so long is expelled.
  ForceJoin force_join = ForceJoin::kNever;
  // Links beyond loopback are not encrypted, where the other end allows that too. UCX needs it.
  bool plaintext = false;
};

enum class Eviction : std::uint8_t {
  kAdaptive,  // Learns which objects are used again, and when.
  kLru,
};

// "adaptive" or "lru".
Result<Eviction> parse_eviction(std::string_view name);

inline constexpr std::size_t kMaxQuotas = 256;

struct NodeOptions {
  std::uint64_t memory_bytes = std::uint64_t{1} << 30;
  std::vector<DiskOptions> disks;
  // Empty: a private address that leaves no file, open to processes of the same user.
  std::string socket_path;
  // Whoever may open the socket can read and spoil everything in the store.
  unsigned socket_mode = 0600;
  // Beyond this many objects the node evicts, however much memory is free. 0 chooses it from
  // `memory_bytes` and the memory that the host has left.
  std::uint64_t max_objects = 0;
  // For so long after a read or an existence check, a key is not evicted and refuses an unforced
  // remove. Up to kMaxSoftPinTtl. It serves callers that take no leases of their own.
  std::chrono::milliseconds lookup_lease{0};
  Eviction eviction = Eviction::kAdaptive;
  bool evict_soft_pins = true;  // If false, a soft pin protects like a hard one until it ends.
  bool evict_from_disk = true;  // If false, a full disk keeps what it has and takes no more.
  // By namespace: the most bytes of values that it may have here, in memory and on disk together.
  std::map<std::string, std::uint64_t> quotas;
  // Takes all of the arena from this NUMA node. Without it, the arena has a segment on each.
  std::optional<unsigned> numa_node;
  // A file to which requests are added, as hashes, for `tiffin replay`; until it has so many bytes.
  std::string trace_path;
  std::uint64_t max_trace_bytes = std::uint64_t{1} << 30;
  NetworkOptions network;
  // Receives the process's log messages while the node runs, on any thread. It must not call
  // Tiffin.
  std::function<void(std::string_view)> log;
  // Stands in for the real files, in tests. It must outlive the node.
  disk::FileSystem* file_system = nullptr;
  // Stands in for the host's NUMA nodes, in tests. It must outlive the node.
  const memory::NumaSystem* numa_system = nullptr;
};

// Serves on a thread of its own until it is destroyed, which flushes the disks. In a forked child
// it is inert, and the parent's node serves on.
class Node {
 public:
  // Returns once clients can connect. Fails if the host or the cgroup lacks the memory, or if
  // another node has the socket or a folder.
  static Result<Node> start(NodeOptions options);

  // Stops serving and flushes, as the destructor does. In a cluster, the hard pins that no disk
  // here has go to other nodes first. Fails if a hard pin is lost, unless the node is private:
  // alone, with no disk and no `socket_path`. For one thread.
  Status stop() const;

  // For Client::connect.
  const std::string& address() const;
  // "tcp://HOST:PORT", or empty if it does not listen on the network.
  std::string network_address() const;

 private:
  class Running;
  explicit Node(std::shared_ptr<Running> running) : running_(std::move(running)) {}

  std::shared_ptr<Running> running_;
};

}  // namespace tiffin
