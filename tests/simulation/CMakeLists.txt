file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(tiffin_simulation ${sources})
set_target_properties(tiffin_simulation PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(tiffin_simulation PRIVATE tiffin_client tiffin_node CLI11::CLI11 tiffin_warnings)
target_compile_options(tiffin_simulation PRIVATE -O1)
set_source_files_properties(main.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS -O0)
tiffin_use_precompiled_headers(tiffin_simulation)
