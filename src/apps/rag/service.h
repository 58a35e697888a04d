// The document service, as routes for the node's HTTP server. See docs/guides/service.md.
#pragma once

#include "apps/rag/engine_client.h"
#include "apps/rag/record_store.h"

namespace tiffin::rag {

struct ServiceOptions {
  EngineOptions engine;
  std::string system_prompt = "You are a helpful assistant. Answer from the documents.";
  std::string records_namespace = "tiffin-documents";
  bool has_disk = false;
};

// Loads the stored documents. The returned routes own the service. The engine may still be down.
Result<std::vector<http::Route>> open_service(const Client& store, const ServiceOptions& options);

}  // namespace tiffin::rag
