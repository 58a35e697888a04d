// What the engine's connector did for a request. It tells that through the store.
#pragma once

#include "apps/http/caller.h"
#include "tiffin/client.h"

namespace tiffin::service {

// Where a document's KV is.
struct Whereabouts {
  bool operator==(const Whereabouts&) const = default;

  std::string space;
  std::vector<std::string> keys;
  std::vector<std::string> preamble_keys;  // Other documents need them too.
};

struct Report {
  std::string mode;
  std::string fallback;  // Why that is not the mode asked for, or why nothing was stored.
  std::size_t reused_tokens = 0;
  std::vector<std::size_t> document_tokens;  // Reused, of each.
  Whereabouts kv;
  bool has_arrived = false;
};

// Waits for the report and removes it. With none in time, or a garbled one, `fallback` says so.
http::Outcome<Report> take_report(const Client& store, const std::string& name,
                                  std::chrono::seconds patience, const http::Caller& caller);

}  // namespace tiffin::service
