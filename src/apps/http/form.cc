#include "apps/http/form.h"

#include <microhttpd.h>

namespace tiffin::http {
namespace {

constexpr std::size_t kFormBufferBytes = std::size_t{64} << 10U;

MHD_Result collect_part(void* collected, MHD_ValueKind /*kind*/, const char* name,
                        const char* file_name, const char* content_type, const char* /*encoding*/,
                        const char* bytes, std::uint64_t offset, std::size_t count) {
  auto& parts = *static_cast<std::vector<FormPart>*>(collected);
  const auto text = [](const char* pointer) { return pointer == nullptr ? "" : pointer; };
  // A part gets offset 0 twice if libmicrohttpd's buffer ends just before the part's content.
  const bool has_started =
      !parts.empty() && parts.back().name == text(name) && parts.back().content.empty();
  if (offset == 0 && !has_started) {
    if (parts.size() == kMaxFormParts) return MHD_NO;
    parts.push_back({text(name), text(file_name), text(content_type)});
  }
  parts.back().content.append(bytes, count);
  return MHD_YES;
}

}  // namespace

Outcome<std::vector<FormPart>> read_form(MHD_Connection* connection, std::string_view body) {
  std::vector<FormPart> parts;
  MHD_PostProcessor* const reader =
      ::MHD_create_post_processor(connection, kFormBufferBytes, collect_part, &parts);
  if (reader != nullptr) {
    const bool is_read = ::MHD_post_process(reader, body.data(), body.size()) == MHD_YES;
    const bool is_complete = ::MHD_destroy_post_processor(reader) == MHD_YES;
    if (is_read && is_complete) return parts;
  }
  return problem(
      kBadRequest,
      "the form is malformed, or has over {} parts; send it as `curl -F file=@PATH` does",
      kMaxFormParts);
}

}  // namespace tiffin::http
