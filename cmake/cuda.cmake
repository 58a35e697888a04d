# libtiffin_cuda.so, which the library loads at run time. It has the CUDA runtime inside it.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT TIFFIN_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "TIFFIN_CUDA is on, but no nvcc works with this compiler; put one on the PATH.")
  endif()
  message(STATUS "No nvcc: building without the CUDA module")
  return()
endif()

if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  enable_language(CUDA)
else()
  # The driver compiles the PTX for GPUs that are not listed.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)  # The first that knows Blackwell.
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
add_library(tiffin_cuda MODULE src/client/cuda/module.cu)
target_include_directories(tiffin_cuda PRIVATE src)
target_link_libraries(tiffin_cuda PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(tiffin_cuda PRIVATE $<$<BOOL:${TIFFIN_WERROR}>:--Werror=all-warnings>)
target_link_options(tiffin_cuda PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(tiffin_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
