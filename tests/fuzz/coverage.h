// Reports the coverage of GCC-compiled code to libFuzzer.
//
// libFuzzer reads Clang's counters, and rejects the call that GCC puts into each basic block. The
// linker redirects that call here, where it increments one of libFuzzer's "extra counters".
#pragma once

namespace tiffin::fuzz {

// Before this call, a basic block costs only its call. Call it before any thread starts.
void start_counting();

}  // namespace tiffin::fuzz
