// Queues the library's log messages for tiffin/_log.py, which passes them to `logging`.
//
// C++ threads may log while they hold locks, so writing a message never takes the GIL or waits for
// Python. When the queue is full, the message is dropped and counted.
#include "util/log.h"

#include <condition_variable>
#include <csignal>
#include <vector>

#include "calls.h"

namespace tiffin::python {
namespace {

class LogQueue {
 public:
  struct Contents {
    std::vector<std::pair<LogLevel, std::string>> messages;
    std::uint64_t dropped = 0;
  };

  // Waits for a message and empties the queue. Returns no messages only after close().
  Contents pop_all() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_closed_ || !contents_.messages.empty(); });
    return std::exchange(contents_, {});
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  static constexpr std::size_t kMaxMessages = 1024;

  void push(LogLevel level, std::string_view message) {
    const std::scoped_lock lock(mutex_);
    if (is_closed_) return;
    if (contents_.messages.size() < kMaxMessages) {
      contents_.messages.emplace_back(level, message);
    } else {
      ++contents_.dropped;
    }
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Contents contents_;
  bool is_closed_ = false;
  // Declared last, because other threads may call push() as soon as the sink exists.
  LogSink sink_{LogLevel::kDebug, std::bind_front(&LogQueue::push, this)};
};

// The first call in each process starts the queueing. Never destroyed: threads may log during exit.
LogQueue& log_queue() {
  static auto* const queue = new PerProcess<LogQueue>;
  return queue->get();
}

// Returns ([(level, text)], number dropped), or None once the queue is closed and empty.
nb::object wait_for_log() {
  // Like the library's own threads, the forwarding thread leaves signals to the application's.
  sigset_t signals;
  ::sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&signals, fault);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  const LogQueue::Contents contents = without_gil([] { return log_queue().pop_all(); });
  if (contents.messages.empty()) return nb::none();
  nb::list messages;
  for (const auto& [level, text] : contents.messages)
    messages.append(nb::make_tuple(static_cast<int>(level), to_bytes(text)));
  return nb::make_tuple(messages, contents.dropped);
}

}  // namespace

void bind_log(nb::module_& module) {
  module.def("open_log_queue", [] { log_queue(); });
  module.def("close_log_queue", [] { log_queue().close(); });
  module.def("wait_for_log", &wait_for_log);
}

}  // namespace tiffin::python
