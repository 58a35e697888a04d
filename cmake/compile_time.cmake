# Settings that only shorten the build: ccache, precompiled headers and lighter optimization.
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this setting, ccache stores nothing that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

# Clang refuses a precompiled header whose macros or options differ, so only GCC uses one.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC then uses up to 1 GiB of memory before it spends time on garbage collection.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:--param=ggc-min-heapsize=1048576>")
  file(CONFIGURE OUTPUT precompiled.cc CONTENT "")
  add_library(tiffin_precompiled OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/precompiled.cc)
  set_target_properties(tiffin_precompiled PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(tiffin_precompiled PRIVATE fmt::fmt)
  target_precompile_headers(tiffin_precompiled PRIVATE
    <algorithm> <array> <atomic> <charconv> <chrono> <cmath> <condition_variable> <deque>
    <filesystem> <fstream> <functional> <map> <memory> <mutex> <numeric> <optional> <ranges> <set>
    <span> <string> <thread> <unordered_map> <unordered_set> <variant> <vector>
    <fmt/format.h> <nlohmann/json.hpp>)
endif()

# Does nothing for other compilers.
function(tiffin_use_precompiled_headers target)
  if(TARGET tiffin_precompiled)
    target_precompile_headers(${target} REUSE_FROM tiffin_precompiled)
    # An executable would get -fPIE, which the precompiled header was not built with.
    get_target_property(type ${target} TYPE)
    if(type STREQUAL "EXECUTABLE")
      set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
      target_compile_options(${target} PRIVATE -fPIC)
    endif()
  endif()
endfunction()

# For code that is on no data path, such as flags, JSON and HTTP.
function(tiffin_optimize_lightly target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Og>)
endfunction()
