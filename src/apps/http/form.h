// Parses multipart/form-data request bodies.
#pragma once

#include "apps/http/route.h"

struct MHD_Connection;

namespace tiffin::http {

inline constexpr std::size_t kMaxFormParts = 16;

// The boundary between the parts is taken from the connection's headers.
Outcome<std::vector<FormPart>> read_form(MHD_Connection* connection, std::string_view body);

}  // namespace tiffin::http
