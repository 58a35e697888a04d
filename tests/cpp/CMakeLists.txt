find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS */*_test.cc support/*.cc)
add_executable(tiffin_tests ${sources})
target_include_directories(tiffin_tests PRIVATE . support)
target_link_libraries(tiffin_tests PRIVATE
  tiffin GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json tiffin_warnings)
target_compile_definitions(tiffin_tests PRIVATE TIFFIN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Optimising the tests themselves takes longer than running them.
target_compile_options(tiffin_tests PRIVATE -O0)
gtest_discover_tests(tiffin_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

if(NOT TIFFIN_SANITIZE)
  add_test(NAME Install.ServesAnOutsideProgram
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(Install.ServesAnOutsideProgram PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
endif()

# The CUDA module's source, on a runtime that runs on the CPU.
add_library(tiffin_fake_cuda MODULE fake_cuda/fake_cuda.cc fake_cuda/fake_cufile.cc)
target_include_directories(tiffin_fake_cuda PRIVATE fake_cuda ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tiffin_fake_cuda PRIVATE ${CMAKE_DL_LIBS} tiffin_warnings)
target_compile_options(tiffin_fake_cuda PRIVATE -fno-strict-aliasing)
add_dependencies(tiffin_tests tiffin_fake_cuda)
target_compile_definitions(tiffin_tests PRIVATE TIFFIN_FAKE_CUDA="$<TARGET_FILE:tiffin_fake_cuda>")
