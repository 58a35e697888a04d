#include "client/gpu_link.h"

#include <algorithm>

namespace tiffin::client {

std::unique_ptr<gpu::DirectReader> GpuLink::take_reader(gpu::Device& device) {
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
    direct_status_ = opened.error();
    return nullptr;
  }
  ++busy_readers_;
  return reader;
}

void GpuLink::put_back(std::unique_ptr<gpu::DirectReader> reader, const Status& outcome) {
  const std::scoped_lock lock(mutex_);
  --busy_readers_;
  if (outcome.ok()) {
    idle_readers_.push_back(std::move(reader));
  } else {
    direct_status_ = outcome;
  }
}

Status GpuLink::direct_status() {
  const std::scoped_lock lock(mutex_);
  return direct_status_;
}

}  // namespace tiffin::client
