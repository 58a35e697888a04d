#include "protocol/s3/replies.h"

#include <pugixml.hpp>

namespace tiffin::s3 {

std::optional<ListPage> parse_list_page(std::string_view xml, std::string_view prefix) {
  pugi::xml_document document;
  if (!document.load_buffer(xml.data(), xml.size())) return std::nullopt;
  const pugi::xml_node result = document.child("ListBucketResult");
  const std::string_view is_truncated = result.child_value("IsTruncated");
  ListPage page;
  if (is_truncated == "true") page.next_token = result.child_value("NextContinuationToken");
  if (is_truncated != "false" && page.next_token.empty()) return std::nullopt;
  for (const pugi::xml_node object : result.children("Contents")) {
    const std::string_view key = object.child_value("Key");
    if (!key.starts_with(prefix)) return std::nullopt;
    page.objects.push_back({std::string(key.substr(prefix.size())),
                            object.child("Size").text().as_ullong(),
                            unquoted_etag(object.child_value("ETag"))});
  }
  return page;
}

ErrorReply parse_error(std::string_view xml) {
  constexpr std::size_t kMaxText = 200;
  pugi::xml_document document;
  document.load_buffer(xml.data(), xml.size());
  const auto field = [&](const char* name) {
    return std::string(document.child("Error").child_value(name)).substr(0, kMaxText);
  };
  return {field("Code"), field("Message"), field("Region")};
}

std::string unquoted_etag(std::string etag) {
  std::erase(etag, '"');
  return etag;
}

}  // namespace tiffin::s3
