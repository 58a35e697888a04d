// Starts the library's threads, and counts the cores that they can use.
#pragma once

#include <functional>
#include <thread>

#include "tiffin/result.h"

namespace tiffin {

// Starts a thread with the application's signals blocked. `name` has at most 15 characters.
Result<std::thread> start_thread(const char* name, std::function<void()> body);

unsigned usable_cores();

}  // namespace tiffin
