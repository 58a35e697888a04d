// Implements JobHandle, which runs a call on a thread pool.
#include "tiffin/job.h"

#include <mutex>

#include "tiffin/types.h"
#include "util/blocking.h"
#include "util/fd.h"
#include "util/thread_pool.h"

namespace tiffin {
namespace {

static_assert(kMaxJobsInFlight == ThreadPool::kMaxTasks);

Error inherited_job() {
  return invalid("the job belongs to the parent process; submit it again in this one");
}

}  // namespace

struct JobHandle::State {
  const ProcessStamp& stamp() const { return stamp_at_start; }

  void run() {
    // What the body captured is destroyed before the job counts as done.
    std::exchange(body, nullptr)(stop.get_token());
    const std::scoped_lock lock(mutex);
    done = true;
    if (event_fd.fd().valid()) event_fd.notify();
    ended.notify_all();
  }

  ProcessStamp stamp_at_start;
  std::function<void(std::stop_token)> body;
  std::stop_source stop;
  std::mutex mutex;  // Guards all below.
  ConditionVariable ended;
  bool done = false;
  EventFd event_fd;
};

Result<JobHandle> JobHandle::start(std::function<void(std::stop_token)> body,
                                   std::chrono::nanoseconds timeout) {
  static auto* const pool = new PerProcess<ThreadPool>;
  std::shared_ptr<State> state = make_fork_safe_shared(std::make_unique<State>());
  state->body = std::move(body);
  TIFFIN_TRY(pool->get().run([state] { state->run(); }, timeout));
  return JobHandle(std::move(state));
}

JobHandle& JobHandle::operator=(JobHandle&& other) noexcept {
  std::swap(state_, other.state_);
  return *this;
}

JobHandle::~JobHandle() {
  if (state_) cancel();
}

bool JobHandle::wait_for(std::chrono::nanoseconds timeout) const {
  if (state_->stamp_at_start.is_inherited()) return true;
  std::unique_lock lock(state_->mutex);
  if (state_->done || timeout.count() <= 0) return state_->done;
  return state_->ended.wait_for(lock, std::min<std::chrono::nanoseconds>(timeout, kMaxTimeout),
                                [&] { return state_->done; });
}

Result<int> JobHandle::descriptor() const {
  if (state_->stamp_at_start.is_inherited()) return inherited_job();
  const std::scoped_lock lock(state_->mutex);
  if (!state_->event_fd.fd().valid()) {
    TIFFIN_LET(event_fd, EventFd::create());
    state_->event_fd = std::move(event_fd);
    if (state_->done) state_->event_fd.notify();
  }
  return state_->event_fd.fd().get();
}

void JobHandle::cancel() const {
  if (done()) return;
  state_->stop.request_stop();
  static_cast<void>(join());
}

Status JobHandle::join() const {
  if (state_->stamp_at_start.is_inherited()) return inherited_job();
  std::unique_lock lock(state_->mutex);
  state_->ended.wait(lock, [&] { return state_->done; });
  return {};
}

}  // namespace tiffin
