#include "util/fiber/fiber_thread.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "util/thread.h"

namespace tiffin {

class FiberThread::ThreadFiber final : public Fiber {
 public:
  ThreadFiber(FiberThread& thread, std::unique_ptr<Coroutine> coroutine)
      : thread_(thread), coroutine_(std::move(coroutine)) {}

  Coroutine& coroutine() { return *coroutine_; }

  void park(Time deadline) override {
    {
      const std::scoped_lock lock(thread_.mutex_);
      if (std::exchange(is_unparked_, false)) return;
      is_parked_ = true;
    }
    if (deadline == Time::max()) return coroutine_->suspend();
    const auto timer = thread_.timers_.emplace(deadline, this);
    coroutine_->suspend();
    thread_.timers_.erase(timer);
  }

  void unpark() override {
    const std::scoped_lock lock(thread_.mutex_);
    if (!make_runnable()) is_unparked_ = true;
  }

  // Requires the thread's mutex. Returns false if the fiber is not parked.
  bool make_runnable() {
    if (!std::exchange(is_parked_, false)) return false;
    thread_.enqueue(this);
    return true;
  }

  void yield() override {
    {
      const std::scoped_lock lock(thread_.mutex_);
      thread_.enqueue(this);
    }
    coroutine_->suspend();
  }

  int poll(std::span<pollfd> watched, Time deadline) override {
    bool is_watching = Clock::now() < deadline;
    for (pollfd& request : watched) {
      request.revents = 0;
      if (request.fd >= 0) is_watching = is_watching && watch(request);
    }
    // If epoll has refused a descriptor, the caller's retries poll it at this interval.
    constexpr std::chrono::milliseconds kRetryInterval{1};
    if (Clock::now() < deadline) park(is_watching ? deadline : Clock::now() + kRetryInterval);
    for (const pollfd& request : watched) thread_.watches_.erase(request.fd);
    if (!is_watching) return ::poll(watched.data(), watched.size(), 0);
    return static_cast<int>(
        std::ranges::count_if(watched, [](const pollfd& request) { return request.revents != 0; }));
  }

  Status spawn(std::function<void()> body) override { return thread_.spawn_(std::move(body)); }

 private:
  // The descriptor stays in the epoll set afterwards, disarmed, so a wait costs one system call.
  bool watch(pollfd& request) {
    epoll_event event{static_cast<std::uint16_t>(request.events) | EPOLLONESHOT,
                      {.fd = request.fd}};
    const auto control = [&](int operation) {
      return ::epoll_ctl(thread_.epoll_.get(), operation, request.fd, &event) == 0;
    };
    thread_.watches_[request.fd] = {this, &request};
    return control(EPOLL_CTL_MOD) || (errno == ENOENT && control(EPOLL_CTL_ADD));
  }

  FiberThread& thread_;
  std::unique_ptr<Coroutine> coroutine_;
  bool is_parked_ = false;
  bool is_unparked_ = false;
};

Status FiberThread::add(std::function<void()> body) {
  const std::scoped_lock lock(mutex_);
  if (!epoll_.valid()) TIFFIN_TRY(start());
  if (idle_.empty()) {
    TIFFIN_LET(coroutine, Coroutine::create());
    idle_.push_back(new ThreadFiber(*this, std::move(coroutine)));
  }
  ThreadFiber* const fiber = idle_.back();
  idle_.pop_back();
  fiber->coroutine().assign(std::move(body));
  enqueue(fiber);
  return {};
}

// The thread first takes the mutex, so it sees the descriptors that are assigned here.
Status FiberThread::start() {
  TIFFIN_LET(epoll, Fd::open("create an epoll", [] { return ::epoll_create1(EPOLL_CLOEXEC); }));
  TIFFIN_LET(wakeup, EventFd::create());
  epoll_event event{EPOLLIN | EPOLLET, {.fd = wakeup.fd().get()}};
  if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, event.data.fd, &event) != 0)
    return errno_error("watch an eventfd");
  TIFFIN_LET(thread, start_thread("tiffin-fibers", [this] { run(); }));
  thread.detach();
  epoll_ = std::move(epoll);
  wakeup_ = std::move(wakeup);
  return {};
}

void FiberThread::enqueue(ThreadFiber* fiber) {
  runnable_.push_back(fiber);
  if (std::exchange(is_sleeping_, false)) wakeup_.notify();
}

// Events are collected between rounds, so a fiber that yields lets in those that they wake.
void FiberThread::run() {
  current_ = this;
  for (std::vector<ThreadFiber*> round;; round.clear()) {
    {
      const std::scoped_lock lock(mutex_);
      round.swap(runnable_);
    }
    for (ThreadFiber* const fiber : round) resume(fiber);
    wait_for_events();
  }
}

void FiberThread::resume(ThreadFiber* fiber) {
  Fiber::set_current(fiber);
  fiber->coroutine().resume();
  Fiber::set_current(nullptr);
  if (!fiber->coroutine().is_idle()) return;
  std::unique_lock lock(mutex_);
  if (idle_.size() < kMaxIdleFibers) return idle_.push_back(fiber);
  lock.unlock();
  delete fiber;
}

void FiberThread::wait_for_events() {
  std::unique_lock lock(mutex_);
  is_sleeping_ = runnable_.empty();
  const int timeout =
      is_sleeping_ ? poll_timeout(timers_.empty() ? Time::max() : timers_.begin()->first) : 0;
  lock.unlock();
  std::array<epoll_event, 64> events;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), timeout);

  lock.lock();
  is_sleeping_ = false;
  for (const epoll_event& event :
       std::span(events).first(static_cast<std::size_t>(std::max(count, 0)))) {
    const auto watch = watches_.find(int{event.data.fd});
    if (watch == watches_.end()) continue;
    watch->second.request->revents = static_cast<short>(event.events);
    watch->second.fiber->make_runnable();
  }
  const Time now = Clock::now();
  for (auto timer = timers_.begin(); timer != timers_.end() && timer->first <= now; ++timer)
    timer->second->make_runnable();
}

}  // namespace tiffin
