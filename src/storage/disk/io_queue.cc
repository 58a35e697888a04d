#include "storage/disk/io_queue.h"

namespace tiffin::disk {

void IoQueue::add(std::vector<std::unique_ptr<Operation>> operations) {
  if (operations.empty()) return;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& operation : operations) {
      (operation->direction() == Direction::kRead ? reads_ : writes_)
          .push_back(std::move(operation));
    }
  }
  startable_.notify_one();
  submission_event_.notify();
}

std::vector<IoCompletion> IoQueue::take_completions() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(completions_, {});
}

void IoQueue::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  startable_.notify_all();
  submission_event_.notify();
}

bool IoQueue::closed() {
  const std::scoped_lock lock(mutex_);
  return closed_;
}

std::unique_ptr<Operation> IoQueue::try_start() {
  std::unique_lock lock(mutex_);
  std::unique_ptr<Operation> operation = pop();
  lock.unlock();
  if (operation) operation->prepare();
  return operation;
}

std::unique_ptr<Operation> IoQueue::wait_and_start() {
  std::unique_lock lock(mutex_);
  std::unique_ptr<Operation> operation;
  startable_.wait(lock, [&] { return (operation = pop()) || closed_; });
  // Each thread that finds work wakes the next.
  if (!reads_.empty() || !writes_.empty()) startable_.notify_one();
  lock.unlock();
  if (operation) operation->prepare();
  return operation;
}

void IoQueue::finish(std::unique_ptr<Operation> operation, bool ok) {
  end_io(*operation);
  complete(std::move(operation), ok);
}

void IoQueue::end_io(const Operation& operation) {
  const std::scoped_lock lock(mutex_);
  --(operation.direction() == Direction::kRead ? reading_ : writing_);
}

void IoQueue::complete(std::unique_ptr<Operation> operation, bool ok) {
  std::vector<IoCompletion> completions;
  operation->finish(ok, completions);
  const std::scoped_lock lock(mutex_);
  if (completions_.empty() && !completions.empty()) completion_event_.notify();
  completions_.insert(completions_.end(), completions.begin(), completions.end());
}

std::unique_ptr<Operation> IoQueue::pop() {
  if (closed_ || reading_ + writing_ >= kDepth) return nullptr;
  // One write may always run, because a read may be waiting for the memory that the write frees.
  const bool reads_wanted = reading_ > 0 || !reads_.empty();
  const bool write = !writes_.empty() && writing_ < (reads_wanted ? 1 : kDepth / 2);
  auto& source = write ? writes_ : reads_;
  if (source.empty()) return nullptr;
  ++(write ? writing_ : reading_);
  std::unique_ptr<Operation> operation = std::move(source.front());
  source.pop_front();
  return operation;
}

}  // namespace tiffin::disk
