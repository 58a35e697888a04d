// Passes one drive's I/O operations from the node's thread to an I/O engine, and their completions
// back. It is thread-safe.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "storage/disk/operation.h"
#include "util/blocking.h"
#include "util/fd.h"

namespace tiffin::disk {

class IoQueue {
 public:
  static constexpr unsigned kDepth = 32;

  // `completion_event` signals take_completions(). `submission_event` wakes an engine that polls.
  IoQueue(const EventFd& completion_event, EventFd submission_event)
      : completion_event_(completion_event), submission_event_(std::move(submission_event)) {}

  void add(std::vector<std::unique_ptr<Operation>> operations);
  std::vector<IoCompletion> take_completions();
  // Operations that have not started are never started after this.
  void close();

  // The remaining functions are for engines. While any read is queued or running, one write runs.
  std::unique_ptr<Operation> try_start();
  // Blocks until an operation can start. Returns null once the queue is closed.
  std::unique_ptr<Operation> wait_and_start();
  // finish() is end_io(), which lets another operation start, and then complete(), which computes
  // the checksums and reports the values.
  void finish(std::unique_ptr<Operation> operation, bool ok);
  void end_io(const Operation& operation);
  void complete(std::unique_ptr<Operation> operation, bool ok);
  bool closed();
  const EventFd& submission_event() const { return submission_event_; }

 private:
  std::unique_ptr<Operation> pop();

  const EventFd& completion_event_;
  EventFd submission_event_;
  std::mutex mutex_;  // Guards all below.
  ConditionVariable startable_;
  std::deque<std::unique_ptr<Operation>> reads_;
  std::deque<std::unique_ptr<Operation>> writes_;
  unsigned reading_ = 0;
  unsigned writing_ = 0;
  std::vector<IoCompletion> completions_;
  bool closed_ = false;
};

// Executes a queue's operations until it is closed. The destructor waits for those in flight.
class IoEngine {
 public:
  virtual ~IoEngine() = default;
};

// Executes operations on the calling thread until the queue is closed.
void run_blocking_io(IoQueue& queue, File& file);

Result<std::unique_ptr<IoEngine>> start_uring_engine(IoQueue& queue, File& file);
Result<std::unique_ptr<IoEngine>> start_thread_engine(IoQueue& queue, File& file);

}  // namespace tiffin::disk
