find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(tiffin_tests ${sources})
target_link_libraries(tiffin_tests PRIVATE
  tiffin GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json tiffin_warnings)
target_compile_definitions(tiffin_tests PRIVATE TIFFIN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Optimising the tests themselves takes longer than running them.
target_compile_options(tiffin_tests PRIVATE -O0)
gtest_discover_tests(tiffin_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
