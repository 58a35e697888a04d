// Handles for calls that run in the background. Client::submit() creates them.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <stop_token>
#include <utility>

#include "tiffin/result.h"

namespace tiffin {

// Owns a background job. Thread-safe. The destructor cancels the job and waits for it to end.
class [[nodiscard]] JobHandle {
 public:
  // Runs `body` on one of the library's threads. If the process already runs kMaxJobsInFlight jobs,
  // blocks for up to `timeout` until one ends, and otherwise fails with kTimeout.
  static Result<JobHandle> start(std::function<void(std::stop_token)> body,
                                 std::chrono::nanoseconds timeout);
  JobHandle(JobHandle&& other) noexcept = default;
  JobHandle& operator=(JobHandle&& other) noexcept;
  ~JobHandle();

  // Returns whether the job has ended. Does not block.
  bool done() const { return wait_for({}); }
  // Blocks until the job ends or `timeout` expires. Returns whether the job has ended.
  bool wait_for(std::chrono::nanoseconds timeout) const;
  // Returns a file descriptor for poll(), which becomes readable when the job ends and stays
  // readable. The handle owns the descriptor and closes it.
  Result<int> descriptor() const;
  // Cancels the job and blocks until it has ended. The job's buffers may then be reused.
  void cancel() const;
  // Blocks until the job ends. Fails only in a forked child, where the parent's jobs do not run.
  Status join() const;

 private:
  struct State;
  explicit JobHandle(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// A job with a result. `R` is the Result type of the submitted call.
template <class R>
class [[nodiscard]] Job : public JobHandle {
 public:
  Job(JobHandle handle, std::shared_ptr<R> result)
      : JobHandle(std::move(handle)), result_(std::move(result)) {}

  // Blocks until the job ends, and moves its result out. Call it at most once.
  R take() {
    const Status joined = join();
    return joined.ok() ? std::move(*result_) : R(joined.error());
  }

 private:
  std::shared_ptr<R> result_;
};

}  // namespace tiffin
