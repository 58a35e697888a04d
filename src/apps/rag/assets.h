// The web page's static files. cmake/assets.cmake compiles them in from src/apps/rag/assets.
#pragma once

#include <span>
#include <string_view>

namespace tiffin::rag {

struct Asset {
  std::string_view path;
  std::string_view content_type;
  std::string_view content;
};

std::span<const Asset> assets();

}  // namespace tiffin::rag
