// Lets a client detect that the node has died, without a system call.
//
// The node's thread stores its id in the index's header, and registers that word as a robust futex.
// However the thread ends, SIGKILL included, the kernel then clears the id.
#pragma once

#include <linux/futex.h>

#include <cstdint>

#include "protocol/shm/layout.h"

namespace tiffin::shm {

enum class Liveness : std::uint8_t {
  kAlive,
  kDead,
  kUnknown,  // The kernel or a sandbox lacks robust futexes, so poll the socket instead.
};

Liveness liveness_of(const Header& header);

// The node counts as alive while this object exists and the thread that made it runs. That thread
// must not use a robust pthread mutex meanwhile.
class LivenessFutex {
 public:
  explicit LivenessFutex(Header& header);
  LivenessFutex(const LivenessFutex&) = delete;
  LivenessFutex& operator=(const LivenessFutex&) = delete;
  ~LivenessFutex();

 private:
  Header& header_;
  robust_list_head list_{};
  robust_list item_{};
  robust_list_head* original_list_ = nullptr;
};

}  // namespace tiffin::shm
