# find_package(tiffin) gives tiffin::tiffin. It is static, so it needs the libraries that it uses.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(OpenSSL 3.0 COMPONENTS Crypto SSL)
find_dependency(Boost CONFIG COMPONENTS context)
find_dependency(fmt)
find_dependency(PkgConfig)
pkg_check_modules(highway QUIET IMPORTED_TARGET libhwy)
pkg_check_modules(xxhash QUIET IMPORTED_TARGET libxxhash)
pkg_check_modules(uring QUIET IMPORTED_TARGET liburing)
pkg_check_modules(numa QUIET IMPORTED_TARGET numa)
pkg_check_modules(curl QUIET IMPORTED_TARGET libcurl)
pkg_check_modules(zstd QUIET IMPORTED_TARGET libzstd)
pkg_check_modules(pugixml QUIET IMPORTED_TARGET pugixml)
if(NOT (highway_FOUND AND xxhash_FOUND AND uring_FOUND AND numa_FOUND AND curl_FOUND
        AND zstd_FOUND AND pugixml_FOUND))
  set(tiffin_FOUND FALSE)
  set(tiffin_NOT_FOUND_MESSAGE "Libraries are missing. On Debian or Ubuntu, run: \
sudo apt-get install libhwy-dev libxxhash-dev liburing-dev libnuma-dev libcurl4-openssl-dev \
libzstd-dev libpugixml-dev")
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/tiffin-targets.cmake)
