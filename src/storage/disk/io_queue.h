// Passes one drive's I/O operations from the node's thread to an I/O engine, and their completions
// back. It is thread-safe.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "storage/disk/operation.h"
#include "util/fd.h"

namespace tiffin::disk {

class IoQueue {
 public:
  static constexpr unsigned kDepth = 32;

  // `completion_event` signals take_completions(). `submission_event` wakes an engine that polls.
  IoQueue(const Bell& done, Bell arrived) : done_(done), arrived_(std::move(arrived)) {}

  void add(std::vector<std::unique_ptr<Operation>> operations);
  std::vector<Moved> take_moved();
  // Operations that have not started are never started after this.
  void close();

  // The remaining functions are for engines. While any read is queued or running, one write runs.
  std::unique_ptr<Operation> try_start();
  // Blocks until an operation can start. Returns null once the queue is closed.
  std::unique_ptr<Operation> await_start();
  void finish(std::unique_ptr<Operation> operation, bool ok);
  bool closed();
  const Bell& arrived() const { return arrived_; }

 private:
  std::unique_ptr<Operation> pop();

  const Bell& done_;
  Bell arrived_;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable startable_;
  std::deque<std::unique_ptr<Operation>> reads_;
  std::deque<std::unique_ptr<Operation>> writes_;
  unsigned reading_ = 0;
  unsigned writing_ = 0;
  std::vector<Moved> moved_;
  bool closed_ = false;
};

// Executes a queue's operations until it is closed. The destructor waits for those in flight.
class Engine {
 public:
  virtual ~Engine() = default;
};

// Executes operations on the calling thread until the queue is closed.
void serve_by_blocking(IoQueue& queue, File& file);

Result<std::unique_ptr<Engine>> start_uring_engine(IoQueue& queue, File& file);
Result<std::unique_ptr<Engine>> start_thread_engine(IoQueue& queue, File& file);

}  // namespace tiffin::disk
