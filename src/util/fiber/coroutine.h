// A function that runs on its own stack, and can be suspended and resumed. It wraps Boost.Context's
// stack switch, and reports each switch to the sanitizers.
#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <functional>
#include <memory>

#include "tiffin/result.h"

namespace tiffin {

class Coroutine {
 public:
  // Only the pages that are used take memory. A guard page below the stack catches an overflow.
  static constexpr std::size_t kStackBytes = std::size_t{1} << 20U;

  static Result<std::unique_ptr<Coroutine>> create();
  explicit Coroutine(std::byte* stack);
  Coroutine(const Coroutine&) = delete;
  Coroutine& operator=(const Coroutine&) = delete;
  // The coroutine must be idle.
  ~Coroutine();

  // True before the first body, and after each has returned.
  bool is_idle() const { return is_idle_; }
  // Gives an idle coroutine the function that resume() starts.
  void assign(std::function<void()> body) {
    body_ = std::move(body);
    is_idle_ = false;
  }
  // Runs the body until it suspends or returns. All calls must be on one thread.
  void resume();
  // Called by the body. Makes resume() return.
  void suspend();

 private:
  [[noreturn]] static void run_bodies(boost::context::detail::transfer_t start);

  std::byte* stack_;
  std::function<void()> body_;
  bool is_idle_ = true;
  // The side that is not running: the body, or the caller of resume().
  boost::context::detail::fcontext_t other_side_;
  // Only the sanitizers use these.
  [[maybe_unused]] void* tsan_fiber_ = nullptr;
  [[maybe_unused]] void* tsan_caller_ = nullptr;
  [[maybe_unused]] const void* caller_stack_ = nullptr;
  [[maybe_unused]] std::size_t caller_stack_bytes_ = 0;
};

}  // namespace tiffin
