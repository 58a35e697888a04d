// Who may call the server.
#pragma once

#include <string>
#include <string_view>

#include "apps/http/outcome.h"

namespace tiffin::http {

// "localhost" or a loopback address, as a URL writes it. It asks no resolver.
bool names_loopback(std::string_view host);

struct Access {
  struct Headers {
    std::string_view authorization;
    std::string_view host;
    std::string_view origin;
    bool is_forwarded = false;  // A proxy says that it speaks for someone else.
  };

  Done admit(const Headers& headers, int socket, bool needs_token) const;

  std::string token;     // Empty: none is asked for.
  std::string own_host;  // As the operator wrote it.
  bool is_local = true;
  bool admits_own_user = false;  // On loopback, without the token.
};

}  // namespace tiffin::http
