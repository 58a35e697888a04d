#pragma once

#include <span>

#include "apps/http/access.h"
#include "apps/http/route.h"
#include "util/clock.h"

struct MHD_Connection;

namespace tiffin::http {

inline constexpr std::chrono::seconds kIdleTimeout{30};

// One request, from its headers to the end of its answer, on its connection's thread. The calls
// return false to have the connection closed.
class Transaction {
 public:
  Transaction(MHD_Connection* connection, std::stop_token stopping);

  bool begin(std::string_view method, std::string_view path, const Access& access,
             std::span<const Route> routes);
  bool receive(std::string_view bytes);
  bool answer();

 private:
  std::string_view header(const char* name) const;
  Done choose_route(std::string_view method, std::string_view path, std::span<const Route> routes);
  Outcome<Response> handle();
  ssize_t read_stream(std::span<char> buffer);
  void restart_idle_timeout();

  MHD_Connection* connection_;
  Time began_ = Clock::now();
  const Route* route_ = nullptr;
  std::string other_methods_;
  Done admission_;
  std::uint64_t received_bytes_ = 0;
  Request request_;
  Response response_;
  std::size_t streamed_bytes_ = 0;  // Of the piece that is in the response's body.
};

}  // namespace tiffin::http
