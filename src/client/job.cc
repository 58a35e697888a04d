#include "tiffin/job.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/fd.h"
#include "base/thread.h"
#include "tiffin/types.h"

namespace tiffin {
namespace {

// Every job has a thread at once. In a queue, a job could miss its deadline behind jobs that wait,
// or be the very put that they wait for.
class Workers {
 public:
  Status run(std::function<void()> task, std::chrono::nanoseconds patience) {
    std::unique_lock lock(mutex_);
    if (!ended_.wait_for(lock, patience, [&] { return in_flight_ < kMaxJobsInFlight; })) {
      return fail(Code::kTimeout, "{} jobs are in flight and none ended in time; submit fewer",
                  kMaxJobsInFlight);
    }
    if (threads_ == in_flight_) {
      TIFFIN_LET(thread, start_thread("tiffin-job", [this] { work(); }));
      thread.detach();
      ++threads_;
    }
    ++in_flight_;
    handed_over_.push_back(std::move(task));
    arrived_.notify_one();
    return {};
  }

 private:
  void work() {
    constexpr std::chrono::seconds kIdleLife{10};
    std::unique_lock lock(mutex_);
    while (arrived_.wait_for(lock, kIdleLife, [&] { return !handed_over_.empty(); })) {
      std::function<void()> task = std::move(handed_over_.front());
      handed_over_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      --in_flight_;
      ended_.notify_one();
    }
    --threads_;
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable ended_;
  std::deque<std::function<void()>> handed_over_;
  std::size_t threads_ = 0;
  std::size_t in_flight_ = 0;
};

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
  // Never destroyed: its threads may outlive main.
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
