# A killed node's memory is never freed, and all fibers share one thread, so the sanitizers would
# only report leaks here.
if(TIFFIN_SANITIZE)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/(main|schedules_test).cc$")
add_library(tiffin_simulator STATIC ${sources})
target_link_libraries(tiffin_simulator PUBLIC tiffin_kv tiffin_node tiffin_warnings)
target_compile_options(tiffin_simulator PRIVATE -O1)
tiffin_use_precompiled_headers(tiffin_simulator)

add_executable(tiffin_simulation main.cc)
set_target_properties(tiffin_simulation PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(tiffin_simulation PRIVATE tiffin_simulator CLI11::CLI11)
target_compile_options(tiffin_simulation PRIVATE -O0)

find_package(GTest REQUIRED)
include(GoogleTest)
add_executable(tiffin_schedules schedules_test.cc)
target_link_libraries(tiffin_schedules PRIVATE tiffin_simulator GTest::gtest_main)
target_compile_options(tiffin_schedules PRIVATE -O0)
gtest_discover_tests(tiffin_schedules DISCOVERY_MODE PRE_TEST)

add_test(NAME Simulation.KeepsItsPromisesOnAThousandSeeds COMMAND tiffin_simulation --seeds 1000)
add_test(NAME Simulation.ReplaysExactly
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/replay_test.sh $<TARGET_FILE:tiffin_simulation>)
add_test(NAME Simulation.CountsMessages COMMAND tiffin_simulation --count-messages 24)
add_test(NAME Simulation.PlantedBugsStillApply
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/find-planted-bugs --only-apply)
