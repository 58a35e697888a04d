#include "protocol/shm/liveness.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace tiffin::index {
namespace {

// Larger than any thread id.
constexpr std::uint32_t kUnwatched = FUTEX_TID_MASK;

}  // namespace

Life life_of(const Header& header) {
  const std::uint32_t owner = header.life.load(std::memory_order_acquire) & FUTEX_TID_MASK;
  if (owner == kUnwatched) return Life::kUnknown;
  return owner != 0 ? Life::kAlive : Life::kDead;
}

LifeSign::LifeSign(Header& header) : header_(header) {
  list_.list.next = &item_;
  item_.next = &list_.list;
  list_.futex_offset =
      reinterpret_cast<std::intptr_t>(&header.life) - reinterpret_cast<std::intptr_t>(&item_);
  std::size_t length = 0;
  const bool watched = ::syscall(SYS_get_robust_list, 0, &original_list_, &length) == 0 &&
                       ::syscall(SYS_set_robust_list, &list_, sizeof list_) == 0;
  header.life = watched ? static_cast<std::uint32_t>(::gettid()) : kUnwatched;
}

LifeSign::~LifeSign() {
  header_.life = 0;
  ::syscall(SYS_set_robust_list, original_list_, sizeof list_);
}

}  // namespace tiffin::index
