// Implements JobHandle, which runs a call on a thread pool.
#include "tiffin/job.h"

#include <condition_variable>
#include <mutex>

#include "tiffin/types.h"
#include "util/fd.h"
#include "util/workers.h"

namespace tiffin {
namespace {

static_assert(kMaxJobsInFlight == Workers::kMaxTasks);

Error inherited_job() {
  return invalid("the job belongs to the parent process; submit it again in this one");
}

}  // namespace

struct JobHandle::State {
  const ProcessStamp& stamp() const { return made_by; }

  void run() {
    // What the body captured is destroyed before the job counts as done.
    std::exchange(body, nullptr)(stop.get_token());
    const std::scoped_lock lock(mutex);
    done = true;
    if (bell.fd().valid()) bell.ring();
    ended.notify_all();
  }

  ProcessStamp made_by;
  std::function<void(std::stop_token)> body;
  std::stop_source stop;
  std::mutex mutex;  // Guards all below.
  std::condition_variable ended;
  bool done = false;
  Bell bell;
};

Result<JobHandle> JobHandle::start(std::function<void(std::stop_token)> body,
                                   std::chrono::nanoseconds patience) {
  static auto* const workers = new PerProcess<Workers>;
  std::shared_ptr<State> state = share_within_process(std::make_unique<State>());
  state->body = std::move(body);
  TIFFIN_TRY(workers->get().run([state] { state->run(); }, patience));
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
  if (state_->made_by.inherited()) return true;
  std::unique_lock lock(state_->mutex);
  if (state_->done || timeout.count() <= 0) return state_->done;
  return state_->ended.wait_for(lock, std::min<std::chrono::nanoseconds>(timeout, kMaxTimeout),
                                [&] { return state_->done; });
}

Result<int> JobHandle::descriptor() const {
  if (state_->made_by.inherited()) return inherited_job();
  const std::scoped_lock lock(state_->mutex);
  if (!state_->bell.fd().valid()) {
    TIFFIN_LET(bell, Bell::create());
    state_->bell = std::move(bell);
    if (state_->done) state_->bell.ring();
  }
  return state_->bell.fd().get();
}

void JobHandle::cancel() const {
  if (done()) return;
  state_->stop.request_stop();
  static_cast<void>(join());
}

Status JobHandle::join() const {
  if (state_->made_by.inherited()) return inherited_job();
  std::unique_lock lock(state_->mutex);
  state_->ended.wait(lock, [&] { return state_->done; });
  return {};
}

}  // namespace tiffin
