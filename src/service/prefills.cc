#include "service/prefills.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "service/text.h"

namespace tiffin::service {
namespace {

constexpr std::chrono::seconds kStoreReportPatience{10};
constexpr std::chrono::seconds kRetryInterval{60};

std::vector<std::string_view> views_of(const std::vector<std::string>& keys) {
  return {keys.begin(), keys.end()};
}

}  // namespace

// The right to prefill one text, so that equal texts are computed once.
class Prefills::Turn {
 public:
  Turn(Prefills& owner, const std::string& digest) : owner_(owner), digest_(digest) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    const std::lock_guard lock(owner_.mutex_);
    if (is_taken_) owner_.under_way_.erase(digest_);
    owner_.turn_ended_.notify_all();
  }

  http::Done take(const http::Caller& caller) {
    std::unique_lock lock(owner_.mutex_);
    while (!owner_.under_way_.insert(digest_).second) {
      TIFFIN_TRY(caller.check());
      owner_.turn_ended_.wait_for(lock, http::Caller::kCheckInterval);
    }
    is_taken_ = true;
    return {};
  }

 private:
  Prefills& owner_;
  const std::string& digest_;
  bool is_taken_ = false;
};

Status Prefills::load(const Log& log) {
  std::vector<std::string> digests;
  const auto take = [&](const std::string& digest, const http::Json& header) {
    known_[digest] = {header.at("model"),
                      header.at("tokens"),
                      {header.at("namespace"), header.at("keys"), header.at("preamble_keys")},
                      header.at("fallback")};
    digests.push_back(digest);
  };
  TIFFIN_TRY(records_.load(take, log));
  // A crash may have cut a deletion short.
  for (const std::string& digest : digests) TIFFIN_TRY(drop_if_unused(digest));
  return {};
}

Prefill Prefills::find(const Document& document) const {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(document.digest);
  return found == known_.end() ? Prefill() : found->second;
}

bool Prefills::is_stored(const Prefill& prefill) const {
  return !prefill.kv.keys.empty() && has_all(prefill.kv.space, prefill.kv.keys);
}

http::Outcome<Tokens> Prefills::tokens_of(const Document& document, const Model& model,
                                          const http::Caller& caller) const {
  std::unique_lock lock(mutex_);
  const auto found = known_.find(document.digest);
  if (found != known_.end() && found->second.model == model.digest) {
    TIFFIN_LET(bytes, records_.payload(document.digest));
    Tokens tokens(found->second.tokens);
    if (bytes && bytes->size() == std::span(tokens).size_bytes()) {
      std::memcpy(tokens.data(), bytes->data(), bytes->size());
      return tokens;
    }
  }
  lock.unlock();
  TIFFIN_LET(text, catalog_.text_of(document));
  return prompter_.tokenize_document(model, text, caller);
}

bool Prefills::needs_engine(const Prefill& prefill, const Model& model) const {
  if (prefill.model != model.digest || prefill.is_doubted) return true;
  if (prefill.kv.keys.empty()) return Clock::now() >= prefill.retry_at;
  return !is_stored(prefill) || !has_all(prefill.kv.space, prefill.kv.preamble_keys);
}

http::Outcome<Refill> Prefills::ensure(const Document& document, const Tokens& tokens,
                                       const Model& model, const http::Caller& caller) {
  Turn turn(*this, document.digest);
  TIFFIN_TRY(turn.take(caller));
  const Prefill before = find(document);
  if (!needs_engine(before, model)) return Refill{.failed = before.kv.keys.empty()};
  const bool was_stored = is_stored(before);
  const bool had_preamble = has_all(before.kv.space, before.kv.preamble_keys);
  // KV whose keys nobody learnt could not be removed with its document.
  TIFFIN_LET(after, compute(tokens, model, caller.patient()));
  const bool has_moved = after.kv != before.kv;
  if (after.kv.keys.empty() || (before.is_doubted && !has_moved)) {
    after.retry_at = Clock::now() + kRetryInterval;
  }
  TIFFIN_TRY(replace(document.digest, after, tokens));
  TIFFIN_TRY(drop_if_unused(document.digest));
  if (after.kv.keys.empty()) return Refill{.failed = true};
  return Refill{.document = has_moved || !was_stored, .preamble = has_moved || !had_preamble};
}

void Prefills::touch(const Prefill& prefill) const {
  const Result<Client> space = store_.in_namespace(prefill.kv.space);
  if (!space.ok() || prefill.kv.keys.empty()) return;
  std::ignore = space->lease(views_of(prefill.kv.keys), std::chrono::seconds(1));
}

void Prefills::doubt(const Document& document) {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(document.digest);
  if (found != known_.end() && Clock::now() >= found->second.retry_at)
    found->second.is_doubted = true;
}

Status Prefills::make_durable(const Document& document, const http::Caller& caller) const {
  return records_.make_durable(document.digest, {.stop = caller.stopping});
}

Status Prefills::drop_if_unused(const std::string& digest) {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(digest);
  if (found == known_.end() || catalog_.has_text(digest)) return {};
  TIFFIN_TRY(remove_keys(found->second.kv.space, found->second.kv.keys));
  TIFFIN_TRY(records_.remove(digest));
  known_.erase(found);
  return {};
}

bool Prefills::has_all(const std::string& space, const std::vector<std::string>& keys) const {
  if (keys.empty()) return true;
  const Result<Client> scoped = store_.in_namespace(space);
  if (!scoped.ok()) return false;
  const Batch<std::uint64_t> sizes = scoped->size_many(views_of(keys));
  return sizes.ok() &&
         std::ranges::all_of(*sizes, [](const auto& size) { return size.ok() && *size > 0; });
}

Status Prefills::remove_keys(const std::string& space, const std::vector<std::string>& keys) const {
  if (keys.empty()) return {};
  TIFFIN_LET(scoped, store_.in_namespace(space));
  TIFFIN_LET(removals, scoped.remove_many(views_of(keys), true));
  for (const Result<bool>& removal : removals) TIFFIN_TRY(removal);
  return {};
}

http::Outcome<Prefill> Prefills::compute(const Tokens& tokens, const Model& model,
                                         const http::Caller& caller) const {
  Tokens prompt = model.preamble;
  append(prompt, tokens);
  const std::array span{model.preamble.size(), prompt.size()};
  append(prompt, model.tail);
  const std::string report_name = random_name();
  const http::Json errand{{"mode", "exact"},
                          {"documents", http::Json::array({span})},
                          {"store", true},
                          {"report", report_name}};
  // As exact blocks the same KV would take as much room again, and outlive the document.
  const http::Json wishes{{"tiffin", errand}, {"skip_save", true}};
  TIFFIN_LET(completion, engine_.complete({{"model", model.card.name},
                                           {"prompt", prompt},
                                           {"max_tokens", 1},
                                           {"temperature", 0},
                                           {"kv_transfer_params", wishes}},
                                          caller));
  for (bool has_more = true; has_more;) {
    TIFFIN_LET(piece, completion->next());
    has_more = piece.has_value();
  }
  TIFFIN_LET(report, take_report(store_, report_name, kStoreReportPatience, caller));
  return Prefill{model.digest, tokens.size(), std::move(report.kv), std::move(report.fallback)};
}

Status Prefills::replace(const std::string& digest, const Prefill& prefill, const Tokens& tokens) {
  const std::lock_guard lock(mutex_);
  const Prefill old = std::exchange(known_[digest], prefill);
  if (old.model == prefill.model && old.kv == prefill.kv) return {};
  // Nothing else knows the keys that another model or preamble left.
  std::vector<std::string> outdated = old.kv.keys;
  if (old.kv.space == prefill.kv.space) {
    const std::set<std::string> current(prefill.kv.keys.begin(), prefill.kv.keys.end());
    std::erase_if(outdated, [&](const std::string& key) { return current.contains(key); });
  }
  const Status written = records_.write(
      digest,
      {{"model", prefill.model},
       {"tokens", prefill.tokens},
       {"namespace", prefill.kv.space},
       {"keys", prefill.kv.keys},
       {"preamble_keys", prefill.kv.preamble_keys},
       {"fallback", prefill.fallback}},
      {reinterpret_cast<const char*>(tokens.data()), std::span(tokens).size_bytes()});
  // The old record's tokens must not pass for the new model's.
  if (!written.ok()) known_[digest].model.clear();
  TIFFIN_TRY(written);
  return remove_keys(old.kv.space, outdated);
}

}  // namespace tiffin::service
