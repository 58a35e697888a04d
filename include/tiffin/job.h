// Calls that run in the background.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>

#include "tiffin/result.h"

namespace tiffin {

// For any number of threads. Destroying a job cancels it.
class [[nodiscard]] JobHandle {
 public:
  // Runs `body` on a thread of the library's. With kMaxJobsInFlight running in the process, waits
  // up to `patience` for one of them to end.
  static Result<JobHandle> start(std::function<void(std::stop_token)> body,
                                 std::chrono::nanoseconds patience);
  JobHandle(JobHandle&& other) noexcept = default;
  JobHandle& operator=(JobHandle&& other) noexcept;
  ~JobHandle();

  bool done() const { return wait_for({}); }
  bool wait_for(std::chrono::nanoseconds timeout) const;
  // Becomes readable when the job ends, and stays so. It closes with the job.
  Result<int> descriptor() const;
  // Returns once the job has ended, so that its buffers are the caller's again.
  void cancel() const;
  // Waits for the end. Fails only in a forked child, where its parent's jobs do not run.
  Status join() const;

 private:
  struct State;
  explicit JobHandle(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// `R` is the Result of the call.
template <class R>
class [[nodiscard]] Job : public JobHandle {
 public:
  Job(JobHandle handle, std::shared_ptr<R> result)
      : JobHandle(std::move(handle)), result_(std::move(result)) {}

  // Waits for the end, and hands the result over. Call it once.
  R take() {
    const Status joined = join();
    return joined.ok() ? std::move(*result_) : R(joined.error());
  }

 private:
  std::shared_ptr<R> result_;
};

}  // namespace tiffin
