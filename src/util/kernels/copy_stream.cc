#include "util/kernels/copy_stream.h"

#include <algorithm>

#include "util/kernels/non_temporal.h"
#include "util/thread_pool.h"

namespace tiffin::kernels {

void CopyStream::run(unsigned threads, std::uint64_t bytes,
                     const std::function<void(CopyStream&)>& produce) {
  CopyStream stream(helpers_for(threads, bytes), bytes >= kMinNonTemporalBytes);
  run_with_helpers(
      stream.helpers_, [&] { stream.help(); },
      [&] {
        produce(stream);
        const Lock lock(stream.mutex_);
        stream.is_closed_ = true;
        stream.appended_.notify_all();
      });
}

void CopyStream::append(const CopyPlan& plan) {
  Lock lock(mutex_);
  entries_.push_back({&plan});
  waiting_slices_ += plan.slice_count();
  lock.unlock();
  appended_.notify_all();
}

bool CopyStream::copy_spare_slice() {
  Lock lock(mutex_);
  if (waiting_slices_ <= helpers_) return false;
  copy_next_slice(lock);
  return true;
}

std::size_t CopyStream::finished_plans() {
  const Lock lock(mutex_);
  return finished_plans_;
}

bool CopyStream::finish() {
  // A helper's slice ends sooner than a sleeping caller could be woken.
  constexpr std::chrono::microseconds kSpinTime{30};
  Lock lock(mutex_);
  if (entries_.empty()) return true;
  if (waiting_slices_ > 0) {
    copy_next_slice(lock);
    return false;
  }
  for (const Time until = Clock::now() + kSpinTime; !entries_.empty() && Clock::now() < until;) {
    lock.unlock();
    yield();
    lock.lock();
  }
  slice_finished_.wait(lock, [&] { return entries_.empty(); });
  return true;
}

void CopyStream::help() {
  Lock lock(mutex_);
  while (true) {
    appended_.wait(lock, [&] { return is_closed_ || waiting_slices_ > 0; });
    if (is_closed_) return;
    copy_next_slice(lock);
  }
}

void CopyStream::copy_next_slice(Lock& lock) {
  Entry& entry = *std::ranges::find_if(
      entries_, [](const Entry& each) { return each.begun < each.plan->slice_count(); });
  const std::size_t slice = entry.begun++;
  --waiting_slices_;
  lock.unlock();
  entry.plan->run_slice(slice, is_non_temporal_);
  fence_non_temporal();
  lock.lock();
  ++entry.finished;
  while (!entries_.empty() && entries_.front().finished == entries_.front().plan->slice_count()) {
    entries_.pop_front();
    ++finished_plans_;
  }
  if (entries_.empty()) slice_finished_.notify_one();
}

}  // namespace tiffin::kernels
