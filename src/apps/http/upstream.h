// Lets a request handler call an upstream server, and maps the call's failures to HTTP statuses.
#pragma once

#include <chrono>
#include <string>

#include "apps/http/caller.h"
#include "protocol/http/client.h"

namespace tiffin::http {

struct Upstream {
  // Normalizes and validates `url`. Beyond loopback, http:// needs `allows_plaintext`.
  static Result<Upstream> create(std::string name, std::string url, std::string key,
                                 bool allows_plaintext);

  std::string name;  // The server's name in error messages.
  std::string url;
  std::string key;           // Sent as a bearer token, if not empty.
  std::string ca_file = {};  // PEM. If not empty, no other CA is trusted.
};

// One request, whose response is read as it arrives. Destroying the object closes the connection.
// Not thread-safe.
class UpstreamCall {
 public:
  // The method is GET if `json` is empty, and otherwise POST. A read fails if no data arrives for
  // `idle_timeout`, or if `caller` is cancelled.
  UpstreamCall(const Upstream& upstream, std::string_view path, const std::string& json,
               std::chrono::seconds idle_timeout, Caller caller);

  // Returns the next bytes of the body, or an empty string at its end.
  Outcome<std::string> read();
  Outcome<std::string> read_all();
  // Valid after the first read.
  long status() const { return client_.status(); }

 private:
  Problem translate(const ClientError& error) const;

  const Upstream& upstream_;
  std::chrono::seconds idle_timeout_;
  Caller caller_;
  Client client_;
};

}  // namespace tiffin::http
