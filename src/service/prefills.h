// Each text's tokens and KV: has the engine make them, knows where they are, and removes them.
//
// The KV is not pinned, so any of it may be gone. What is known of a text lives as long as a
// document has that text: whoever ends either calls drop_if_unused() afterwards.
#pragma once

#include <condition_variable>
#include <set>

#include "base/clock.h"
#include "service/catalog.h"
#include "service/prompter.h"
#include "service/reports.h"

namespace tiffin::service {

struct Prefill {
  std::string model;  // Its digest.
  std::size_t tokens = 0;
  Whereabouts kv;
  std::string fallback;  // Why there is no KV.
  Time retry_at;  // After a prefill that was in vain, only eviction causes another until then.
  bool is_doubted = false;
};

// What had to be computed.
struct Refill {
  bool document = false;
  bool preamble = false;
  bool failed = false;
};

// Safe for any number of threads.
class Prefills {
 public:
  Prefills(const Client& store, const Catalog& catalog, const Engine& engine,
           const Prompter& prompter)
      : store_(store),
        records_(store, "prefill"),
        catalog_(catalog),
        engine_(engine),
        prompter_(prompter) {}
  // After the catalog.
  Status load(const Log& log);

  // Empty if the text was never prefilled.
  Prefill find(const Document& document) const;
  bool is_stored(const Prefill& prefill) const;
  http::Outcome<Tokens> tokens_of(const Document& document, const Model& model,
                                  const http::Caller& caller) const;

  // Whether ensure() would ask the engine.
  bool needs_engine(const Prefill& prefill, const Model& model) const;
  http::Outcome<Refill> ensure(const Document& document, const Tokens& tokens, const Model& model,
                               const http::Caller& caller);
  // Counts as a use, so that making room for other documents takes this one last.
  void touch(const Prefill& prefill) const;
  // The engine did not find this KV: its weights may have changed under the same name.
  void doubt(const Document& document);
  Status make_durable(const Document& document, const http::Caller& caller) const;
  Status drop_if_unused(const std::string& digest);

 private:
  class Turn;

  bool has_all(const std::string& space, const std::vector<std::string>& keys) const;
  Status remove_keys(const std::string& space, const std::vector<std::string>& keys) const;
  http::Outcome<Prefill> compute(const Tokens& tokens, const Model& model,
                                 const http::Caller& caller) const;
  Status replace(const std::string& digest, const Prefill& prefill, const Tokens& tokens);

  Client store_;
  Records records_;
  const Catalog& catalog_;
  const Engine& engine_;
  const Prompter& prompter_;

  mutable std::mutex mutex_;  // Guards all below and the changes of records, but no prefill.
  std::map<std::string, Prefill> known_;
  std::set<std::string> under_way_;
  std::condition_variable turn_ended_;
};

}  // namespace tiffin::service
