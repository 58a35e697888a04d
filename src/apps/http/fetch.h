// Calls to another server, by libcurl.
#pragma once

#include <curl/curl.h>

#include <array>
#include <chrono>
#include <memory>
#include <string>

#include "apps/http/caller.h"

namespace tiffin::http {

struct Upstream {
  // Completes `url`, and refuses http:// beyond loopback unless that is allowed.
  static Result<Upstream> at(std::string name, std::string url, std::string key,
                             bool allows_plaintext);

  std::string name;  // What errors call it.
  std::string url;
  std::string key;           // Sent as a bearer token, if not empty.
  std::string ca_file = {};  // PEM. If not empty, it alone says who may sign the certificate.
};

// One request, whose answer is read as it comes. Dropping it closes the connection. For one thread.
class Fetch {
 public:
  // GET if `json` is empty, or else POST. The server may be silent for `patience` at a time.
  Fetch(const Upstream& upstream, std::string_view path, const std::string& json,
        std::chrono::seconds patience, Caller caller);
  Fetch(const Fetch&) = delete;
  Fetch& operator=(const Fetch&) = delete;
  ~Fetch();

  // The next bytes of the body; none at its end.
  Outcome<std::string> read();
  Outcome<std::string> read_all();
  // Known after the first read.
  long status() const;

 private:
  static std::size_t append(char* bytes, std::size_t one, std::size_t count, void* self);
  Done advance();

  const Upstream& upstream_;
  std::chrono::seconds patience_;
  Caller caller_;
  CURLM* transfers_;
  CURL* transfer_;
  curl_slist* headers_ = nullptr;
  std::array<char, CURL_ERROR_SIZE> reason_{};
  std::string unread_;
  std::size_t received_bytes_ = 0;
  bool has_ended_ = false;
};

}  // namespace tiffin::http
