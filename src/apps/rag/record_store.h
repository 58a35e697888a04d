// Persists the service's state as hard-pinned objects, each a line of JSON followed by a payload.
#pragma once

#include <functional>

#include "apps/http/route.h"
#include "tiffin/client.h"

namespace tiffin::rag {

inline constexpr std::size_t kMaxDocuments = 10'000;
inline constexpr std::chrono::seconds kSlowCallTimeout{60};

// Stores the records of one kind, under the key prefix "KIND/". Thread-safe.
class RecordStore {
 public:
  RecordStore(Client store, std::string_view kind) : store_(std::move(store)), prefix_(kind) {
    prefix_ += '/';
  }

  using Visitor = std::function<void(const std::string& name, const http::Json& header,
                                     std::string_view payload)>;

  // Scans the whole store, so call it only at startup. Logs and skips a record that is corrupt, or
  // whose header makes `visit` throw.
  Status load(const Visitor& visit) const;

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

inline std::string_view as_text(const View& view) {
  return {reinterpret_cast<const char*>(view.bytes().data()), view.bytes().size()};
}

}  // namespace tiffin::rag
