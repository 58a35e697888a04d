// The way into a store. Read this header first.
//
// Threads: a Client may be used by any number at once, and copied freely. After fork the child's
//   first call makes a connection of its own.
// Deadlines: every call ends by its timeout. Time spent copying payload, or moving it to or from
//   disk, is not charged to it, as long as that runs at kSlowestCopyBytesPerSecond or better.
// Buffers: keys and buffers are borrowed until the call returns, and never written afterwards.
// Errors: a miss is no error. Any call can fail as kTimeout, kUnavailable or kCancelled.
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
class Connection;
class Dialer;
}  // namespace client

using Keys = std::span<const std::string_view>;

struct ClientOptions {
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);
  // For large batches, the caller's among them; at most 64. 0 is one for each core, up to 8.
  unsigned copy_threads = 0;
  // KV blocks on disk reach a GPU by GPUDirect Storage where that works, and then nothing is read
  // ahead for matches and leases. Such a read cannot be interrupted, so a drive that hangs holds
  // it.
  bool gpu_direct = false;
  // For a node on the network; on loopback, empty is the user's default token. A local node gives
  // its clients what they need to reach the others.
  std::string token = {};
  // Connections that a large batch uses to each node; at most 16. 0 is half the cores, up to 4.
  unsigned streams = 0;
  // Allows unencrypted links, and so UCX, with nodes that have --plaintext. TIFFIN_PLAINTEXT=1 in
  // the environment does the same.
  bool plaintext = false;
  // Allows a node that cannot prove who it is: one with no token, or another user's socket in a
  // folder that others can write to. TIFFIN_INSECURE=1 in the environment does the same.
  bool insecure = false;
};

struct CallOptions {
  std::optional<std::chrono::nanoseconds> timeout;  // The client's, if not given.
  std::stop_token stop;
  // Asked on the calling thread every 100 ms while the node is awaited. True cancels the call.
  bool (*interrupted)() = nullptr;
  // Where all the values and buffers of a put or a get are, if not in the host's memory.
  std::optional<Gpu> gpu = std::nullopt;
};

struct PutOptions {
  Pin pin = Pin::kNone;
  std::chrono::milliseconds soft_pin_ttl = kDefaultSoftPinTtl;
  bool overwrite = false;
  // Up to kMaxAtomicKeys become visible together. If one key fails, the call does, and stores none.
  bool atomic = false;
  // When all is held: wait until the deadline, or fail as kStoreFull. A refusal first gives reads
  // over the network 200 ms to end.
  bool wait_for_room = true;
  // Copies in a cluster, up to kMaxReplicas. The put returns once all are made.
  unsigned replicas = 1;
};

struct PutItem {
  std::string_view key;
  std::span<const Source> value;  // Stored joined.
  std::string_view parent = {};   // For a block: the one that it extends.
};

struct GetItem {
  std::string_view key;
  std::span<const Target> buffer;  // Filled in order.
  // Without it the buffer must hold the whole value. With it, the read starts there and ends with
  // the buffer or the value.
  std::optional<std::uint64_t> offset = std::nullopt;
};

// A value, in place. Its bytes stay valid and unchanged while the view lives, whatever happens to
// the key, the client or the node. A forked child can rely on them only while its parent does.
class View {
 public:
  View(std::shared_ptr<client::Connection> connection, std::uint32_t slot,
       std::span<const std::byte> bytes)
      : connection_(std::move(connection)), slot_(slot), bytes_(bytes) {}
  View(std::shared_ptr<const std::byte> copy, std::size_t size)
      : copy_(std::move(copy)), bytes_(copy_.get(), size) {}
  View(View&& other) noexcept = default;
  View& operator=(View&& other) noexcept;
  ~View();

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::shared_ptr<client::Connection> connection_;
  std::uint32_t slot_ = 0;
  std::shared_ptr<const std::byte> copy_;
  std::span<const std::byte> bytes_;
};

// Memory to build a value in. Dropping it without a commit stores nothing. For one thread.
class Reservation {
 public:
  Reservation(std::shared_ptr<client::Connection> connection, std::uint64_t id,
              std::span<std::byte> bytes, std::shared_ptr<std::byte> staging = nullptr)
      : connection_(std::move(connection)), id_(id), bytes_(bytes), staging_(std::move(staging)) {}
  Reservation(Reservation&& other) noexcept = default;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { abort(); }  // NOLINT(bugprone-exception-escape): its Results are checked.

  // Holds whatever was there before. Not to be touched after commit() or abort().
  std::span<std::byte> bytes() const { return bytes_; }
  // False if another writer came first. kInvalidArgument if the reservation has ended.
  Result<bool> commit(const CallOptions& call = {});
  void abort();

 private:
  std::shared_ptr<client::Connection> connection_;
  std::uint64_t id_;
  std::span<std::byte> bytes_;
  std::shared_ptr<std::byte> staging_;  // Owns the bytes, if the node is on the network.
};

// Keeps keys from eviction and unforced removal. It ends for each key that is read under id(), and
// for all when it is released or dropped, its time runs out, or its connection closes.
class Lease {
 public:
  Lease() = default;
  Lease(std::weak_ptr<client::Connection> connection, std::uint64_t origin, LeaseId id,
        std::vector<bool> held)
      : connection_(std::move(connection)), origin_(origin), id_(id), held_(std::move(held)) {}
  Lease(Lease&& other) noexcept = default;
  Lease& operator=(Lease&& other) noexcept;
  ~Lease();

  LeaseId id() const { return id_; }
  // For each key, whether it was there to be leased.
  const std::vector<bool>& held() const { return held_; }
  // Returns once the node has ended it. May be repeated.
  Status release(const CallOptions& call = {}) const;

 private:
  std::weak_ptr<client::Connection> connection_;
  std::uint64_t origin_ = 0;
  LeaseId id_ = LeaseId::kNone;
  std::vector<bool> held_;
};

// A hard-pinned value that a node keeps but does not serve, because its cluster could not confirm
// that the key was left alone while the node was away.
struct HiddenObject {
  std::string space;
  KeyKind kind = KeyKind::kNamed;
  std::string key;
  std::uint64_t size = 0;
  std::uint64_t version = 0;  // Orders the values of one key.
  std::uint32_t slot = 0;     // Where the node has it, until the node stops.
};

class Client {
 public:
  // `address` is a socket's path, Node::address() or "tcp://HOST:PORT". Fails at once if no node is
  // there. If the node goes away later, each call tries to connect again.
  static Result<Client> connect(std::string address, const ClientOptions& options = {});

  const ClientOptions& options() const;

  // The same connection, with other keys. The default namespace has the empty name.
  Result<Client> in_namespace(std::string_view name) const;
  Client with_kind(KeyKind kind) const;

  // Cancels the calls of all copies of this client, and refuses later ones. Views stay valid.
  void close() const;

  // True: stored. False: the key had a value, which stays. kStoreFull: no room by the deadline.
  Result<bool> put(std::string_view key, Source value, const PutOptions& options = {},
                   const CallOptions& call = {}) const;
  Batch<bool> put_many(std::span<const PutItem> items, const PutOptions& options = {},
                       const CallOptions& call = {}) const;
  // Empty if the key has a value and `overwrite` is not set.
  Result<std::optional<Reservation>> reserve(std::string_view key, std::uint64_t size,
                                             const PutOptions& options = {},
                                             const CallOptions& call = {}) const;

  // Reads from memory make no round trip. Each gives the number of bytes written, or nothing on a
  // miss. A batch never sees only part of an atomic put.
  Result<std::optional<std::uint64_t>> get_into(std::string_view key, Target buffer,
                                                const CallOptions& call = {}) const;
  Batch<std::optional<std::uint64_t>> get_many_into(std::span<const GetItem> items,
                                                    LeaseId lease = LeaseId::kNone,
                                                    const CallOptions& call = {}) const;
  Result<std::optional<View>> view(std::string_view key, const CallOptions& call = {}) const;
  // If some are on disk and all would take over half of the node's memory, they come as copies. So
  // do those on other nodes.
  Batch<std::optional<View>> view_many(Keys keys, const CallOptions& call = {}) const;

  // These are no hits, and uses only on a node with lookup leases. A size of 0 means absent.
  Result<bool> exists(std::string_view key, const CallOptions& call = {}) const;
  Batch<std::uint64_t> size_many(Keys keys, const CallOptions& call = {}) const;
  // Looks only in the memory that this client shares with its node, so it makes no round trip.
  Batch<std::uint64_t> size_many_here(Keys keys, const CallOptions& call = {}) const;
  // Every copy of each key, newest first. It is never a use.
  Batch<std::vector<CopyInfo>> locate_many(Keys keys, const CallOptions& call = {}) const;
  // Returns once all exist at the same time.
  Status wait(Keys keys, const CallOptions& call = {}) const;

  Result<Lease> lease(Keys keys, std::chrono::milliseconds ttl, const CallOptions& call = {}) const;
  // Replaces the pins of stored keys. False: absent.
  Batch<bool> pin_many(Keys keys, Pin pin, std::chrono::milliseconds soft_ttl = kDefaultSoftPinTtl,
                       const CallOptions& call = {}) const;
  // True: removed. False: absent. kLeased unless `force`. Open views keep their bytes either way.
  Result<bool> remove(std::string_view key, bool force = false, const CallOptions& call = {}) const;
  Batch<bool> remove_many(Keys keys, bool force = false, const CallOptions& call = {}) const;
  // Removes every key of this namespace at once, pinned and leased ones too, and voids the puts
  // that are under way in it. Returns how many there were.
  Result<std::uint64_t> invalidate(const CallOptions& call = {}) const;

  // Starts reading those that are on disk, up to half of the memory, and does not wait. False:
  // absent.
  Batch<bool> prefetch(Keys keys, const CallOptions& call = {}) const;
  // Writes the objects if need be, and frees their memory. False: absent, being read, or
  // unwritable.
  Batch<bool> demote(Keys keys, const CallOptions& call = {}) const;
  // Makes all that was put before durable, or says why it cannot. With no disk it does nothing.
  Status flush(const CallOptions& call = {}) const;

  // Up to `limit` objects, in no order. Keys that change meanwhile may be missed or repeated.
  Result<std::vector<ObjectInfo>> list(std::string_view prefix, std::size_t limit,
                                       const CallOptions& call = {}) const;
  // Why this connection has given up on `gpu_direct`, if it has.
  Status gpu_direct_status(const CallOptions& call = {}) const;
  Result<GpuStats> gpu_stats(const CallOptions& call = {}) const;
  Result<Stats> stats(const CallOptions& call = {}) const;
  // The node's counters in Prometheus's text format.
  Result<std::string> metrics(const CallOptions& call = {}) const;
  // On this node, the fullest first: all that have a quota, and up to 1,024 others.
  Result<std::vector<NamespaceInfo>> namespaces(const CallOptions& call = {}) const;
  // What has entered and left this node's tiers since `cursor`, in all namespaces. Pass the batch's
  // `next` to the following call. A batch can be empty, also before the wait is over.
  Result<EventBatch> events(const EventCursor& cursor, const EventOptions& options = {},
                            const CallOptions& call = {}) const;
  // The members of the node's cluster, by address.
  Result<std::vector<NodeInfo>> nodes(const CallOptions& call = {}) const;
  // Has the node move all that it holds to the others and take no more from them, or stop that.
  // Does not wait: repeat it to follow the progress.
  Result<DrainProgress> drain(bool on = true, const CallOptions& call = {}) const;

  // All that this node hides, in all namespaces.
  Result<std::vector<HiddenObject>> hidden(const CallOptions& call = {}) const;
  // Serves them again. False: it is no longer there, or it stays hidden because its key has another
  // value.
  Result<std::vector<bool>> restore_hidden(std::span<const HiddenObject> objects,
                                           const CallOptions& call = {}) const;
  // Deletes them. False: it is no longer there.
  Result<std::vector<bool>> discard_hidden(std::span<const HiddenObject> objects,
                                           const CallOptions& call = {}) const;

  // Runs any call in the background. Pass the options on to it, and keep what it borrows alive
  // until the job is done:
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
  explicit Client(std::shared_ptr<client::Dialer> dialer) : dialer_(std::move(dialer)) {}

  Result<JobHandle> start_job(std::function<void(const CallOptions&)> body,
                              std::optional<std::chrono::nanoseconds> timeout) const;

  std::shared_ptr<client::Dialer> dialer_;
  std::string space_;
  KeyKind kind_ = KeyKind::kNamed;
};

}  // namespace tiffin
