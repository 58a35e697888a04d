// Has the engine prefill each document text, records the keys of the resulting KV, and removes it.
//
// The KV is not pinned, so it may be evicted. A text's record lasts as long as some document has
// that text, so drop_if_unused() must be called after each deletion and after each prefill.
#pragma once

#include <condition_variable>
#include <set>

#include "apps/rag/catalog.h"
#include "apps/rag/prompt_builder.h"
#include "apps/rag/reports.h"
#include "util/clock.h"

namespace tiffin::rag {

struct Prefill {
  bool has_failed() const { return kv.keys.empty() || !fallback.empty(); }

  std::string model;  // ModelInfo::digest.
  std::size_t tokens = 0;
  std::string tokens_digest;
  KvLocation kv;
  std::string fallback;  // Why there is no KV, or only a part of it.
  // Identifies a prefill that started but was never reported, so that its keys are unknown.
  std::string unreported;
  Time retry_at;  // After a useless prefill, only an eviction triggers another before this time.
  bool is_suspect = false;
};

// Which parts the engine had to compute.
struct RefillResult {
  bool document = false;
  bool preamble = false;
  bool failed = false;
};

// Thread-safe.
class PrefillManager {
 public:
  PrefillManager(const Client& store, const DocumentCatalog& catalog, const EngineClient& engine)
      : store_(store), records_(store, "prefill"), catalog_(catalog), engine_(engine) {}
  // The catalog must be loaded first.
  Status load();

  // Returns a default Prefill if the text was never prefilled.
  Prefill find(const Document& document) const;
  bool is_stored(const Prefill& prefill) const;
  bool is_in_progress(const Document& document) const;

  // Whether ensure() would call the engine.
  bool needs_engine(const Prefill& prefill, const Tokens& tokens, const ModelInfo& model) const;
  http::Outcome<RefillResult> ensure(const Document& document, const Tokens& tokens,
                                     const ModelInfo& model, const http::Caller& caller);
  // Marks the KV as recently used, so that prefilling other documents evicts it last.
  void touch(const Prefill& prefill) const;
  // Call when the engine did not find this KV. The weights may have changed under the same name.
  void mark_suspect(const Document& document);
  Status make_durable(const Document& document, const http::Caller& caller) const;
  Status drop_if_unused(const std::string& digest);

 private:
  class PrefillLock;

  bool has_all(const std::string& namespace_name, const std::vector<std::string>& keys) const;
  Status remove_keys(const std::string& namespace_name, const std::vector<std::string>& keys) const;
  http::Outcome<RefillResult> refill(const Document& document, const Tokens& tokens,
                                     const ModelInfo& model, const http::Caller& caller);
  Status record_unreported(const std::string& digest, const std::string& attempt);
  http::Outcome<ConnectorReport> compute(const Tokens& tokens, const ModelInfo& model,
                                         const http::Caller& caller) const;
  Status replace(const std::string& digest, const Prefill& prefill);
  Status write(const std::string& digest, const Prefill& prefill) const;

  Client store_;
  RecordStore records_;
  const DocumentCatalog& catalog_;
  const EngineClient& engine_;

  // Guards the members below and record writes. Not held during a prefill.
  mutable std::mutex mutex_;
  std::map<std::string, Prefill> by_digest_;
  std::set<std::string> in_progress_;
  std::condition_variable prefill_ended_;
};

}  // namespace tiffin::rag
