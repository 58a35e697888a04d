// Copies that bypass the cache, in the widest vectors that this CPU has.
#pragma once

#include <string_view>
#include <vector>

#include "util/kernels/copy.h"

namespace tiffin::kernels {

inline constexpr std::size_t kLineBytes = 64;

void stream(const Copy& copy);

// Orders this thread's streamed stores before its later ones.
void finish_streams();

// The benchmark's limit, which it calls through ctypes: the bare loop, with no plan and no store.
extern "C" [[gnu::visibility("default")]] void tiffin_stream_runs(std::byte* const* targets,
                                                                  const std::byte* const* sources,
                                                                  std::size_t runs,
                                                                  std::size_t run_bytes);

// "avx512", "avx2", "neon" or "scalar", among others.
std::string_view instruction_set();
// The same, as Highway numbers it.
std::int64_t highway_target();

// Those that are compiled in and that this CPU runs, best first.
std::vector<std::string_view> instruction_sets();

// Makes the whole process use one of instruction_sets(). False if `name` is none of them.
bool use_instruction_set(std::string_view name);

}  // namespace tiffin::kernels
