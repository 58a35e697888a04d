# The fuzzer shares the asan preset's objects, which GCC compiles. See coverage.h.
add_library(tiffin_coverage STATIC coverage.cc)
target_compile_options(tiffin_coverage PRIVATE -O2 -fno-sanitize=all -fomit-frame-pointer)
target_link_options(tiffin_coverage INTERFACE LINKER:--wrap=__sanitizer_cov_trace_pc)
target_link_libraries(tiffin_coverage PRIVATE tiffin_warnings)

get_property(library GLOBAL PROPERTY tiffin_libraries)
# No target needs these counted, and it would slow their tests.
list(REMOVE_ITEM library block_manager doctor gpu kernels kv mooncake)
if(TIFFIN_SANITIZE MATCHES address)
  foreach(folder ${library})
    target_compile_options(tiffin_${folder} PRIVATE -fsanitize-coverage=trace-pc)
  endforeach()
  # Of the kernels, only the decoder of compressed values reads untrusted input.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/src/util/kernels/compression.cc
    TARGET_DIRECTORY tiffin_kernels PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=trace-pc)
  target_link_libraries(tiffin_util PUBLIC $<BUILD_INTERFACE:tiffin_coverage>)
endif()

# So that the sanitizer's tests do not need libFuzzer, only this target fails without it.
file(GLOB places /usr/lib/llvm-*/lib/clang/*/lib/linux)
find_library(TIFFIN_LIBFUZZER clang_rt.fuzzer_no_main-${CMAKE_SYSTEM_PROCESSOR} PATHS ${places})
if(NOT TIFFIN_LIBFUZZER)
  set(TIFFIN_LIBFUZZER -lclang_rt.fuzzer_no_main-${CMAKE_SYSTEM_PROCESSOR})
endif()
find_package(GTest REQUIRED)

set(decoders binary.cc main.cc node.cc pack.cc ${PROJECT_SOURCE_DIR}/src/apps/mooncake/tensor_header.cc)
set(texts json.cc served.cc text.cc)
set(settings settings.cc ${PROJECT_SOURCE_DIR}/src/apps/cli/settings.cc
             ${PROJECT_SOURCE_DIR}/src/apps/cli/toml.cc)
add_executable(tiffin_fuzz EXCLUDE_FROM_ALL client.cc ${decoders} ${texts} ${settings})
set_target_properties(tiffin_fuzz PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(group decoders texts settings)
  set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()
target_include_directories(tiffin_fuzz PRIVATE ../cpp/support)
target_include_directories(tiffin_fuzz SYSTEM PRIVATE ${toml_INCLUDE_DIRS})
# The codec's templates are compiled here, so it counts too. Optimising takes longer than the run.
target_compile_options(tiffin_fuzz PRIVATE -O0 -fsanitize-coverage=trace-pc)
target_link_libraries(tiffin_fuzz PRIVATE tiffin tiffin_rag tiffin_coverage
  CLI11::CLI11 GTest::gmock tiffin_warnings ${TIFFIN_LIBFUZZER})
