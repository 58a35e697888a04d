#include "apps/http/access.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>

#include "apps/http/peer.h"
#include "protocol/transport/secret.h"

namespace tiffin::http {
namespace {

bool equals_ignore_case(std::string_view one, std::string_view other) {
  const auto lower = [](unsigned char character) { return std::tolower(character); };
  return std::ranges::equal(one, other, {}, lower, lower);
}

std::string_view without_port(std::string_view authority) {
  return authority.ends_with(']') ? authority : authority.substr(0, authority.rfind(':'));
}

bool has_bearer_token(std::string_view authorization, std::string_view token) {
  constexpr std::string_view kScheme = "Bearer ";
  if (!equals_ignore_case(authorization.substr(0, kScheme.size()), kScheme)) return false;
  // Compare fixed-length signatures, so that timing does not reveal the token's length.
  return transport::is_same_signature(
      transport::sign(token, "bearer", authorization.substr(kScheme.size())),
      transport::sign(token, "bearer", token));
}

}  // namespace

bool is_loopback_host(std::string_view host) {
  in_addr address{};
  if (::inet_pton(AF_INET, std::string(host).c_str(), &address) == 1) {
    return ntohl(address.s_addr) >> 24U == IN_LOOPBACKNET;
  }
  return equals_ignore_case(host, "localhost") || host == "[::1]";
}

VoidOutcome AccessPolicy::authorize(const Headers& headers, int socket, bool needs_token) const {
  if (!token.empty()) {
    // Other sites cannot know the token, so a valid token is sufficient, even behind a proxy.
    if (!needs_token || has_bearer_token(headers.authorization, token)) return {};
    if (!allows_own_user || !is_local || !headers.authorization.empty() || headers.is_forwarded ||
        !is_from_own_user(socket)) {
      return problem(kUnauthorized,
                     "the token is missing or wrong; send 'Authorization: Bearer TOKEN'");
    }
  }
  // The user's browser also sends requests for other sites. Checking Origin is not enough, because
  // a site can make its own name resolve to loopback (DNS rebinding), so Host is checked too.
  const std::string_view host = without_port(headers.host);
  if (is_local && !is_loopback_host(host) && !equals_ignore_case(host, own_host)) {
    return problem(
        kForbidden,
        "this node does not answer to the name '{}'; call it localhost, or send its token",
        printable(host));
  }
  const auto is_own_origin = [&](std::string_view scheme) {
    return equals_ignore_case(headers.origin, fmt::format("{}://{}", scheme, headers.host));
  };
  if (headers.origin.empty() || is_own_origin("http") || is_own_origin("https")) return {};
  return problem(kForbidden, "a page of '{}' may not call this node; use the node's own page",
                 printable(headers.origin));
}

}  // namespace tiffin::http
