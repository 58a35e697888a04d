// A simulated drive: sparse files in memory, with latency, I/O errors and power cuts.
#pragma once

#include <array>
#include <map>

#include "scheduler.h"
#include "storage/disk/file.h"

namespace tiffin::simulation {

class SimulatedDrive final : public disk::FileSystem {
 public:
  explicit SimulatedDrive(Scheduler& scheduler) : scheduler_(scheduler) {}

  Result<std::unique_ptr<disk::File>> open(const std::string& path, disk::OpenMode mode) override;
  bool has_host_folders() const override { return false; }

  // Each page that is not synced keeps its old sectors, its new ones, or a mix of both.
  void lose_power();

  Duration max_latency = 500us;
  Time stalls_until;
  Time scan_stalls_until;  // Only reads beyond a header wait.
  Time is_full_until;      // Writes fail with ENOSPC.
  Time fails_until;        // One in `failure_odds` reads, writes and syncs fails.
  std::size_t failure_odds = 1;

 private:
  static constexpr std::size_t kPageSize = 4096;
  using Page = std::array<char, kPageSize>;
  using Pages = std::map<std::uint64_t, Page>;
  struct Contents {
    std::uint64_t size = 0;
    std::uint64_t durable_size = 0;
    Pages current;
    Pages dirty;  // The durable contents of the pages that the next sync will write.
    // The same for pages whose sync has failed. As in Linux, no later sync writes them.
    Pages abandoned;
  };
  class File;

  Scheduler& scheduler_;
  std::map<std::string, Contents> files_;
};

}  // namespace tiffin::simulation
