# Compiles the page and the OpenAPI description into the service, so that it needs no files.
set(type_of.html "text/html; charset=utf-8")
set(type_of.css "text/css; charset=utf-8")
set(type_of.js "text/javascript; charset=utf-8")
set(type_of.json "application/json")
set(type_of.svg "image/svg+xml")

file(GLOB asset_files CONFIGURE_DEPENDS src/apps/rag/assets/*.*)
list(FILTER asset_files INCLUDE REGEX "\\.(html|css|js|json|svg)$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${asset_files})
set(asset_rows "")
foreach(file ${asset_files})
  cmake_path(GET file FILENAME name)
  cmake_path(GET file EXTENSION extension)
  string(REPLACE "index.html" "" name ${name})
  file(READ ${file} content)
  string(APPEND asset_rows "{\"/${name}\", \"${type_of${extension}}\", R\"asset(${content})asset\"},\n")
endforeach()

file(CONFIGURE OUTPUT assets.cc @ONLY CONTENT [[
#include "apps/rag/assets.h"

std::span<const tiffin::rag::Asset> tiffin::rag::assets() {
  static const Asset all[] = {@asset_rows@};
  return all;
}
]])
target_sources(tiffin_rag PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/assets.cc)
# Apart, so that a change of the page does not compile the whole folder again.
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/assets.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
