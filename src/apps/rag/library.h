// The state that all requests of the document service share.
#pragma once

#include <mutex>

#include "apps/rag/prefills.h"
#include "apps/rag/prefixes.h"

namespace tiffin::service {

struct Library {
  Library(const Client& records, std::string_view records_namespace, Engine reached,
          std::string system_prompt)
      : store(records),
        engine(std::move(reached)),
        prompter(engine, std::move(system_prompt)),
        catalog(store),
        prefills(store, catalog, engine),
        prefixes(store, records_namespace) {}

  Client store;
  Engine engine;
  Prompter prompter;
  Catalog catalog;
  Prefills prefills;
  Prefixes prefixes;
  std::timed_mutex deletions;  // Serializes deletions.
};

}  // namespace tiffin::service
