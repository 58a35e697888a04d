// Non-temporal copies, which bypass the CPU's cache, with the widest vectors that this CPU has.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "util/kernels/copy.h"

namespace tiffin::kernels {

inline constexpr std::size_t kCacheLineBytes = 64;

// Shorter runs are mostly partial cache lines, which non-temporal stores handle badly.
inline constexpr std::size_t kMinNonTemporalRunBytes = 256;

// Runs at least the first of `copies`, and returns how many from the front it has run.
std::size_t copy_non_temporal(std::span<const Copy> copies);

// Orders this thread's non-temporal stores before its later stores.
void fence_non_temporal();

// The bare copy loop, which the benchmark calls through ctypes to measure the hardware's limit.
extern "C" [[gnu::visibility("default")]] void tiffin_stream_runs(std::byte* const* targets,
                                                                  const std::byte* const* sources,
                                                                  std::size_t runs,
                                                                  std::size_t run_bytes);

// Returns the instruction set in use, such as "avx512", "avx2", "neon" or "scalar".
std::string_view instruction_set();
// Returns Highway's number for that instruction set.
std::int64_t highway_target();

// Returns the instruction sets that are compiled in and that this CPU supports, best first.
std::vector<std::string_view> instruction_sets();

// Makes the whole process use one of instruction_sets(). Returns false for any other name.
bool use_instruction_set(std::string_view name);

}  // namespace tiffin::kernels
