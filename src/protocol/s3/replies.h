// Decodes the XML replies of S3.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tiffin::s3 {

struct ListedObject {
  std::string name;  // Without the prefix that was listed.
  std::uint64_t size = 0;
  std::string etag;  // Without quotes.
};

struct ListPage {
  std::vector<ListedObject> objects;  // In the order of their names.
  std::string next_token;             // Empty on the last page.
};

struct ErrorReply {
  std::string code;
  std::string message;
  std::string region;  // The bucket's region, if the request named another.
};

// Returns nothing unless `xml` is a whole page of a listing of `prefix`. A part of one must not
// pass, because what a listing lacks is taken to be deleted.
std::optional<ListPage> parse_list_page(std::string_view xml, std::string_view prefix);
// The fields are empty if `xml` is something else.
ErrorReply parse_error(std::string_view xml);
std::string unquoted_etag(std::string etag);

}  // namespace tiffin::s3
