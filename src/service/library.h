#pragma once

#include "service/prefills.h"

namespace tiffin::service {

// What all requests share.
struct Library {
  Library(const Client& records, Engine reached, std::string system_prompt)
      : store(records),
        engine(std::move(reached)),
        prompter(engine, std::move(system_prompt)),
        catalog(store),
        prefills(store, catalog, engine, prompter) {}

  Client store;
  Engine engine;
  Prompter prompter;
  Catalog catalog;
  Prefills prefills;
};

}  // namespace tiffin::service
