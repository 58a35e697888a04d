#include "apps/rag/inference.h"

#include <algorithm>

#include "apps/rag/text.h"

namespace tiffin::rag {
namespace {

constexpr std::size_t kDefaultAnswerTokens = 256;
constexpr std::chrono::seconds kAnswerReportTimeout{2};

double to_milliseconds(Clock::duration duration) {
  return static_cast<double>(duration / std::chrono::microseconds(100)) / 10;
}

}  // namespace

http::VoidOutcome Inference::start() {
  TIFFIN_TRY(find_documents());
  TIFFIN_LET(model, context_.prompt_builder.model(caller_));
  model_ = std::move(model);
  TIFFIN_LET(request, build_request());
  if (relocates_kv()) TIFFIN_TRY(refill());
  TIFFIN_LET(completion, context_.engine.complete(std::move(request), caller_));
  completion_ = std::move(completion);
  TIFFIN_LET(first, completion_->next());
  first_token_at_ = last_token_at_ = Clock::now();
  has_ended_ = !first;
  unread_ = std::move(first);
  return {};
}

http::Outcome<std::string> Inference::read() {
  while (!has_ended_ && (!unread_ || unread_->empty())) {
    TIFFIN_LET(chunk, completion_->next());
    has_ended_ = !chunk;
    if (chunk) last_token_at_ = Clock::now();
    unread_ = std::move(chunk);
  }
  std::string chunk = std::exchange(unread_, std::nullopt).value_or("");
  answer_ += chunk;
  return chunk;
}

http::Outcome<http::Json> Inference::finish() {
  TIFFIN_LET(report, wait_for_report());
  // KV that this request had to prefill saved no time, so it does not count as reused.
  std::size_t refilled_tokens = is_preamble_refilled_ ? model_.preamble.size() : 0;
  http::Json documents = http::Json::array();
  for (std::size_t i = 0; i < passages_.size(); ++i) {
    const Passage& passage = passages_[i];
    const std::size_t loaded = report.document_tokens[i];
    const bool is_refilled = refilled_texts_.contains(passage.document.digest);
    if (is_refilled) refilled_tokens += loaded;
    documents.push_back({{"id", passage.document.id},
                         {"title", passage.document.title},
                         {"tokens", passage.tokens.size()},
                         {"reused_tokens", is_refilled ? 0 : loaded},
                         {"refilled", is_refilled}});
  }
  return http::Json{
      {"text", answer_},
      {"finish_reason", completion_->finish_reason()},
      {"model", model_.card.name},
      {"mode", report.mode},
      {"fallback", report.fallback.empty() ? http::Json() : http::Json(report.fallback)},
      {"ttft_ms", to_milliseconds(first_token_at_ - started_at_)},
      {"total_ms", to_milliseconds(last_token_at_ - started_at_)},
      {"prompt_tokens", prompt_tokens_},
      {"completion_tokens", completion_->tokens()},
      {"reused_tokens", report.reused_tokens - std::min(report.reused_tokens, refilled_tokens)},
      {"documents", std::move(documents)}};
}

http::VoidOutcome Inference::find_documents() {
  std::vector<std::string> digests;
  for (const std::string& id : question_.document_ids) {
    TIFFIN_LET(document, context_.catalog.find(id));
    digests.push_back(document.digest);
    passages_.push_back({std::move(document)});
  }
  if (question_.uses_cache && !digests.empty()) {
    // A failure costs only reuse, since the engine then stores nothing.
    Result<PrefixScope> scope = context_.prefixes.scope_for(digests);
    if (scope.ok()) scope_ = std::move(*scope);
  }
  use_guard_ = context_.prefixes.mark_in_use(std::move(digests));
  for (const std::string& id : question_.document_ids) TIFFIN_TRY(context_.catalog.find(id));
  return {};
}

http::Outcome<http::Json> Inference::build_request() {
  Tokens prompt = model_.preamble;
  http::Json spans = http::Json::array();
  for (Passage& passage : passages_) {
    TIFFIN_LET(text, context_.catalog.read_text(passage.document));
    TIFFIN_LET(tokens, context_.prompt_builder.tokenize_document(model_, text, caller_));
    spans.push_back({prompt.size(), prompt.size() + tokens.size()});
    append(prompt, tokens);
    passage.tokens = std::move(tokens);
    if (prompt.size() >= model_.max_tokens) return too_long(prompt.size(), 1);
  }
  TIFFIN_LET(task, context_.prompt_builder.tokenize(model_, question_.task, caller_));
  append(prompt, task);
  append(prompt, model_.tail);
  prompt_tokens_ = prompt.size();

  http::Json request = question_.sampling;
  const std::size_t remaining_tokens =
      model_.max_tokens - std::min(model_.max_tokens, prompt.size());
  const std::size_t answer_tokens = request.value(
      "max_tokens", std::clamp<std::size_t>(remaining_tokens, 1, kDefaultAnswerTokens));
  if (answer_tokens > remaining_tokens) return too_long(prompt.size(), answer_tokens);
  request.emplace("temperature", 0);
  request.update({{"model", model_.card.name}, {"prompt", prompt}, {"max_tokens", answer_tokens}});
  if (!question_.uses_cache) {
    // A unique salt bypasses the engine's own prefix cache too.
    request["cache_salt"] = random_id();
    request["kv_transfer_params"] = {{"skip_load", true}, {"skip_save", true}};
    return request;
  }
  report_name_ = random_id();
  // A deletion would miss a document's blocks if they were saved in the engine's usual namespace.
  if (!passages_.empty()) request["kv_transfer_params"]["skip_save"] = true;
  http::Json& document_request = request["kv_transfer_params"]["tiffin"];
  document_request = {
      {"mode", question_.mode}, {"documents", std::move(spans)}, {"report", report_name_}};
  if (question_.share) document_request["share"] = *question_.share;
  if (scope_)
    document_request["prefixes"] = {{"namespace", scope_->namespace_name},
                                    {"epoch", scope_->epoch}};
  return request;
}

http::Problem Inference::too_long(std::size_t prompt_tokens, std::size_t answer_tokens) const {
  return problem(http::kBadRequest,
                 "the prompt needs at least {} tokens and the answer {}, but the model's length is "
                 "{}; pick fewer documents, or lower max_tokens",
                 prompt_tokens, answer_tokens, model_.max_tokens);
}

// Prefills the documents whose KV is missing. An engine such as vLLM loads only a prefix, so one
// evicted document would prevent the reuse of all that follow it.
http::VoidOutcome Inference::refill() {
  PrefillManager& prefills = context_.prefills;
  const auto needs_engine = [&](const Passage& passage) {
    return prefills.needs_engine(prefills.find(passage.document), passage.tokens, model_);
  };
  if (std::ranges::none_of(passages_, needs_engine)) return {};
  for (const Passage& passage : passages_) prefills.touch(prefills.find(passage.document));
  for (const Passage& passage : passages_) {
    TIFFIN_TRY(caller_.check());
    const auto computed = prefills.ensure(passage.document, passage.tokens, model_, caller_);
    // A failure to store costs only reuse. Stop, since the other prefills would fail the same way.
    if (computed.ok() ? computed->failed : computed.error().status == http::kInsufficientStorage) {
      break;
    }
    TIFFIN_TRY(computed);
    if (computed->document) refilled_texts_.insert(passage.document.digest);
    is_preamble_refilled_ |= computed->preamble;
  }
  return {};
}

http::Outcome<ConnectorReport> Inference::wait_for_report() {
  ConnectorReport report{"exact"};
  if (question_.uses_cache) {
    TIFFIN_LET(received,
               receive_report(context_.store, report_name_, kAnswerReportTimeout, caller_));
    report = std::move(received);
  }
  report.document_tokens.resize(passages_.size());
  const auto is_unused = [](std::size_t tokens) { return tokens == 0; };
  // In repair mode a whole document may be recomputed, and with a share of 1 all of them are.
  const bool expects_reuse =
      report.mode == "fast" || (report.mode == "repair" && question_.share != 1.0 &&
                                std::ranges::all_of(report.document_tokens, is_unused));
  for (std::size_t i = 0; expects_reuse && i < passages_.size(); ++i) {
    if (is_unused(report.document_tokens[i])) context_.prefills.mark_suspect(passages_[i].document);
  }
  return report;
}

}  // namespace tiffin::rag
