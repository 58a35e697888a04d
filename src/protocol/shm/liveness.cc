#include "protocol/shm/liveness.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace tiffin::shm {
namespace {

// Larger than any thread id.
constexpr std::uint32_t kNoRobustFutex = FUTEX_TID_MASK;

}  // namespace

Liveness liveness_of(const Header& header) {
  const std::uint32_t owner =
      header.liveness_futex.load(std::memory_order_acquire) & FUTEX_TID_MASK;
  if (owner == kNoRobustFutex) return Liveness::kUnknown;
  return owner != 0 ? Liveness::kAlive : Liveness::kDead;
}

LivenessFutex::LivenessFutex(Header& header) : header_(header) {
  list_.list.next = &item_;
  item_.next = &list_.list;
  list_.futex_offset = reinterpret_cast<std::intptr_t>(&header.liveness_futex) -
                       reinterpret_cast<std::intptr_t>(&item_);
  std::size_t length = 0;
  const bool is_registered = ::syscall(SYS_get_robust_list, 0, &original_list_, &length) == 0 &&
                             ::syscall(SYS_set_robust_list, &list_, sizeof list_) == 0;
  header.liveness_futex = is_registered ? static_cast<std::uint32_t>(::gettid()) : kNoRobustFutex;
}

LivenessFutex::~LivenessFutex() {
  header_.liveness_futex = 0;
  ::syscall(SYS_set_robust_list, original_list_, sizeof list_);
}

}  // namespace tiffin::shm
