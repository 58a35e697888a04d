#include "client/gpu/staging_ring.h"

namespace tiffin::gpu {

StagingRing::Buffer& StagingRing::Buffer::operator=(Buffer&& other) noexcept {
  std::swap(ring_, other.ring_);
  std::swap(slot_, other.slot_);
  return *this;
}

StagingRing::Buffer::~Buffer() {
  if (!slot_.memory) return;
  const std::scoped_lock lock(ring_->mutex_);
  ring_->free_.push_back(std::move(slot_));
  ring_->changed_.notify_all();
}

void StagingRing::Buffer::set_last_use(CopyQueue& queue, CopyQueue::Sequence sequence) {
  slot_.queue = &queue;
  slot_.sequence = sequence;
}

Status StagingRing::Buffer::wait() const {
  return slot_.queue != nullptr ? slot_.queue->wait(slot_.sequence) : Status();
}

Result<std::unique_ptr<StagingRing>> StagingRing::create(const Context& context) {
  auto ring = std::make_unique<StagingRing>();
  while (ring->free_.size() < kBuffers) {
    TIFFIN_LET(memory, context.allocate_pinned(kBufferBytes));
    ring->free_.push_back({memory});
  }
  return ring;
}

Result<StagingRing::Buffer> StagingRing::acquire(const InterruptCheck& check_interrupt) {
  constexpr std::chrono::milliseconds kCheckInterval{10};
  std::unique_lock lock(mutex_);
  const auto place = waiters_.emplace(waiters_.end());
  const auto is_first_and_free = [&] { return place == waiters_.begin() && !free_.empty(); };
  Status status;
  while (status.ok() && !changed_.wait_for(lock, kCheckInterval, is_first_and_free)) {
    lock.unlock();
    status = check_interrupt();
    lock.lock();
  }
  waiters_.erase(place);
  changed_.notify_all();
  TIFFIN_TRY(status);
  return acquire_front(lock);
}

Result<StagingRing::Buffer> StagingRing::acquire_next(const std::function<Status()>& release_held,
                                                      const InterruptCheck& check_interrupt) {
  std::unique_lock lock(mutex_);
  if (waiters_.empty() && !free_.empty()) return acquire_front(lock);
  lock.unlock();
  TIFFIN_TRY(release_held());
  return acquire(check_interrupt);
}

Result<StagingRing::Buffer> StagingRing::acquire_front(std::unique_lock<std::mutex>& lock) {
  Slot slot = std::move(free_.front());
  free_.pop_front();
  lock.unlock();
  Buffer buffer(*this, std::move(slot));
  const Status ended = buffer.wait();
  // One GPU's failure must not fail later calls that use the buffer with another GPU.
  buffer.forget_last_use();
  TIFFIN_TRY(ended);
  return buffer;
}

}  // namespace tiffin::gpu
