// A client's session with one run of a node. The node keeps the session's holds until this is
// destroyed, so whatever points into the arena must own a share of it.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/shared_memory.h"
#include "client/channel.h"
#include "client/gpu_link.h"
#include "index/reader_table.h"

namespace tiffin::client {

class Connection {
 public:
  struct Memory {
    Mapping arena;
    Mapping read_only_arena;  // For views, so that a stray write faults instead of spoiling.
    Mapping index;
    Mapping reader_table;
  };

  static Result<std::shared_ptr<Connection>> open(std::string_view address,
                                                  const ClientOptions& options,
                                                  const Deadline& deadline);
  Connection(wire::Stream stream, Bell wake, Memory memory, Bell node_bell, std::uint64_t capacity,
             const ClientOptions& options);

  // Makes no system call where the kernel has robust futexes.
  bool usable() const;
  const ProcessStamp& stamp() const { return stamp_; }
  const ClientOptions& options() const { return options_; }
  std::uint64_t capacity() const { return capacity_; }

  Channel& channel() { return channel_; }
  const index::Table& table() const { return table_; }
  index::ReaderTable& reader() { return reader_; }
  GpuLink& gpu_link() { return gpu_link_; }
  std::span<std::byte> arena() const { return {memory_.arena.data(), memory_.arena.size()}; }

  std::span<const std::byte> for_copying(std::uint64_t offset, std::uint64_t size) const {
    return {memory_.arena.data() + offset, size};
  }
  std::span<const std::byte> for_viewing(std::uint64_t offset, std::uint64_t size) const {
    return {memory_.read_only_arena.data() + offset, size};
  }
  // Maps the range's pages in one go, which is much faster than a fault for each.
  std::span<std::byte> for_writing(std::uint64_t offset, std::uint64_t size);

 private:
  ProcessStamp stamp_;
  ClientOptions options_;
  std::uint64_t capacity_;
  Channel channel_;  // Before the mappings, so that the socket closes after they are gone.
  Memory memory_;
  index::Table table_;
  index::ReaderTable reader_;
  std::vector<std::atomic<bool>> mapped_;  // For each huge page of the arena.
  GpuLink gpu_link_;                       // After the mappings, which it may have pinned.
};

}  // namespace tiffin::client
