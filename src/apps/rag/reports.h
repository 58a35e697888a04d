// Reads the report in which the engine's connector describes what it did for a request. The
// connector delivers the report as an object in the store.
#pragma once

#include "apps/http/caller.h"
#include "tiffin/client.h"

namespace tiffin::rag {

struct KvLocation {
  bool operator==(const KvLocation&) const = default;

  std::string namespace_name;
  std::vector<std::string> keys;
  std::vector<std::string> preamble_keys;  // Shared with other documents.
};

struct ConnectorReport {
  std::string mode;
  std::string fallback;  // Why `mode` is not the requested one, or why nothing was stored.
  std::size_t reused_tokens = 0;
  std::vector<std::size_t> document_tokens;  // The reused tokens of each document.
  KvLocation kv;
  bool has_arrived = false;
};

// Waits for the report and removes it. If it is late or malformed, the result's `fallback` says so.
http::Outcome<ConnectorReport> receive_report(const Client& store, const std::string& name,
                                              std::chrono::seconds timeout,
                                              const http::Caller& caller);

}  // namespace tiffin::rag
