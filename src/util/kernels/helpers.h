#pragma once

#include <functional>

namespace tiffin::kernels {

// Runs `work` on the calling thread and on up to `helpers` idle threads of the process's pool, and
// returns when all that joined have left it. The caller's run alone must be enough to finish it.
void run_with_helpers(unsigned helpers, const std::function<void()>& work);

}  // namespace tiffin::kernels
