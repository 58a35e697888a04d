#include "apps/rag/inference.h"

#include <algorithm>

#include "apps/rag/text.h"

namespace tiffin::service {
namespace {

constexpr std::size_t kDefaultAnswerTokens = 256;
constexpr std::chrono::seconds kAnswerReportPatience{2};

double milliseconds_of(Clock::duration duration) {
  return static_cast<double>(duration / std::chrono::microseconds(100)) / 10;
}

}  // namespace

http::Done Inference::start() {
  TIFFIN_TRY(find_documents());
  TIFFIN_LET(model, library_.prompter.model(caller_));
  model_ = std::move(model);
  TIFFIN_LET(request, compose());
  if (moves_kv()) TIFFIN_TRY(refill());
  TIFFIN_LET(completion, library_.engine.complete(std::move(request), caller_));
  completion_ = std::move(completion);
  TIFFIN_LET(first, completion_->next());
  first_token_at_ = last_token_at_ = Clock::now();
  has_ended_ = !first;
  unread_ = std::move(first);
  return {};
}

http::Outcome<std::string> Inference::read() {
  while (!has_ended_ && (!unread_ || unread_->empty())) {
    TIFFIN_LET(piece, completion_->next());
    has_ended_ = !piece;
    if (piece) last_token_at_ = Clock::now();
    unread_ = std::move(piece);
  }
  std::string piece = std::exchange(unread_, std::nullopt).value_or("");
  answer_ += piece;
  return piece;
}

http::Outcome<http::Json> Inference::conclude() {
  TIFFIN_LET(report, await_report());
  // KV that this request had to prefill saved no time, so it does not count as reused.
  std::size_t refilled_tokens = is_preamble_refilled_ ? model_.preamble.size() : 0;
  http::Json documents = http::Json::array();
  for (std::size_t at = 0; at < passages_.size(); ++at) {
    const Passage& passage = passages_[at];
    const std::size_t loaded = report.document_tokens[at];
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
      {"ttft_ms", milliseconds_of(first_token_at_ - began_)},
      {"total_ms", milliseconds_of(last_token_at_ - began_)},
      {"prompt_tokens", prompt_tokens_},
      {"completion_tokens", completion_->tokens()},
      {"reused_tokens", report.reused_tokens - std::min(report.reused_tokens, refilled_tokens)},
      {"documents", std::move(documents)}};
}

http::Done Inference::find_documents() {
  std::vector<std::string> digests;
  for (const std::string& id : question_.document_ids) {
    TIFFIN_LET(document, library_.catalog.find(id));
    digests.push_back(document.digest);
    passages_.push_back({std::move(document)});
  }
  if (question_.uses_cache && !digests.empty()) {
    // A failure costs only reuse, since the engine then stores nothing.
    Result<PrefixScope> scope = library_.prefixes.scope_for(digests);
    if (scope.ok()) scope_ = std::move(*scope);
  }
  use_ = library_.prefixes.use(std::move(digests));
  for (const std::string& id : question_.document_ids) TIFFIN_TRY(library_.catalog.find(id));
  return {};
}

http::Outcome<http::Json> Inference::compose() {
  Tokens prompt = model_.preamble;
  http::Json spans = http::Json::array();
  for (Passage& passage : passages_) {
    TIFFIN_LET(text, library_.catalog.text_of(passage.document));
    TIFFIN_LET(tokens, library_.prompter.tokenize_document(model_, text, caller_));
    spans.push_back({prompt.size(), prompt.size() + tokens.size()});
    append(prompt, tokens);
    passage.tokens = std::move(tokens);
    if (prompt.size() >= model_.max_tokens) return too_long(prompt.size(), 1);
  }
  TIFFIN_LET(task, library_.prompter.tokenize(model_, question_.task, caller_));
  append(prompt, task);
  append(prompt, model_.tail);
  prompt_tokens_ = prompt.size();

  http::Json request = question_.sampling;
  const std::size_t room = model_.max_tokens - std::min(model_.max_tokens, prompt.size());
  const std::size_t answer_tokens =
      request.value("max_tokens", std::clamp<std::size_t>(room, 1, kDefaultAnswerTokens));
  if (answer_tokens > room) return too_long(prompt.size(), answer_tokens);
  request.emplace("temperature", 0);
  request.update({{"model", model_.card.name}, {"prompt", prompt}, {"max_tokens", answer_tokens}});
  if (!question_.uses_cache) {
    // A unique salt bypasses the engine's own prefix cache too.
    request["cache_salt"] = random_name();
    request["kv_transfer_params"] = {{"skip_load", true}, {"skip_save", true}};
    return request;
  }
  report_name_ = random_name();
  // A document's blocks must not be saved in the engine's usual namespace, where a deletion would
  // miss them.
  if (!passages_.empty()) request["kv_transfer_params"]["skip_save"] = true;
  http::Json& errand = request["kv_transfer_params"]["tiffin"];
  errand = {{"mode", question_.mode}, {"documents", std::move(spans)}, {"report", report_name_}};
  if (question_.share) errand["share"] = *question_.share;
  if (scope_) errand["prefixes"] = {{"namespace", scope_->space}, {"epoch", scope_->epoch}};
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
http::Done Inference::refill() {
  Prefills& prefills = library_.prefills;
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

http::Outcome<Report> Inference::await_report() {
  Report report{"exact"};
  if (question_.uses_cache) {
    TIFFIN_LET(taken, take_report(library_.store, report_name_, kAnswerReportPatience, caller_));
    report = std::move(taken);
  }
  report.document_tokens.resize(passages_.size());
  const auto is_unused = [](std::size_t tokens) { return tokens == 0; };
  // In repair mode a whole document may be recomputed, and with a share of 1 all of them are.
  const bool expects_reuse =
      report.mode == "fast" || (report.mode == "repair" && question_.share != 1.0 &&
                                std::ranges::all_of(report.document_tokens, is_unused));
  for (std::size_t at = 0; expects_reuse && at < passages_.size(); ++at) {
    if (is_unused(report.document_tokens[at])) library_.prefills.doubt(passages_[at].document);
  }
  return report;
}

}  // namespace tiffin::service
