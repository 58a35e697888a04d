# What the wheel has beside the Python sources.
option(TIFFIN_BUNDLE_LIBRARIES "Put the libraries that a plain system lacks into the wheel" ON)

install(TARGETS tiffin_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(TARGETS _native LIBRARY DESTINATION tiffin)
if(TARGET tiffin_cuda)
  install(TARGETS tiffin_cuda LIBRARY DESTINATION tiffin)
endif()
# For libraries outside the loader's own folders.
set_target_properties(tiffin_cli _native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(NOT TIFFIN_BUNDLE_LIBRARIES)
  return()
endif()

find_program(PATCHELF patchelf)
if(NOT PATCHELF)
  message(FATAL_ERROR "patchelf is missing. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install patchelf\n"
                      "For a wheel that runs on this machine only, give pip this instead:\n"
                      "  --config-settings cmake.define.TIFFIN_BUNDLE_LIBRARIES=OFF")
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)
set(bundle ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/bundle.py --patchelf ${PATCHELF}
  --command ${SKBUILD_SCRIPTS_DIR}/tiffin
  --module ${SKBUILD_PLATLIB_DIR}/tiffin/$<TARGET_FILE_NAME:_native>
  --licences ${SKBUILD_METADATA_DIR}/licenses/third-party)
list(JOIN bundle "]] [[" quoted)
install(CODE "execute_process(COMMAND [[${quoted}]] COMMAND_ERROR_IS_FATAL ANY)")
