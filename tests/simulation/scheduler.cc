#include "scheduler.h"

#include <sys/mman.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tiffin::simulation {

Time Machine::to_local(Time time) const {
  const Duration elapsed = time - Scheduler::kStart;
  return time + clock_offset + (elapsed * drift_per_1024 / 1024);
}

// Rounds up, so that the local clock has reached `local` by then.
Time Machine::to_true(Time local) const {
  if (local > Scheduler::kStart + clock_offset + 100h) return Time::max();
  if (local < Scheduler::kStart + clock_offset) return Scheduler::kStart;
  const Duration elapsed = local - clock_offset - Scheduler::kStart;
  return Scheduler::kStart + (elapsed * 1024 / (1024 + drift_per_1024)) + 2ns;
}

void SimulatedThread::park_until(Time time) {
  if (std::exchange(is_unparked_, false)) return;
  is_parked_ = true;
  wake_at(time);
  coroutine_.suspend();
}

void SimulatedThread::wake_at(Time time) {
  Scheduler& scheduler = process_->scheduler;
  if (time != Time::max())
    scheduler.timers_.push({time, ++scheduler.last_sequence_, this, park_count_});
}

void SimulatedThread::park(Time deadline) { park_until(process_->machine.to_true(deadline)); }

void SimulatedThread::unpark() {
  if (is_parked_) return process_->scheduler.make_runnable(*this);
  is_unparked_ = true;
}

// Time must pass, or a thread that spins until a deadline would never reach it.
void SimulatedThread::yield() { process_->scheduler.sleep_for(100us); }

int SimulatedThread::poll(std::span<pollfd> watched, Time deadline) {
  for (pollfd& request : watched) request.revents = 0;
  if (process_->now() >= deadline) return ::poll(watched.data(), watched.size(), 0);
  watched_ = watched;
  process_->machine.polling.push_back(this);
  park(deadline);
  std::erase(process_->machine.polling, this);
  return static_cast<int>(
      std::ranges::count_if(watched, [](const pollfd& request) { return request.revents != 0; }));
}

Status SimulatedThread::spawn(std::function<void()> body) {
  process_->scheduler.start(*process_, std::move(body));
  return {};
}

void Process::step() {
  if (!trigger || --steps_to_trigger > 0) return;
  std::exchange(trigger, nullptr)();
  scheduler.sleep_for(1ns);
}

Time Process::now() { return machine.to_local(scheduler.now()); }

std::chrono::system_clock::time_point Process::wall_time() {
  constexpr std::chrono::sys_days kDate = std::chrono::year(2027) / 1 / 1;
  return kDate + (now() - Scheduler::kStart - machine.clock_offset) + machine.wall_clock_offset;
}

std::uint64_t Process::random() { return scheduler.random.next(); }

void Process::start_thread(const char* /*name*/, std::function<void()> body) {
  scheduler.start(*this, std::move(body));
}

void Process::allow_preemption() {
  step();
  if (scheduler.random.one_in(scheduler.preemption_odds))
    scheduler.sleep_for(scheduler.random.between(1ns, scheduler.max_preemption));
}

void Scheduler::run(std::function<void()> main) {
  bool has_returned = false;
  start(*new Process(*this, *new Machine, "main", nullptr), [&] {
    main();
    has_returned = true;
  });
  while (!has_returned) {
    if (runnable_.empty()) poll_machines();
    while (runnable_.empty() || (!timers_.empty() && timers_.top().time <= now_)) fire_next_timer();
    std::swap(random.pick(runnable_), runnable_.back());
    SimulatedThread& thread = *runnable_.back();
    runnable_.pop_back();
    resume(thread);
  }
}

void Scheduler::at(Time time, std::function<void()> callback) {
  timers_.push({time, ++last_sequence_, nullptr, callbacks_.size()});
  callbacks_.push_back(std::move(callback));
}

// A wake-up that arrives meanwhile is meant for an outer wait, and is kept for it.
void Scheduler::sleep_until(Time time) {
  SimulatedThread& thread = SimulatedThread::current();
  bool was_unparked = false;
  while (now_ < time) {
    thread.park_until(time);
    was_unparked = was_unparked || now_ < time;
  }
  thread.is_unparked_ = thread.is_unparked_ || was_unparked;
}

// The stacks have no guard pages, because 256 nodes would exceed the kernel's limit on mappings.
void Scheduler::start(Process& process, std::function<void()> body) {
  if (idle_threads_.empty()) {
    if (unused_stacks_.empty()) {
      constexpr std::size_t kBytes = 256 * Coroutine::kStackBytes;
      void* const pages = ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (pages == MAP_FAILED) throw std::bad_alloc();
      ::madvise(pages, kBytes, MADV_NOHUGEPAGE);
      unused_stacks_ = {static_cast<std::byte*>(pages), kBytes};
    }
    idle_threads_.push_back(&threads_.emplace_back(unused_stacks_.data()));
    unused_stacks_ = unused_stacks_.subspan(Coroutine::kStackBytes);
  }
  SimulatedThread& thread = *idle_threads_.back();
  idle_threads_.pop_back();
  thread.process_ = &process;
  thread.is_unparked_ = false;
  thread.coroutine_.assign(std::move(body));
  runnable_.push_back(&thread);
}

void Scheduler::make_runnable(SimulatedThread& thread) {
  thread.is_parked_ = false;
  ++thread.park_count_;
  runnable_.push_back(&thread);
}

void Scheduler::resume(SimulatedThread& thread) {
  Process& process = *thread.process_;
  if (process.is_dead) return;
  if (now_ < process.paused_until)
    return at(process.paused_until, [this, &thread] { runnable_.push_back(&thread); });
  now_ += 200ns;
  record(static_cast<std::uint64_t>(now_.time_since_epoch().count()));
  if (!std::exchange(process.machine.has_run, true)) machines_that_ran_.push_back(&process.machine);
  Env::set_substitute(&process);
  Fiber::set_current(&thread);
  thread.coroutine_.resume();
  Fiber::set_current(nullptr);
  Env::set_substitute(nullptr);
  if (thread.coroutine_.is_idle()) idle_threads_.push_back(&thread);
}

void Scheduler::fire_next_timer() {
  if (timers_.empty()) throw std::logic_error("every thread waits forever");
  const Timer timer = timers_.top();
  timers_.pop();
  if (timer.thread != nullptr &&
      (!timer.thread->is_parked_ || timer.argument != timer.thread->park_count_))
    return;
  now_ = std::max(now_, timer.time);
  if (timer.thread != nullptr) return make_runnable(*timer.thread);
  std::exchange(callbacks_[timer.argument], nullptr)();
}

void Scheduler::poll_machines() {
  std::vector<pollfd> all;
  for (Machine* const machine : machines_that_ran_) {
    machine->has_run = false;
    std::erase_if(machine->polling,
                  [](const SimulatedThread* thread) { return thread->process_->is_dead; });
    all.clear();
    for (const SimulatedThread* const thread : machine->polling)
      all.insert(all.end(), thread->watched_.begin(), thread->watched_.end());
    if (all.empty() || ::poll(all.data(), all.size(), 0) <= 0) continue;
    auto result = all.begin();
    for (SimulatedThread* const thread : machine->polling) {
      for (pollfd& request : thread->watched_) {
        request = *result++;
        if (request.revents != 0 && thread->is_parked_) make_runnable(*thread);
      }
    }
  }
  machines_that_ran_.clear();
}

void Scheduler::print(std::string_view line) const {
  const bool is_in_process = Fiber::current() != nullptr;
  fmt::print("{:10.6f} {:<9} {}\n", seconds_of(now_),
             is_in_process ? SimulatedThread::current().process().name : "", line);
  static_cast<void>(std::fflush(stdout));
}

}  // namespace tiffin::simulation
