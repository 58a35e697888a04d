#include "util/fiber/coroutine.h"

#include <sys/mman.h>

#include <utility>

#include "util/errors.h"

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define TIFFIN_ASAN
#elif __has_feature(thread_sanitizer)
#define TIFFIN_TSAN
#endif
#elif defined(__SANITIZE_ADDRESS__)
#define TIFFIN_ASAN
#elif defined(__SANITIZE_THREAD__)
#define TIFFIN_TSAN
#endif

#ifdef TIFFIN_ASAN
#include <sanitizer/asan_interface.h>
#elif defined(TIFFIN_TSAN)
#include <sanitizer/tsan_interface.h>
#endif

namespace tiffin {
namespace {

using boost::context::detail::jump_fcontext;
using boost::context::detail::make_fcontext;

constexpr std::size_t kGuardBytes = std::size_t{64} << 10U;  // A page on every platform.

}  // namespace

Result<std::unique_ptr<Coroutine>> Coroutine::create() {
  void* const stack = ::mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) return errno_error("map a stack");
  auto coroutine = std::make_unique<Coroutine>(static_cast<std::byte*>(stack));
  if (::mprotect(stack, kGuardBytes, PROT_NONE) != 0) return errno_error("protect a stack");
  return coroutine;
}

Coroutine::Coroutine(std::byte* stack)
    : stack_(stack), other_side_(make_fcontext(stack + kStackBytes, kStackBytes, run_bodies)) {
#ifdef TIFFIN_TSAN
  tsan_fiber_ = __tsan_create_fiber(0);
#endif
}

Coroutine::~Coroutine() {
#ifdef TIFFIN_ASAN
  ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes);
#elif defined(TIFFIN_TSAN)
  __tsan_destroy_fiber(tsan_fiber_);
#endif
  ::munmap(stack_, kStackBytes);
}

void Coroutine::resume() {
#ifdef TIFFIN_ASAN
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, stack_, kStackBytes);
#elif defined(TIFFIN_TSAN)
  tsan_caller_ = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(tsan_fiber_, 0);
#endif
  other_side_ = jump_fcontext(other_side_, this).fctx;
#ifdef TIFFIN_ASAN
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

void Coroutine::suspend() {
#ifdef TIFFIN_ASAN
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, caller_stack_, caller_stack_bytes_);
#elif defined(TIFFIN_TSAN)
  __tsan_switch_to_fiber(tsan_caller_, 0);
#endif
  other_side_ = jump_fcontext(other_side_, nullptr).fctx;
#ifdef TIFFIN_ASAN
  __sanitizer_finish_switch_fiber(fake_stack, &caller_stack_, &caller_stack_bytes_);
#endif
}

void Coroutine::run_bodies(boost::context::detail::transfer_t start) {
  Coroutine& self = *static_cast<Coroutine*>(start.data);
#ifdef TIFFIN_ASAN
  __sanitizer_finish_switch_fiber(nullptr, &self.caller_stack_, &self.caller_stack_bytes_);
#endif
  self.other_side_ = start.fctx;
  while (true) {
    std::exchange(self.body_, nullptr)();
    self.is_idle_ = true;
    self.suspend();
  }
}

}  // namespace tiffin
