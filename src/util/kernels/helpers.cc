#include "util/kernels/helpers.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "util/clock.h"
#include "util/fork.h"
#include "util/thread.h"

namespace tiffin::kernels {
namespace {

// A helper's last slice ends sooner than a sleeping caller could be woken.
constexpr std::chrono::microseconds kSpinForHelpers{50};

class Pool {
 public:
  void run(unsigned helpers, const std::function<void()>& work) {
    Offer offer{&work, helpers};
    {
      const std::scoped_lock lock(mutex_);
      grow_to(helpers);
      offers_.push_back(&offer);
    }
    for (unsigned woken = 0; woken < helpers; ++woken) offered_.notify_one();
    work();

    std::unique_lock lock(mutex_);
    std::erase(offers_, &offer);
    lock.unlock();
    const Time until = Clock::now() + kSpinForHelpers;
    while (offer.active > 0 && Clock::now() < until) std::this_thread::yield();
    lock.lock();
    left_.wait(lock, [&] { return offer.active == 0; });
  }

 private:
  struct Offer {
    const std::function<void()>* work;
    unsigned places;
    std::atomic<unsigned> active = 0;
  };

  // Without more threads the work is only slower, so a refusal is no error.
  void grow_to(unsigned wanted) {
    for (; threads_ < wanted; ++threads_) {
      Result<std::thread> thread = start_thread("tiffin-copy", [this] { help(); });
      if (!thread.ok()) return;
      thread->detach();
    }
  }

  [[noreturn]] void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      offered_.wait(lock, [&] { return !offers_.empty(); });
      Offer& offer = *offers_.front();
      if (--offer.places == 0) offers_.erase(offers_.begin());
      ++offer.active;
      lock.unlock();
      (*offer.work)();
      lock.lock();
      --offer.active;
      left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable left_;
  std::vector<Offer*> offers_;
  unsigned threads_ = 0;
};

}  // namespace

void run_with_helpers(unsigned helpers, const std::function<void()>& work) {
  if (helpers == 0) {
    work();
    return;
  }
  // Never destroyed: its threads live as long as the process.
  static auto* const pool = new PerProcess<Pool>;
  pool->get().run(helpers, work);
}

}  // namespace tiffin::kernels
