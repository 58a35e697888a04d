// The state that all requests of the document service share.
#pragma once

#include <mutex>

#include "apps/rag/prefill_manager.h"
#include "apps/rag/prefix_tracker.h"

namespace tiffin::rag {

struct ServiceContext {
  ServiceContext(const Client& records, std::string_view records_namespace,
                 EngineClient engine_client, std::string system_prompt)
      : store(records),
        engine(std::move(engine_client)),
        prompt_builder(engine, std::move(system_prompt)),
        catalog(store),
        prefills(store, catalog, engine),
        prefixes(store, records_namespace) {}

  Client store;
  EngineClient engine;
  PromptBuilder prompt_builder;
  DocumentCatalog catalog;
  PrefillManager prefills;
  PrefixTracker prefixes;
  std::timed_mutex deletion_mutex;  // Serializes deletions.
};

}  // namespace tiffin::rag
