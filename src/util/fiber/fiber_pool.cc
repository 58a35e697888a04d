#include "util/fiber/fiber_pool.h"

#include <algorithm>
#include <deque>

#include "util/fiber/fiber_thread.h"
#include "util/thread.h"

namespace tiffin {
namespace {

class FiberPool {
 public:
  // Never destroyed: its threads outlive main.
  static FiberPool& get() {
    static auto* const pools = new PerProcess<FiberPool>;
    return pools->get();
  }

  Status spawn(std::function<void()> body, bool is_work) {
    Worker& worker = is_work ? least_loaded() : workers_[next_++ % workers_.size()];
    const auto end = [this, &worker, is_work] {
      worker.load -= is_work ? 1 : 0;
      --fibers_;
    };
    worker.load += is_work ? 1 : 0;
    Status started;
    if (++fibers_ > kMaxFibers) {
      started = fail(Code::kUnavailable, "{} requests are in progress; check the other nodes",
                     kMaxFibers);
    } else {
      started = worker.add([body = std::move(body), end]() mutable {
        std::exchange(body, nullptr)();
        end();
      });
    }
    if (!started.ok()) end();
    return started;
  }

  // Returns false without running `work` if the caller's thread is not a good place for it.
  bool run_here(const std::function<void()>& work) {
    auto* const own = static_cast<Worker*>(FiberThread::current());
    if (own == nullptr || own->load > least_loaded().load) return false;
    ++own->load;
    work();
    --own->load;
    return true;
  }

 private:
  struct Worker : FiberThread {
    Worker() : FiberThread(spawn_fiber) {}
    std::atomic<std::size_t> load = 0;
  };

  Worker& least_loaded() {
    return *std::ranges::min_element(workers_, {},
                                     [](const Worker& worker) { return worker.load.load(); });
  }

  std::deque<Worker> workers_{std::clamp(usable_cores(), 2U, kMaxFiberThreads)};
  std::atomic<std::size_t> next_ = 0;
  std::atomic<std::size_t> fibers_ = 0;
};

// A substitute Env runs all code on fibers of its own.
Status spawn_anywhere(std::function<void()> body, bool is_work) {
  if (Env::substitute() != nullptr) return Fiber::current()->spawn(std::move(body));
  return FiberPool::get().spawn(std::move(body), is_work);
}

}  // namespace

Status spawn_fiber(std::function<void()> body) { return spawn_anywhere(std::move(body), true); }

Status spawn_idle_fiber(std::function<void()> body) {
  return spawn_anywhere(std::move(body), false);
}

void run_on_fiber(const std::function<void()>& work) {
  if (Env::substitute() != nullptr) return work();
  if (FiberPool::get().run_here(work)) return;
  std::mutex mutex;
  ConditionVariable returned;
  bool has_returned = false;
  const Status started = spawn_fiber([&] {
    work();
    const std::scoped_lock lock(mutex);
    has_returned = true;
    returned.notify_one();
  });
  if (!started.ok()) return work();
  std::unique_lock lock(mutex);
  returned.wait(lock, [&] { return has_returned; });
}

}  // namespace tiffin
