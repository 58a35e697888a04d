// The io_uring I/O engine. One thread keeps up to IoQueue::kDepth operations in flight.
#include <liburing.h>
#include <poll.h>

#include <cerrno>

#include "storage/disk/io_queue.h"
#include "util/thread.h"

namespace tiffin::disk {
namespace {

// After io_uring_enter() has failed this many times in a row, the thread switches to blocking I/O.
constexpr unsigned kMaxEnterFailures = 100;
constexpr std::chrono::milliseconds kEnterRetryPause{2};

class UringEngine final : public IoEngine {
 public:
  UringEngine(IoQueue& queue, File& file) : queue_(queue), file_(file) {}

  ~UringEngine() override {
    if (thread_.joinable()) thread_.join();
    if (!has_ring_) return;
    ForkLock lock;
    lock.forget(ring_.ring_fd);
    ::io_uring_queue_exit(&ring_);
  }

  Status start() {
    {
      ForkLock lock;
      errno = -::io_uring_queue_init(2 * IoQueue::kDepth, &ring_, 0);
      if (errno != 0) return errno_error("set up io_uring");
      has_ring_ = true;
      lock.close_in_children(ring_.ring_fd);
      ::io_uring_ring_dontfork(&ring_);
    }
    TIFFIN_TRY(submit_nop());
    TIFFIN_LET(thread, start_thread("tiffin-uring", [this] { run(); }));
    thread_ = std::move(thread);
    return {};
  }

 private:
  // A sandbox may allow io_uring_setup() and still block io_uring_enter().
  Status submit_nop() {
    ::io_uring_prep_nop(::io_uring_get_sqe(&ring_));
    const int submitted = ::io_uring_submit(&ring_);
    errno = -submitted;
    io_uring_cqe* completion = nullptr;
    if (submitted < 0) return errno_error("use io_uring");
    while (::io_uring_wait_cqe(&ring_, &completion) == -EINTR) {
    }
    ::io_uring_cqe_seen(&ring_, completion);
    return {};
  }

  void run() {
    watch_queue();
    for (unsigned failures = 0; in_flight_ > 0 || !transferred_.empty() || !queue_.closed();) {
      while (std::unique_ptr<Operation> operation = queue_.try_start())
        submit(std::move(operation));
      const bool has_work = !transferred_.empty() || ::io_uring_cq_ready(&ring_) > 0;
      const int entered = ::io_uring_submit_and_wait(&ring_, has_work ? 0 : 1);
      while (unsubmitted_.size() > ::io_uring_sq_ready(&ring_)) unsubmitted_.pop_front();
      // A checksum takes long enough for the drive to idle, so the queue is refilled before each.
      complete_oldest();
      bool has_reaped = false;
      while (reap_completion()) has_reaped = true;
      if (has_reaped || entered >= 0 || entered == -EINTR) {
        failures = 0;
      } else if (++failures == kMaxEnterFailures) {
        return run_without_ring();
      } else {
        sleep_for(kEnterRetryPause);
      }
    }
  }

  // The ring is never entered again, so the kernel will not see the requests that are left in it.
  void run_without_ring() {
    for (Operation* const operation : std::exchange(unsubmitted_, {})) {
      if (operation != nullptr) end_io(std::unique_ptr<Operation>(operation), -EAGAIN);
    }
    while (in_flight_ > 0 || !transferred_.empty()) {
      if (!reap_completion() && transferred_.empty()) sleep_for(kEnterRetryPause);
      complete_oldest();
    }
    run_blocking_io(queue_, file_);
  }

  bool reap_completion() {
    io_uring_cqe* completion = nullptr;
    if (::io_uring_peek_cqe(&ring_, &completion) != 0) return false;
    auto* const operation = static_cast<Operation*>(::io_uring_cqe_get_data(completion));
    const int result = completion->res;
    ::io_uring_cqe_seen(&ring_, completion);
    if (operation != nullptr) {
      end_io(std::unique_ptr<Operation>(operation), result);
    } else {
      queue_.submission_event().clear();
      watch_queue();
    }
    return true;
  }

  void watch_queue() {
    io_uring_sqe* const request = ::io_uring_get_sqe(&ring_);
    ::io_uring_prep_poll_add(request, queue_.submission_event().fd().get(), POLLIN);
    ::io_uring_sqe_set_data(request, nullptr);
    unsubmitted_.push_back(nullptr);
  }

  void submit(std::unique_ptr<Operation> operation) {
    io_uring_sqe* const request = ::io_uring_get_sqe(&ring_);
    const std::span<iovec> memory = operation->memory_left();
    const auto prepare =
        operation->direction() == Direction::kRead ? ::io_uring_prep_readv : ::io_uring_prep_writev;
    prepare(request, file_.descriptor(), memory.data(), static_cast<unsigned>(memory.size()),
            operation->offset_left());
    unsubmitted_.push_back(operation.get());
    ::io_uring_sqe_set_data(request, operation.release());
    ++in_flight_;
  }

  void end_io(std::unique_ptr<Operation> operation, int result) {
    --in_flight_;
    bool ok = result > 0 && operation->advance(static_cast<std::size_t>(result));
    // Short and interrupted transfers are rare enough to finish here with blocking I/O.
    if (!ok && (result > 0 || result == -EAGAIN || result == -EINTR)) {
      ok = file_.transfer_all(operation->direction(), operation->memory_left(),
                              operation->offset_left());
    }
    queue_.end_io(*operation);
    transferred_.emplace_back(std::move(operation), ok);
  }

  void complete_oldest() {
    if (transferred_.empty()) return;
    queue_.complete(std::move(transferred_.front().first), transferred_.front().second);
    transferred_.pop_front();
  }

  IoQueue& queue_;
  File& file_;
  io_uring ring_{};
  bool has_ring_ = false;
  unsigned in_flight_ = 0;
  std::deque<Operation*> unsubmitted_;  // Mirrors the submission queue. Null is the poll request.
  // The operations whose I/O has ended, each with whether it succeeded.
  std::deque<std::pair<std::unique_ptr<Operation>, bool>> transferred_;
  Thread thread_;
};

}  // namespace

Result<std::unique_ptr<IoEngine>> start_uring_engine(IoQueue& queue, File& file) {
  if (file.descriptor() < 0) return Error{Code::kUnavailable, "the file has no descriptor"};
  auto engine = std::make_unique<UringEngine>(queue, file);
  TIFFIN_TRY(engine->start());
  return engine;
}

}  // namespace tiffin::disk
