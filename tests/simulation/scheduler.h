// Runs simulated processes on one thread, in simulated time. Each of their threads is a fiber, and
// the seed decides the order in which they run.
#pragma once

#include <fmt/format.h>

#include <deque>
#include <queue>
#include <string>

#include "random.h"
#include "util/blocking.h"
#include "util/fiber/coroutine.h"

namespace tiffin::simulation {

class Scheduler;
class Process;

// One boot of a host: its clocks, and the processes that share its descriptors.
struct Machine {
  Time to_local(Time time) const;
  Time to_true(Time local) const;

  Duration clock_offset{};
  std::int64_t drift_per_1024 = 0;
  Duration wall_clock_offset{};
  // The fibers that wait for real descriptors: Unix sockets, eventfds and epolls. Only this
  // machine's fibers can make those ready, so polling them after such a fiber ran is deterministic.
  std::vector<class SimulatedThread*> polling;
  bool has_run = false;
};

class SimulatedThread final : public Fiber {
 public:
  explicit SimulatedThread(std::byte* stack) : coroutine_(stack) {}
  static SimulatedThread& current() { return static_cast<SimulatedThread&>(*Fiber::current()); }

  Process& process() const { return *process_; }
  // These two take true time, not the machine's.
  void park_until(Time time);
  // Ends the present park by `time`.
  void wake_at(Time time);

  void park(Time deadline) override;
  void unpark() override;
  void yield() override;
  int poll(std::span<pollfd> watched, Time deadline) override;
  Status spawn(std::function<void()> body) override;

 private:
  friend class Scheduler;

  Coroutine coroutine_;
  Process* process_ = nullptr;
  std::uint64_t park_count_ = 0;  // Tells a timer of this park from an earlier one's.
  bool is_parked_ = false;
  bool is_unparked_ = false;
  std::span<pollfd> watched_;
};

class Process final : public Env {
 public:
  Process(Scheduler& scheduler, Machine& machine, std::string name, transport::Network* network)
      : scheduler(scheduler), machine(machine), name(std::move(name)), network_(network) {}

  // Its threads never run again, and nothing is destroyed.
  void kill() { is_dead = true; }
  // Counts one step: a disk operation, a send or a lock. `trigger` may stop the process here.
  void step();

  Time now() override;
  std::chrono::system_clock::time_point wall_time() override;
  std::uint64_t random() override;
  void start_thread(const char* name, std::function<void()> body) override;
  transport::Network& network() override { return *network_; }
  void allow_preemption() override;

  Scheduler& scheduler;
  Machine& machine;
  const std::string name;
  bool is_dead = false;
  Time paused_until;
  // Called after that many more steps.
  std::function<void()> trigger;
  std::size_t steps_to_trigger = 0;

 private:
  transport::Network* network_;
};

// Never destroy one that has run: killed threads still own what is on their stacks.
class Scheduler {
 public:
  static constexpr Time kStart{1000h};

  explicit Scheduler(std::uint64_t seed) : random(seed) {}

  // True time.
  Time now() const { return now_; }
  // Runs `main` as a process of its own, and everything else until `main` returns.
  void run(std::function<void()> main);
  // `callback` runs outside any process, and must not wait.
  void at(Time time, std::function<void()> callback);
  // Waits in true time.
  void sleep_until(Time time);
  void sleep_for(Duration time) { sleep_until(now_ + time); }

  // Prints an event if `is_verbose`.
  template <class... Args>
  void trace(fmt::format_string<Args...> format, Args&&... args) {
    if (is_verbose) print(fmt::format(format, std::forward<Args>(args)...));
  }
  // Adds to the fingerprint, a hash of the whole run that shows whether a replay is exact.
  void record(std::uint64_t fact) { fingerprint_ = (fingerprint_ ^ fact) * 0x100'0000'01b3; }
  std::uint64_t fingerprint() const { return fingerprint_; }

  Random random;
  bool is_verbose = false;
  // One in this many locks first lets other threads run, for up to `max_preemption`.
  std::size_t preemption_odds = SIZE_MAX;
  Duration max_preemption = 100us;

 private:
  friend class Process;
  friend class SimulatedThread;

  struct Timer {
    bool operator>(const Timer& other) const {
      return std::pair(time, sequence) > std::pair(other.time, other.sequence);
    }

    Time time;
    std::uint64_t sequence;
    SimulatedThread* thread;  // Null for a callback.
    std::uint64_t argument;   // The thread's park count, or the callback's index.
  };

  void start(Process& process, std::function<void()> body);
  void make_runnable(SimulatedThread& thread);
  void resume(SimulatedThread& thread);
  void fire_next_timer();
  void poll_machines();
  void print(std::string_view line) const;

  Time now_ = kStart;
  std::uint64_t fingerprint_ = 0;
  std::uint64_t last_sequence_ = 0;
  std::vector<SimulatedThread*> runnable_;
  std::priority_queue<Timer, std::vector<Timer>, std::greater<>> timers_;
  std::deque<std::function<void()>> callbacks_;
  std::vector<Machine*> machines_that_ran_;
  std::deque<SimulatedThread> threads_;
  std::vector<SimulatedThread*> idle_threads_;
  std::span<std::byte> unused_stacks_;
};

// Seconds since the start, for messages.
inline double seconds_of(Time time) {
  return std::chrono::duration<double>(time - Scheduler::kStart).count();
}

}  // namespace tiffin::simulation
