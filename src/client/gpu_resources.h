// The resources that a session keeps for calls whose buffers are on a GPU. They are thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "client/gpu/direct_reader.h"
#include "client/gpu/transfer.h"
#include "tiffin/gpu.h"

namespace tiffin::client {

class GpuResources {
 public:
  // The first call pins the staging ring, and starts to register `arena`, unless that is null.
  Result<gpu::HostAccess*> prepare(const gpu::Device& device,
                                   const std::shared_ptr<const Mapping>& arena);
  GpuStats stats();

  // Returns null while kMaxReaders are in use, and always after direct reads have failed.
  std::unique_ptr<gpu::DirectReader> acquire_reader(gpu::Device& device);
  // If `outcome`, the result of the reader's use, is an error, direct reads are disabled.
  void release_reader(std::unique_ptr<gpu::DirectReader> reader, const Status& outcome);
  // Returns the error that disabled direct reads, if any.
  Status direct_status();
  bool direct_reads_disabled() const { return direct_reads_disabled_; }

 private:
  static constexpr std::size_t kMaxReaders = 2;

  // The caller holds `mutex_`.
  void disable_direct_reads(const Error& reason);

  // Separate from `mutex_`, so that no transfer waits while cuFile starts.
  std::mutex host_mutex_;
  std::unique_ptr<gpu::HostAccess> host_;

  std::mutex mutex_;  // Guards all below.
  std::vector<std::unique_ptr<gpu::DirectReader>> idle_readers_;
  std::size_t busy_readers_ = 0;
  Status direct_status_;
  std::atomic<bool> direct_reads_disabled_ = false;
};

}  // namespace tiffin::client
