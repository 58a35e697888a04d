// The files of src/apps/rag/assets, which cmake/assets.cmake compiles in.
#pragma once

#include <span>
#include <string_view>

namespace tiffin::service {

struct Asset {
  std::string_view path;
  std::string_view content_type;
  std::string_view content;
};

std::span<const Asset> assets();

}  // namespace tiffin::service
