#include "client/hang_up_watch.h"

#include <sys/epoll.h>

#include <unordered_map>

#include "util/thread.h"

namespace tiffin::client {
namespace {

class Watcher {
 public:
  // Never destroyed: its thread outlives main.
  static Watcher& get() {
    static auto* const watchers = new PerProcess<Watcher>;
    return watchers->get();
  }

  Result<std::uint64_t> add(int socket, std::function<void()> on_hang_up) {
    const std::scoped_lock lock(mutex_);
    TIFFIN_TRY(start_once());
    epoll_event event{EPOLLRDHUP | EPOLLONESHOT, {.u64 = ++last_id_}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0)
      return errno_error("watch the node's socket");
    callbacks_.emplace(last_id_, std::move(on_hang_up));
    return last_id_;
  }

  void remove(int socket, std::uint64_t id) {
    const std::scoped_lock lock(mutex_);
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
    callbacks_.erase(id);
  }

 private:
  Status start_once() {
    if (epoll_.valid()) return {};
    TIFFIN_LET(epoll,
               Fd::open("create an epoll set", [] { return ::epoll_create1(EPOLL_CLOEXEC); }));
    TIFFIN_LET(thread, start_thread("tiffin-watch", [this, set = epoll.get()] { run(set); }));
    thread.detach();
    epoll_ = std::move(epoll);
    return {};
  }

  void run(int set) {
    epoll_event event{};
    for (int ready = 0; ready >= 0 || errno == EINTR;
         ready = epoll_wait_until(set, {&event, 1}, Time::max())) {
      if (ready <= 0) continue;
      const std::uint64_t id = event.data.u64;
      std::unique_lock lock(mutex_);
      const auto callback = callbacks_.extract(id);
      lock.unlock();
      if (callback) callback.mapped()();
    }
  }

  std::mutex mutex_;  // Guards all below.
  Fd epoll_;
  std::uint64_t last_id_ = 0;
  std::unordered_map<std::uint64_t, std::function<void()>> callbacks_;
};

}  // namespace

Result<std::unique_ptr<HangUpWatch>> HangUpWatch::start(const Fd& socket,
                                                        std::function<void()> on_hang_up) {
  TIFFIN_LET(id, Watcher::get().add(socket.get(), std::move(on_hang_up)));
  return std::unique_ptr<HangUpWatch>(new HangUpWatch(socket.get(), id));
}

HangUpWatch::~HangUpWatch() { Watcher::get().remove(socket_, id_); }

}  // namespace tiffin::client
