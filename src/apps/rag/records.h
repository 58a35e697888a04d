// The service's own state: hard-pinned objects, each a line of JSON and then a payload.
#pragma once

#include <functional>

#include "apps/http/route.h"
#include "tiffin/client.h"

namespace tiffin::service {

inline constexpr std::size_t kMaxDocuments = 10'000;
inline constexpr std::chrono::seconds kSlowCallTimeout{60};

// Those of one kind. Safe for any number of threads.
class Records {
 public:
  Records(Client store, std::string_view kind) : store_(std::move(store)), prefix_(kind) {
    prefix_ += '/';
  }

  using Take = std::function<void(const std::string& name, const http::Json& header,
                                  std::string_view payload)>;

  // Searches the whole store, so it is for the start alone. Logs and skips a record that is
  // damaged, or whose header makes `take` throw.
  Status load(const Take& take) const;

  Status write(std::string_view name, http::Json header, std::string_view payload) const;
  // Returns once the record is on disk, if the node has one.
  Status make_durable(std::string_view name, const CallOptions& call) const;
  Result<std::optional<std::string>> payload(std::string_view name) const;
  Status remove(std::string_view name) const;

 private:
  std::string key_of(std::string_view name) const { return prefix_ + std::string(name); }

  Client store_;
  std::string prefix_;
};

inline std::string_view chars_of(const View& view) {
  return {reinterpret_cast<const char*>(view.bytes().data()), view.bytes().size()};
}

}  // namespace tiffin::service
