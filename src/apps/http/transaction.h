// Handles one HTTP request, from its headers to the end of its response.
#pragma once

#include <span>

#include "apps/http/access.h"
#include "apps/http/route.h"
#include "util/clock.h"

struct MHD_Connection;

namespace tiffin::http {

inline constexpr std::chrono::seconds kIdleTimeout{30};

// Runs on the connection's thread. The public methods return false to close the connection.
class Transaction {
 public:
  Transaction(MHD_Connection* connection, std::stop_token stopping);

  bool begin(std::string_view method, std::string_view path, const AccessPolicy& access,
             std::span<const Route> routes);
  bool receive(std::string_view bytes);
  bool respond();

 private:
  std::string_view header(const char* name) const;
  VoidOutcome choose_route(std::string_view method, std::string_view path,
                           std::span<const Route> routes);
  Outcome<Response> handle();
  ssize_t read_stream(std::span<char> buffer);
  void restart_idle_timeout();

  MHD_Connection* connection_;
  Time started_at_ = Clock::now();
  const Route* route_ = nullptr;
  std::string allowed_methods_;
  VoidOutcome precheck_;
  std::uint64_t received_bytes_ = 0;
  Request request_;
  Response response_;
  std::size_t streamed_bytes_ = 0;  // How much of the current chunk has been sent.
};

}  // namespace tiffin::http
