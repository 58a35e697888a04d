// The document service, as routes for the node's HTTP server. See docs/guides/service.md.
#pragma once

#include <chrono>

#include "apps/rag/record_store.h"

namespace tiffin::rag {

struct EngineOptions {
  std::string url;  // If empty, documents can be read and deleted, but not added or asked about.
  std::string key;
  std::string model;                  // If empty, the first that the engine lists.
  std::chrono::seconds timeout{300};  // The longest wait for data from the engine.
  std::string ca_file;                // If empty, the system's CAs are trusted.
  bool allows_plaintext = false;      // Allows http:// beyond loopback.
};

struct ServiceOptions {
  EngineOptions engine;
  std::string system_prompt = "You are a helpful assistant. Answer from the documents.";
  std::string records_namespace = "tiffin-documents";
  bool has_disk = false;
};

// Loads the stored documents. The returned routes own the service. The engine may still be down.
Result<std::vector<http::Route>> open_service(const Client& store, const ServiceOptions& options);

}  // namespace tiffin::rag
