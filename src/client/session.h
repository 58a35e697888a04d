// A client's session with one run of a node. The node keeps the session's references, leases and
// reservations until this object is destroyed, so whatever points into the arena must share it.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "client/channel.h"
#include "client/gpu_resources.h"
#include "client/hang_up_watch.h"
#include "protocol/shm/reader_table.h"
#include "protocol/transport/connection_pool.h"
#include "util/shared_memory.h"

namespace tiffin::client {

// The shared memory of a node on the same host.
struct SharedStore {
  static Result<std::unique_ptr<SharedStore>> map(std::vector<Fd> files);

  std::shared_ptr<const Mapping> arena;  // Shared, because its CUDA registration may end later.
  Mapping read_only_arena;  // For views, so that a stray write faults instead of corrupting.
  Mapping index;
  shm::Table table;
  shm::ReaderTable reader;
  // Whether each huge page of the arena is in the page table.
  std::vector<std::atomic<bool>> mapped;
};

class Session {
 public:
  static Result<std::shared_ptr<Session>> open(std::string_view address,
                                               const ClientOptions& options,
                                               const Deadline& deadline);
  // `shared` is null, and `address` is HOST:PORT, for a node on the network. `wake` is private
  // to this client: the channel uses it to interrupt the thread that is waiting on the socket.
  Session(wire::Stream stream, EventFd wake, std::unique_ptr<SharedStore> shared,
          const wire::Welcome& welcome, std::string address, const ClientOptions& options,
          transport::ConnectionOptions connection_options);

  // Whether the node is alive and still serves this session. It does not check for close() or a
  // fork. A local node holds a robust futex in shared memory, which the kernel marks when the node
  // dies, so this makes no system call. Without such a futex it polls the socket.
  bool usable() const;
  // For the log, once usable() is false.
  std::string disconnect_reason();
  // Makes another thread call `on_hang_up` when the node closes the socket. Call this only once.
  Status watch(std::function<void()> on_hang_up);
  // Cancels the calls that are under way, and later ones.
  void close();
  bool is_closed() const { return closed_; }
  // Identifies the client process that opened the session, so that a forked child opens its own.
  const ProcessStamp& stamp() const { return stamp_; }
  const ClientOptions& options() const { return options_; }
  std::uint64_t capacity() const { return capacity_; }
  bool is_local() const { return shared_ != nullptr; }
  // Whether keys can exist that the shared index lacks.
  bool has_remote_keys() const { return clustered_ || !is_local(); }
  bool is_clustered() const { return clustered_; }
  bool has_object_store() const { return has_object_store_; }
  const std::string& address() const { return address_; }
  // Empty unless the session is confined to a tenant.
  const std::string& tenant() const { return tenant_; }
  std::uint64_t session_id() const { return session_id_; }

  Channel& channel() { return channel_; }
  transport::ConnectionPool& connection_pool() { return connection_pool_; }
  GpuResources& gpu_resources() { return gpu_resources_; }
  // Returns the pinned host memory and the settings that GPU copies use. The first call pins the
  // staging buffers, and starts registering a local node's arena with CUDA.
  Result<gpu::HostAccess*> prepare_for(const gpu::Device& device) {
    return gpu_resources_.prepare(device, shared_ ? shared_->arena : nullptr);
  }
  // Whether blocks on disk reach a GPU by GPUDirect Storage, which makes reading ahead useless.
  bool reads_disk_directly() const {
    return options_.gpu_direct && !gpu_resources_.direct_reads_disabled();
  }
  void count_reads(std::string_view ns, const shm::ReadCounters& counts);
  // A local client reaches other nodes with its node's secret. This asks for it if it has changed.
  Status refresh_secret(const Deadline& deadline);
  void count_call(const shm::FinishedCall& call);

  // The rest is for a local node only.
  const shm::Table& table() const { return shared_->table; }
  shm::ReaderTable& reader() { return shared_->reader; }

  // For the library's own copies. It uses the writable mapping, the one registered with CUDA.
  std::span<const std::byte> readable_bytes(std::uint64_t offset, std::uint64_t size) const {
    return {shared_->arena->data() + offset, size};
  }
  // For bytes that are handed to the application, as in a view.
  std::span<const std::byte> read_only_bytes(std::uint64_t offset, std::uint64_t size) const {
    return {shared_->read_only_arena.data() + offset, size};
  }
  // Maps the range's pages in one go, which is much faster than a fault for each.
  std::span<std::byte> writable_bytes(std::uint64_t offset, std::uint64_t size) {
    const std::uint64_t page = offset / kHugePageBytes;
    if (page != (offset + size - 1) / kHugePageBytes ||
        !shared_->mapped[page].load(std::memory_order_relaxed))
      map_pages(offset, size);
    return {shared_->arena->data() + offset, size};
  }

 private:
  void map_pages(std::uint64_t offset, std::uint64_t size);

  ProcessStamp stamp_;
  ClientOptions options_;
  std::uint64_t capacity_;
  bool clustered_;
  bool has_object_store_;
  std::uint64_t session_id_;
  std::string address_;
  std::string tenant_;
  std::mutex secret_mutex_;  // Makes the pool's secret and its epoch change together.
  std::atomic<std::uint64_t> secret_epoch_;
  std::atomic<bool> closed_ = false;
  Channel channel_;  // Declared before the mappings, so that it closes after they are unmapped.
  std::unique_ptr<SharedStore> shared_;
  GpuResources gpu_resources_;
  transport::ConnectionPool connection_pool_;
  std::unique_ptr<HangUpWatch> watch_;
};

}  // namespace tiffin::client
