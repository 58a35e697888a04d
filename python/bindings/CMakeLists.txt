# The two extensions: tiffin._native and tiffin_mooncake._native.
#
# Each links its own copy of the static libraries, whose symbols are hidden. So the two share no
# C++ state or ABI, even in one process.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Makes the target PACKAGE_extension, for the module PACKAGE._native, from the remaining arguments.
function(tiffin_extension package)
  set(target ${package}_extension)
  nanobind_add_module(${target} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN ${package} ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
  target_compile_definitions(${target} PRIVATE TIFFIN_VERSION="${PROJECT_VERSION}")
endfunction()

file(GLOB common_sources borrowed.cc calls.cc gpu_streams.cc)
file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${common_sources})
file(GLOB mooncake_sources CONFIGURE_DEPENDS mooncake/*.cc)
tiffin_extension(tiffin ${sources})
tiffin_extension(tiffin_mooncake ${mooncake_sources})

# The argument and error conversions that both use. nanobind names its library after the ABI.
get_target_property(nanobind_library tiffin_extension LINK_LIBRARIES)
add_library(tiffin_python STATIC ${common_sources})
target_include_directories(tiffin_python PUBLIC .)
target_link_libraries(tiffin_python PUBLIC ${nanobind_library} tiffin_client tiffin_warnings)

target_link_libraries(tiffin_extension PRIVATE tiffin_python tiffin)
target_link_libraries(tiffin_mooncake_extension PRIVATE tiffin_python tiffin_mooncake)
