// Answers one question: builds the prompt from its documents, calls the engine, and reports timing
// and KV reuse.
#pragma once

#include "apps/rag/requests.h"
#include "apps/rag/service_context.h"

namespace tiffin::rag {

// Not thread-safe.
class Inference {
 public:
  Inference(ServiceContext& context, Question question, http::Caller caller)
      : context_(context), question_(std::move(question)), caller_(std::move(caller)) {}

  // Blocks until the first token, so that most failures occur before the HTTP status is sent.
  http::VoidOutcome start();
  // Returns the next chunk of the answer, or an empty string at its end.
  http::Outcome<std::string> read();
  // Call after the last read(). Returns the whole answer, with its timing and reuse.
  http::Outcome<http::Json> finish();

 private:
  struct Passage {
    Document document;
    Tokens tokens;
  };

  bool relocates_kv() const { return question_.uses_cache && question_.mode != "exact"; }
  http::VoidOutcome find_documents();
  http::Outcome<http::Json> build_request();
  http::Problem too_long(std::size_t prompt_tokens, std::size_t answer_tokens) const;
  http::VoidOutcome refill();
  http::Outcome<ConnectorReport> wait_for_report();

  ServiceContext& context_;
  Question question_;
  http::Caller caller_;
  Time started_at_ = Clock::now();
  std::string report_name_;
  ModelInfo model_;
  PrefixTracker::UseGuard use_guard_;
  std::optional<PrefixScope> scope_;
  std::vector<Passage> passages_;
  std::size_t prompt_tokens_ = 0;
  std::set<std::string> refilled_texts_;  // Their digests.
  bool is_preamble_refilled_ = false;

  std::unique_ptr<Completion> completion_;
  std::optional<std::string> unread_;
  bool has_ended_ = false;
  std::string answer_;
  Time first_token_at_;
  Time last_token_at_;
};

}  // namespace tiffin::rag
