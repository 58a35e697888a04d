// The operations of one drive, between the node's thread and those that do the I/O.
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

  // `done` rings when take_moved() has something. `arrived` rings for an engine that polls it.
  IoQueue(const Bell& done, Bell arrived) : done_(done), arrived_(std::move(arrived)) {}

  void add(std::vector<std::unique_ptr<Operation>> operations);
  std::vector<Moved> take_moved();
  // Operations that have not started never will.
  void close();

  // For engines. Reads go first, and while there are any, only one write runs.
  std::unique_ptr<Operation> try_start();
  // Null once closed.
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

// Does a queue's I/O until the queue is closed. Its destructor waits for what has started.
class Engine {
 public:
  virtual ~Engine() = default;
};

// Does the I/O on the calling thread, until the queue is closed.
void serve_by_blocking(IoQueue& queue, File& file);

Result<std::unique_ptr<Engine>> start_uring_engine(IoQueue& queue, File& file);
Result<std::unique_ptr<Engine>> start_thread_engine(IoQueue& queue, File& file);

}  // namespace tiffin::disk
