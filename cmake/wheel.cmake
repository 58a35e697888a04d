# The binaries of the wheel that is being built: tiffin or tiffin-mooncake. Both are built in one
# folder, so the second reuses the objects of the first.
option(TIFFIN_BUNDLE_LIBRARIES "Put the libraries that a plain system lacks into the wheel" ON)

string(REPLACE "-" "_" package ${SKBUILD_PROJECT_NAME})
set(binaries ${package}_extension)
set(command_option "")
install(TARGETS ${package}_extension LIBRARY DESTINATION ${package})
if(package STREQUAL "tiffin")
  list(APPEND binaries tiffin_cli)
  set(command_option --command ${SKBUILD_SCRIPTS_DIR}/tiffin)
  install(TARGETS tiffin_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
add_custom_target(wheel_binaries)
add_dependencies(wheel_binaries ${binaries})
# An extension looks for the CUDA module in its own folder.
if(TARGET tiffin_cuda)
  add_dependencies(wheel_binaries tiffin_cuda)
  install(TARGETS tiffin_cuda LIBRARY DESTINATION ${package})
endif()
# Lets the loader find libraries that are outside its default folders.
set_target_properties(${binaries} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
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
  ${command_option}
  --module ${SKBUILD_PLATLIB_DIR}/${package}/$<TARGET_FILE_NAME:${package}_extension>
  --licences ${SKBUILD_METADATA_DIR}/licenses/third-party)
list(JOIN bundle "]] [[" quoted)
install(CODE "execute_process(COMMAND [[${quoted}]] COMMAND_ERROR_IS_FATAL ANY)")
