// The document service, as routes for the node's HTTP server. docs/service.md describes them.
#pragma once

#include <chrono>

#include "apps/rag/records.h"

namespace tiffin::service {

struct EngineOptions {
  std::string url;  // Empty: documents can be read and deleted, but not added or asked about.
  std::string key;
  std::string model;                  // Empty: the first that the engine lists.
  std::chrono::seconds timeout{300};  // How long it may be silent.
  std::string ca_file;                // Empty: the system's authorities.
  bool allows_plaintext = false;      // Beyond loopback.
};

struct ServiceOptions {
  EngineOptions engine;
  std::string system_prompt = "You are a helpful assistant. Answer from the documents.";
  std::string records_namespace = "tiffin-documents";
  bool has_disk = false;
};

// Reads the documents that the store has. The routes own the service. The engine need not run yet.
Result<std::vector<http::Route>> open_service(const Client& store, const ServiceOptions& options);

}  // namespace tiffin::service
