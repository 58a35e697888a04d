// A client's session with one run of a node. The node keeps the session's references, leases and
// reservations until this object is destroyed, so whatever points into the arena must share it.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "client/channel.h"
#include "client/gpu_link.h"
#include "client/hang_up_watch.h"
#include "protocol/shm/reader_table.h"
#include "protocol/transport/links.h"
#include "util/shared_memory.h"

namespace tiffin::client {

// The shared memory of a node on the same host.
struct SharedStore {
  static Result<std::unique_ptr<SharedStore>> map(std::vector<Fd> files);

  std::shared_ptr<const Mapping> arena;  // Shared, because its CUDA registration may end later.
  Mapping read_only_arena;  // For views, so that a stray write faults instead of corrupting.
  Mapping index;
  index::Table table;
  index::ReaderTable reader;
  // Whether each huge page of the arena is in the page table.
  std::vector<std::atomic<bool>> mapped;
};

class Connection {
 public:
  static Result<std::shared_ptr<Connection>> open(std::string_view address,
                                                  const ClientOptions& options,
                                                  const Deadline& deadline);
  // `shared` is null, and `address` is HOST:PORT, for a node on the network.
  Connection(wire::Stream stream, Bell wake, std::unique_ptr<SharedStore> shared,
             const wire::Welcome& welcome, std::string address, const ClientOptions& options,
             net::Terms terms);

  // Makes no system call if the node is local and the kernel has robust futexes.
  bool usable() const;
  // For the log, once usable() is false.
  std::string disconnect_reason();
  // Makes another thread call `on_hang_up` when the node closes the socket. Call this only once.
  Status watch(std::function<void()> on_hang_up);
  // Cancels the calls that are under way, and later ones.
  void close();
  bool is_closed() const { return closed_; }
  const ProcessStamp& stamp() const { return stamp_; }
  const ClientOptions& options() const { return options_; }
  std::uint64_t capacity() const { return capacity_; }
  bool is_local() const { return shared_ != nullptr; }
  // Whether keys can exist that the shared index lacks.
  bool reaches_further() const { return pooled_ || !is_local(); }
  const std::string& address() const { return address_; }
  std::uint64_t session() const { return session_; }

  Channel& channel() { return channel_; }
  net::Links& links() { return links_; }
  GpuLink& gpu_link() { return gpu_link_; }
  Result<gpu::HostAccess*> prepare_for(const gpu::Device& device) {
    return gpu_link_.prepare(device, shared_ ? shared_->arena : nullptr);
  }
  // Whether blocks on disk reach a GPU by GPUDirect Storage, which makes reading ahead useless.
  bool reads_disk_directly() const {
    return options_.gpu_direct && !gpu_link_.has_given_up_direct_reads();
  }
  void count_reads(const index::Tally& counts);
  void count_call(const index::FinishedCall& call);

  // The rest is for a local node only.
  const index::Table& table() const { return shared_->table; }
  index::ReaderTable& reader() { return shared_->reader; }

  std::span<const std::byte> for_copying(std::uint64_t offset, std::uint64_t size) const {
    return {shared_->arena->data() + offset, size};
  }
  std::span<const std::byte> for_viewing(std::uint64_t offset, std::uint64_t size) const {
    return {shared_->read_only_arena.data() + offset, size};
  }
  // Maps the range's pages in one go, which is much faster than a fault for each.
  std::span<std::byte> for_writing(std::uint64_t offset, std::uint64_t size);

 private:
  ProcessStamp stamp_;
  ClientOptions options_;
  std::uint64_t capacity_;
  bool pooled_;
  std::uint64_t session_;
  std::string address_;
  std::atomic<bool> closed_ = false;
  Channel channel_;  // Declared before the mappings, so that it closes after they are unmapped.
  std::unique_ptr<SharedStore> shared_;
  GpuLink gpu_link_;
  net::Links links_;
  std::unique_ptr<HangUpWatch> watch_;
};

}  // namespace tiffin::client
