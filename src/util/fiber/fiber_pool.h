// The process's pool of fibers. They share one thread for each core, up to kMaxFiberThreads, so a
// request that waits for another node costs a stack but no thread.
//
// A fiber must wait only through util/blocking.h, and hands any other blocking call to
// run_blocking(). It calls yield() during long work.
#pragma once

#include <functional>

#include "tiffin/result.h"

namespace tiffin {

inline constexpr unsigned kMaxFiberThreads = 32;
inline constexpr std::size_t kMaxFibers = 16384;

// Runs `body` on a new fiber of the thread that has the least work.
Status spawn_fiber(std::function<void()> body);
// The same for a fiber that mostly waits, such as a connection's, and so does not count as work.
Status spawn_idle_fiber(std::function<void()> body);

// Runs `work` on a fiber, and returns when it has. That is the caller's own fiber, unless it has
// none or another thread has less work. If no fiber can start, the caller runs `work` itself.
void run_on_fiber(const std::function<void()>& work);

}  // namespace tiffin
