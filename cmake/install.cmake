# `cmake --install`: the command, and the library for find_package(tiffin).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# tiffin, and each folder that it reaches.
set(libraries "")
set(pending tiffin)
while(pending)
  list(POP_FRONT pending library)
  if(NOT library IN_LIST libraries)
    list(APPEND libraries ${library})
    get_target_property(used ${library} INTERFACE_LINK_LIBRARIES)
    list(FILTER used INCLUDE REGEX "^tiffin_")
    list(APPEND pending ${used})
  endif()
endwhile()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tiffin)
install(TARGETS ${libraries} EXPORT tiffin-targets
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/tiffin
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT tiffin-targets NAMESPACE tiffin:: DESTINATION ${package_folder})
write_basic_package_version_file(tiffin-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/tiffin-config.cmake ${PROJECT_BINARY_DIR}/tiffin-config-version.cmake
  DESTINATION ${package_folder})
install(DIRECTORY include/tiffin TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(TARGETS tiffin_cli)
if(TARGET tiffin_cuda)
  install(TARGETS tiffin_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
