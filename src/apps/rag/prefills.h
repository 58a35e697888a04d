// Each text's own KV: has the engine make it, knows where it is, and removes it.
//
// The KV is not pinned, so any of it may be gone. What is known of a text lives as long as a
// document has that text: whoever ends either calls drop_if_unused() afterwards.
#pragma once

#include <condition_variable>
#include <set>

#include "apps/rag/catalog.h"
#include "apps/rag/prompter.h"
#include "apps/rag/reports.h"
#include "util/clock.h"

namespace tiffin::service {

struct Prefill {
  bool has_failed() const { return kv.keys.empty() || !fallback.empty(); }

  std::string model;  // Its digest.
  std::size_t tokens = 0;
  std::string tokens_digest;
  Whereabouts kv;
  std::string fallback;  // Why there is no KV, or only a part of it.
  // Names a prefill that was begun and not reported, whose keys are therefore unknown.
  std::string unreported;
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
  Prefills(const Client& store, const Catalog& catalog, const Engine& engine)
      : store_(store), records_(store, "prefill"), catalog_(catalog), engine_(engine) {}
  // After the catalog.
  Status load();

  // Empty if the text was never prefilled.
  Prefill find(const Document& document) const;
  bool is_stored(const Prefill& prefill) const;
  bool is_under_way(const Document& document) const;

  // Whether ensure() would ask the engine.
  bool needs_engine(const Prefill& prefill, const Tokens& tokens, const Model& model) const;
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
  http::Outcome<Refill> refill(const Document& document, const Tokens& tokens, const Model& model,
                               const http::Caller& caller);
  Status note_unreported(const std::string& digest, const std::string& attempt);
  http::Outcome<Report> compute(const Tokens& tokens, const Model& model,
                                const http::Caller& caller) const;
  Status replace(const std::string& digest, const Prefill& prefill);
  Status write(const std::string& digest, const Prefill& prefill) const;

  Client store_;
  Records records_;
  const Catalog& catalog_;
  const Engine& engine_;

  mutable std::mutex mutex_;  // Guards all below and the changes of records, but no prefill.
  std::map<std::string, Prefill> known_;
  std::set<std::string> under_way_;
  std::condition_variable turn_ended_;
};

}  // namespace tiffin::service
