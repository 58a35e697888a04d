#include "client/gpu_resources.h"

#include <algorithm>

#include "util/log.h"

namespace tiffin::client {

Result<gpu::HostAccess*> GpuResources::prepare(const gpu::Device& device,
                                               const std::shared_ptr<const Mapping>& arena) {
  const std::scoped_lock lock(host_mutex_);
  if (host_) return host_.get();
  auto host = std::make_unique<gpu::HostAccess>();
  TIFFIN_LET(settings, gpu::Settings::from_environment());
  TIFFIN_LET(ring, gpu::StagingRing::create(device.context()));
  host->settings = settings;
  host->ring = std::move(ring);
  if (arena) {
    TIFFIN_LET(registration, gpu::ArenaRegistration::start(device.context(), arena, settings));
    host->arena = std::move(registration);
  }
  host_ = std::move(host);
  return host_.get();
}

GpuStats GpuResources::stats() {
  const std::scoped_lock lock(host_mutex_);
  if (!host_ || !host_->arena) return {};
  const Status status = host_->arena->status();
  return {host_->arena->registered_bytes(), host_->staged_arena_bytes,
          host_->arena->page_table_bytes(), status.ok() ? "" : status.error().message};
}

std::unique_ptr<gpu::DirectReader> GpuResources::acquire_reader(gpu::Device& device) {
  const std::scoped_lock lock(mutex_);
  if (!direct_status_.ok() || busy_readers_ >= kMaxReaders) return nullptr;
  const auto idle = std::ranges::find(idle_readers_, &device,
                                      [](const auto& reader) { return &reader->device(); });
  std::unique_ptr<gpu::DirectReader> reader;
  if (idle != idle_readers_.end()) {
    reader = std::move(*idle);
    idle_readers_.erase(idle);
  } else if (auto opened = gpu::DirectReader::open(device); opened.ok()) {
    reader = std::move(*opened);
  } else {
    disable_direct_reads(opened.error());
    return nullptr;
  }
  ++busy_readers_;
  return reader;
}

void GpuResources::release_reader(std::unique_ptr<gpu::DirectReader> reader,
                                  const Status& outcome) {
  const std::scoped_lock lock(mutex_);
  --busy_readers_;
  if (outcome.ok()) {
    idle_readers_.push_back(std::move(reader));
  } else {
    disable_direct_reads(outcome.error());
  }
}

void GpuResources::disable_direct_reads(const Error& reason) {
  direct_status_ = reason;
  if (direct_reads_disabled_.exchange(true)) return;
  log_warning("GPUDirect Storage is not used, so values on disk go through the node's memory: {}",
              reason.message);
}

Status GpuResources::direct_status() {
  const std::scoped_lock lock(mutex_);
  return direct_status_;
}

}  // namespace tiffin::client
