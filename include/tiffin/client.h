// The client of a Tiffin store. Read this header first. These rules apply to every call of Client,
// unless its own comment states otherwise.
//
// Thread safety: any number of threads may use a Client at once. Copies are cheap and share one
// connection. After fork, the child's first call opens its own connection.
//
// Blocking: a call blocks until it completes or its timeout expires. Time spent copying values, or
// moving them to or from disk, does not count against the timeout as long as the transfer runs at
// kSlowestCopyBytesPerSecond or faster. submit() runs any call in the background.
//
// Buffer lifetime: keys, values and buffers must stay valid until the call returns. The library
// never writes to a buffer afterwards, even if the call timed out or was cancelled.
//
// Errors: a miss is not an error. Any call can fail with kTimeout, kUnavailable or kCancelled, and
// with kInvalidArgument if an argument exceeds a limit in types.h.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tiffin/gpu.h"
#include "tiffin/job.h"
#include "tiffin/monitor.h"
#include "tiffin/result.h"
#include "tiffin/types.h"

namespace tiffin {

namespace client {
class Call;
class Session;
class Reconnector;
}  // namespace client

using Keys = std::span<const std::string_view>;

struct ClientOptions {
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);
  // The number of threads that copy a large batch, including the calling thread; at most 64. 0
  // selects one per core, up to 8.
  unsigned copy_threads = 0;
  // Reads KV blocks from disk into a GPU with GPUDirect Storage, where that is available. Matches
  // and leases then do not read ahead. Such a read cannot be interrupted, so a hung drive blocks
  // the call beyond its timeout.
  bool gpu_direct = false;
  // The token that authenticates this client to a node on the network. On loopback, an empty token
  // selects the user's default one. Clients of a local node need none: the node gives them the
  // credentials for the rest of its cluster. A tenant's token confines a local client too.
  std::string token = {};
  // The number of connections to each node that a large batch uses; at most 16. 0 selects half the
  // number of cores, up to 4.
  unsigned streams = 0;
  // Allows unencrypted connections, which UCX requires, to nodes that run with --plaintext. Setting
  // TIFFIN_PLAINTEXT=1 in the environment has the same effect.
  bool plaintext = false;
  // Allows connecting to a node that cannot be authenticated: a node without a token, or another
  // user's socket in a folder that others can write to. Setting TIFFIN_INSECURE=1 in the
  // environment has the same effect.
  bool insecure = false;
  // An alternative to `token`. The file is read at each connection, so its token can be rotated.
  std::string token_file = {};
};

struct CallOptions {
  std::optional<std::chrono::nanoseconds> timeout;  // Defaults to ClientOptions::timeout.
  std::stop_token stop;                             // A stop request cancels the call.
  // Called on the calling thread every 100 ms while the call waits for the node. Returning true
  // cancels the call.
  bool (*interrupted)() = nullptr;
  // The GPU that holds all values or buffers of a put or a get. If unset, they are in host memory.
  std::optional<Gpu> gpu = std::nullopt;
};

struct PutOptions {
  Pin pin = Pin::kNone;
  std::chrono::milliseconds soft_pin_ttl = kDefaultSoftPinTtl;
  bool overwrite = false;
  // Makes all keys of the batch, at most kMaxAtomicKeys, visible together. If any key fails, the
  // whole call fails and stores nothing.
  bool atomic = false;
  // Decides what happens when the store is full and nothing can be evicted. If true, the put waits
  // for free space until its deadline. If false, it waits only up to 200 ms for network reads to
  // finish. It then fails with kStoreFull.
  bool wait_for_room = true;
  // The number of replicas in a cluster, up to kMaxReplicas. The put returns once all exist.
  unsigned replicas = 1;
  // The size of the values' elements, such as 2 for bfloat16: 1, 2, 4 or 8. It only guides lossless
  // compression.
  unsigned element_bytes = 1;
};

struct PutItem {
  std::string_view key;
  std::span<const Source> value;  // The regions are concatenated.
  std::string_view parent = {};   // For a block key: the key of the preceding block.
};

struct GetItem {
  std::string_view key;
  std::span<const Target> buffer;  // The regions are filled in order.
  // If unset, the buffer must be large enough for the whole value. If set, the read starts at this
  // offset in the value and stops at the end of the buffer or of the value.
  std::optional<std::uint64_t> offset = std::nullopt;
};

// Read-only access to a value, without a copy if the value is in local memory. The bytes stay valid
// and unchanged until the view is destroyed, even if the key is removed, the client is closed or
// the node stops. In a forked child they stay valid only as long as they do in the parent. Obtain
// one from Client::view(); the constructors are for the library.
class View {
 public:
  View(std::shared_ptr<client::Session> session, std::uint32_t slot,
       std::span<const std::byte> bytes)
      : session_(std::move(session)), slot_(slot), bytes_(bytes) {}
  View(std::shared_ptr<const std::byte> copy, std::size_t size)
      : copy_(std::move(copy)), bytes_(copy_.get(), size) {}
  View(View&& other) noexcept = default;
  View& operator=(View&& other) noexcept;
  ~View();

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::shared_ptr<client::Session> session_;
  std::uint32_t slot_ = 0;
  std::shared_ptr<const std::byte> copy_;
  std::span<const std::byte> bytes_;
};

// Space in which the caller builds a value before committing it. Destroying a reservation without
// commit() stores nothing. Not thread-safe. Obtain one from Client::reserve().
class Reservation {
 public:
  Reservation(std::shared_ptr<client::Session> session, std::uint64_t id,
              std::span<std::byte> bytes, std::shared_ptr<std::byte> staging = nullptr)
      : session_(std::move(session)), id_(id), bytes_(bytes), staging_(std::move(staging)) {}
  Reservation(Reservation&& other) noexcept = default;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { abort(); }  // NOLINT(bugprone-exception-escape): Results are checked.

  // Returns the memory to fill, which is uninitialized. It is invalid after commit() or abort().
  std::span<std::byte> bytes() const { return bytes_; }
  // Stores the value and ends the reservation. Blocks like a call of Client. Returns false if
  // another writer stored the key first. Fails with kInvalidArgument if the reservation has already
  // ended, or belongs to the parent process.
  Result<bool> commit(const CallOptions& call = {});
  // Ends the reservation without storing anything. Does not wait for the node, and may be repeated.
  void abort();

 private:
  std::shared_ptr<client::Session> session_;
  std::uint64_t id_;
  std::span<std::byte> bytes_;
  std::shared_ptr<std::byte> staging_;  // Owns the bytes if the node is on the network.
};

// Protects keys from eviction and from removal without `force`. The lease ends for a single key
// when that key is read with id(). It ends for all keys when it is released or destroyed, when it
// expires, or when its connection closes. Obtain one from Client::lease().
class Lease {
 public:
  Lease() = default;
  Lease(std::weak_ptr<client::Session> session, std::uint64_t origin, LeaseId id,
        std::vector<bool> held)
      : session_(std::move(session)), origin_(origin), id_(id), held_(std::move(held)) {}
  Lease(Lease&& other) noexcept = default;
  Lease& operator=(Lease&& other) noexcept;
  ~Lease();

  LeaseId id() const { return id_; }
  // Returns, for each requested key, whether the key existed and was leased.
  const std::vector<bool>& held() const { return held_; }
  // Ends the lease and waits for the node to confirm, which the destructor does not. Blocks like a
  // call of Client, and may be repeated.
  Status release(const CallOptions& call = {}) const;

 private:
  std::weak_ptr<client::Session> session_;
  std::uint64_t origin_ = 0;
  LeaseId id_ = LeaseId::kNone;
  std::vector<bool> held_;
};

// A hard-pinned value that a node keeps but does not serve, because the cluster could not confirm
// that the key was neither removed nor replaced while the node was offline.
struct HiddenObject {
  std::string space;  // The name of the namespace.
  KeyKind kind = KeyKind::kNamed;
  std::string key;
  std::uint64_t size = 0;
  std::uint64_t version = 0;  // Orders the values of one key.
  std::uint32_t slot = 0;     // Identifies the object on its node until the node stops.
};

// Returns what Client::with_salt() appends to a namespace's name. It does not reveal the salt.
std::string salt_suffix(std::string_view salt);

class Client {
 public:
  // Connects to the node at `address`: a socket path, Node::address() or "tcp://HOST:PORT". Fails
  // immediately if no node listens there. If the connection is lost, each call tries to reconnect.
  static Result<Client> connect(std::string address, const ClientOptions& options = {});

  const ClientOptions& options() const;

  // Returns a client that shares this connection and uses the namespace `name`. The default
  // namespace has the empty name. Does not block.
  Result<Client> in_namespace(std::string_view name) const;
  // Returns a client of the namespace that holds this one's values for a cache salt, so that
  // forget() can remove them. An empty salt gives this namespace. Does not block.
  Result<Client> with_salt(std::string_view salt) const;
  const std::string& namespace_name() const { return namespace_name_; }
  // Returns a client that shares this connection and uses keys of `kind`. Does not block.
  Client with_kind(KeyKind kind) const;

  // Cancels the running calls of this client and of all its copies. Later calls fail with
  // kUnavailable. Existing views stay valid.
  void close() const;

  // Stores `value`, which must not be empty, under `key`. Returns true if it was stored, and false
  // if the key already has a value and `overwrite` is not set. Fails with kStoreFull if no space
  // becomes free in time. After kTimeout, the value may or may not have been stored.
  Result<bool> put(std::string_view key, Source value, const PutOptions& options = {},
                   const CallOptions& call = {}) const;
  // Stores each item as put() does, and returns one result per item.
  Batch<bool> put_many(std::span<const PutItem> items, const PutOptions& options = {},
                       const CallOptions& call = {}) const;
  // Reserves `size` bytes for the value of `key`, so that the caller can build it in place. Returns
  // nullopt if the key already has a value and `overwrite` is not set. Fails as put() does.
  Result<std::optional<Reservation>> reserve(std::string_view key, std::uint64_t size,
                                             const PutOptions& options = {},
                                             const CallOptions& call = {}) const;

  // Copies the value of `key` into `buffer`. Returns the number of bytes written, or nullopt on a
  // miss. Fails with kInvalidArgument if the buffer is too small. A hit in local memory needs no
  // round trip to the node.
  Result<std::optional<std::uint64_t>> get_into(std::string_view key, Target buffer,
                                                const CallOptions& call = {}) const;
  // Reads each item as get_into() does. The batch sees either all keys of an atomic put or none. If
  // `lease` is given, that lease ends for the keys that are read.
  Batch<std::optional<std::uint64_t>> get_many_into(std::span<const GetItem> items,
                                                    LeaseId lease = LeaseId::kNone,
                                                    const CallOptions& call = {}) const;
  // Returns a view of the value of `key`, or nullopt on a miss.
  Result<std::optional<View>> view(std::string_view key, const CallOptions& call = {}) const;
  // Returns a view of each value. Values on other nodes are returned as private copies. So are the
  // values of a batch that is partly on disk and would fill more than half of the node's memory.
  Batch<std::optional<View>> view_many(Keys keys, const CallOptions& call = {}) const;

  // Returns whether `key` has a value. This call and the two below do not count as hits. They count
  // as a use of the key only on a node with NodeOptions::lookup_lease.
  Result<bool> exists(std::string_view key, const CallOptions& call = {}) const;
  // Returns the size of each value in bytes, or 0 for an absent key.
  Batch<std::uint64_t> size_many(Keys keys, const CallOptions& call = {}) const;
  // Like size_many(), but checks only the memory shared with the local node, without a round trip.
  Batch<std::uint64_t> size_many_here(Keys keys, const CallOptions& call = {}) const;
  // Returns all replicas of each key, newest first. Never counts as a use of the key.
  Batch<std::vector<CopyInfo>> locate_many(Keys keys, const CallOptions& call = {}) const;
  // Blocks until all keys exist at the same time. Fails with kTimeout if the deadline comes first.
  Status wait(Keys keys, const CallOptions& call = {}) const;

  // Leases the keys that exist for `ttl`, from 1 ms to kMaxLeaseTtl. Lease::held() reports which.
  Result<Lease> lease(Keys keys, std::chrono::milliseconds ttl, const CallOptions& call = {}) const;
  // Replaces the pin of each key. A key's result is false if the key is absent.
  Batch<bool> pin_many(Keys keys, Pin pin, std::chrono::milliseconds soft_ttl = kDefaultSoftPinTtl,
                       const CallOptions& call = {}) const;
  // Removes `key`. Returns true if it was removed, and false if it was absent. Fails with kLeased
  // if the key is leased and `force` is not set. Existing views of the value stay valid.
  Result<bool> remove(std::string_view key, bool force = false, const CallOptions& call = {}) const;
  // Removes each key as remove() does, and returns one result per key.
  Batch<bool> remove_many(Keys keys, bool force = false, const CallOptions& call = {}) const;
  // Removes all keys of this namespace and of its salts at once, including pinned and leased ones,
  // and discards the puts in progress there. Returns the number of keys removed.
  Result<std::uint64_t> invalidate(const CallOptions& call = {}) const;
  // The same, for all namespaces within this one too: `team/a` lies within `team`.
  Result<std::uint64_t> invalidate_nested(const CallOptions& call = {}) const;
  // The same, for the salt's values in all namespaces that this connection can write. It also
  // overwrites their bytes on the drives, which a node that is offline does when it returns.
  Result<std::uint64_t> forget(std::string_view salt, const CallOptions& call = {}) const;

  // Starts reading the values that are on disk into memory, up to half of its capacity, and does
  // not wait for the reads. A key's result is false if the key is absent.
  Batch<bool> prefetch(Keys keys, const CallOptions& call = {}) const;
  // Writes the values to disk if they are not there yet, and frees their memory. A key's result is
  // false if the key is absent, is being read, or cannot be written.
  Batch<bool> demote(Keys keys, const CallOptions& call = {}) const;
  // Blocks until all earlier puts are durable on disk, or fails with the reason why they cannot be.
  // Does nothing on a node without a disk.
  Status flush(const CallOptions& call = {}) const;

  // Returns up to `limit` objects whose keys start with `prefix`, in no particular order. Keys that
  // change during the call may be missed or repeated.
  Result<std::vector<ObjectInfo>> list(std::string_view prefix, std::size_t limit,
                                       const CallOptions& call = {}) const;
  // The same, for all namespaces within this one too.
  Result<std::vector<ObjectInfo>> list_nested(std::string_view prefix, std::size_t limit,
                                              const CallOptions& call = {}) const;
  // Returns the error that made this connection stop using `gpu_direct`, or success if none has.
  Status gpu_direct_status(const CallOptions& call = {}) const;
  // Returns how this connection's GPU transfers reach the node's memory.
  Result<GpuStats> gpu_stats(const CallOptions& call = {}) const;
  // Returns the node's statistics by name.
  Result<Stats> stats(const CallOptions& call = {}) const;
  // Returns the node's metrics in the Prometheus text format.
  Result<std::string> metrics(const CallOptions& call = {}) const;
  // Returns this node's namespaces, largest first: all that have a quota, and up to 1,024 others.
  Result<std::vector<NamespaceInfo>> namespaces(const CallOptions& call = {}) const;
  // The same, summed over the members of the node's cluster.
  Result<std::vector<NamespaceInfo>> cluster_namespaces(const CallOptions& call = {}) const;
  // Adds to the time that hits in this namespace have saved an engine, for the node's metrics.
  // Does not wait for the node.
  Status report_saved_time(std::chrono::microseconds time, const CallOptions& call = {}) const;
  // Returns the changes to this node's tiers since `cursor`, in all namespaces. Pass the batch's
  // `next` to the following call. Blocks for up to EventOptions::wait in addition to the timeout.
  // The batch can be empty, even before that wait is over.
  Result<EventBatch> events(const EventCursor& cursor, const EventOptions& options = {},
                            const CallOptions& call = {}) const;
  // Returns the members of the node's cluster, sorted by address.
  Result<std::vector<NodeInfo>> nodes(const CallOptions& call = {}) const;
  // Also returns former members that may come back, with the health "offline": those with disks,
  // and those that left without stopping.
  Result<std::vector<NodeInfo>> nodes_with_offline(const CallOptions& call = {}) const;
  // Starts draining the node, or stops if `on` is false. A draining node moves all its objects to
  // the other nodes and accepts none from them. Does not wait for the drain to finish; repeat the
  // call to follow its progress.
  Result<DrainProgress> drain(bool on = true, const CallOptions& call = {}) const;

  // Returns this node's hidden objects, in all namespaces.
  Result<std::vector<HiddenObject>> hidden(const CallOptions& call = {}) const;
  // Makes the node serve these hidden objects again. An object's result is false if the object no
  // longer exists, or stays hidden because its key has another value.
  Result<std::vector<bool>> restore_hidden(std::span<const HiddenObject> objects,
                                           const CallOptions& call = {}) const;
  // Deletes these hidden objects. An object's result is false if it no longer exists.
  Result<std::vector<bool>> discard_hidden(std::span<const HiddenObject> objects,
                                           const CallOptions& call = {}) const;

  // Runs `call` on a background thread and returns its job. `call` must pass the CallOptions that
  // it receives on to the client: they carry the timeout and the cancellation. Everything that
  // `call` refers to must stay valid until the job is done. Blocks only as JobHandle::start() does.
  //   client.submit([&](const CallOptions& call) { return client.put_many(items, {}, call); })
  template <class F, class R = std::invoke_result_t<F, const CallOptions&>>
  Result<Job<R>> submit(F call, std::optional<std::chrono::nanoseconds> timeout = {}) const {
    auto result = std::make_shared<R>(Error{Code::kCancelled, {}});
    Result<JobHandle> handle = start_job(
        [result, call = std::move(call)](const CallOptions& options) { *result = call(options); },
        timeout);
    if (!handle.ok()) return handle.error();
    return Job<R>(std::move(*handle), std::move(result));
  }

 private:
  friend class client::Call;
  explicit Client(std::shared_ptr<client::Reconnector> reconnector)
      : reconnector_(std::move(reconnector)) {}

  Result<JobHandle> start_job(std::function<void(const CallOptions&)> body,
                              std::optional<std::chrono::nanoseconds> timeout) const;

  std::shared_ptr<client::Reconnector> reconnector_;
  std::string namespace_name_;
  KeyKind kind_ = KeyKind::kNamed;
};

}  // namespace tiffin
