// Tells libFuzzer which code has run.
//
// libFuzzer reads Clang's counters, and refuses the call that GCC puts into each basic block. The
// linker sends that call here, and it raises one of libFuzzer's "extra counters".
#pragma once

namespace tiffin::fuzz {

// Until then a block costs only the call. Call it before any thread starts.
void start_counting();

}  // namespace tiffin::fuzz
