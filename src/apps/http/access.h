// Authorizes HTTP requests, by bearer token or by the caller's user id. Rejects cross-site ones.
#pragma once

#include <string>
#include <string_view>

#include "apps/http/outcome.h"

namespace tiffin::http {

// Whether `host`, as written in a URL, is "localhost" or a loopback address. Does no DNS lookup.
bool is_loopback_host(std::string_view host);

struct AccessPolicy {
  struct Headers {
    std::string_view authorization;
    std::string_view host;
    std::string_view origin;
    bool is_forwarded = false;  // The request has a proxy's header, such as X-Forwarded-For.
  };

  VoidOutcome authorize(const Headers& headers, int socket, bool needs_token) const;

  std::string token;     // If empty, no token is required.
  std::string own_host;  // The host as given to --http.
  bool is_local = true;
  bool allows_own_user = false;  // On loopback, this process's user needs no token.
};

}  // namespace tiffin::http
