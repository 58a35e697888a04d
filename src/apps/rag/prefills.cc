#include "apps/rag/prefills.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/rag/text.h"

namespace tiffin::service {
namespace {

constexpr std::chrono::seconds kStoreReportPatience{10};
constexpr std::chrono::seconds kRetryInterval{60};
// The value of Prefill::unreported after different prefills went unreported. No report clears it.
constexpr std::string_view kSeveralUnreported = "several";

std::string digest_of_tokens(const Tokens& tokens) {
  return digest_of({reinterpret_cast<const char*>(tokens.data()), std::span(tokens).size_bytes()});
}

bool is_made_from(const Prefill& prefill, const Tokens& tokens, const Model& model) {
  return prefill.model == model.digest && prefill.tokens_digest == digest_of_tokens(tokens);
}

std::vector<std::string_view> views_of(const std::vector<std::string>& keys) {
  return {keys.begin(), keys.end()};
}

}  // namespace

// An exclusive lock on prefilling one text, so that equal texts are computed once.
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

Status Prefills::load() {
  std::vector<std::string> digests;
  const auto take = [&](const std::string& digest, const http::Json& header,
                        std::string_view payload) {
    const bool has_tokens = header.at("format") == 1;
    known_[digest] = {
        header.at("model"),
        header.at("tokens"),
        has_tokens ? digest_of(payload) : header.at("tokens_digest").get<std::string>(),
        {header.at("namespace"), header.at("keys"), header.at("preamble_keys")},
        header.at("fallback"),
        header.value("unreported", "")};
    digests.push_back(digest);
  };
  TIFFIN_TRY(records_.load(take));
  // Finish the cleanup for documents that were deleted during a prefill that a crash interrupted.
  for (const std::string& digest : digests) TIFFIN_TRY(drop_if_unused(digest));
  return {};
}

Prefill Prefills::find(const Document& document) const {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(document.digest);
  return found == known_.end() ? Prefill() : found->second;
}

bool Prefills::is_stored(const Prefill& prefill) const {
  return !prefill.has_failed() && has_all(prefill.kv.space, prefill.kv.keys);
}

bool Prefills::is_under_way(const Document& document) const {
  const std::lock_guard lock(mutex_);
  return under_way_.contains(document.digest);
}

bool Prefills::needs_engine(const Prefill& prefill, const Tokens& tokens,
                            const Model& model) const {
  if (!is_made_from(prefill, tokens, model) || prefill.is_doubted) return true;
  if (prefill.has_failed()) return Clock::now() >= prefill.retry_at;
  return !is_stored(prefill) || !has_all(prefill.kv.space, prefill.kv.preamble_keys);
}

http::Outcome<Refill> Prefills::ensure(const Document& document, const Tokens& tokens,
                                       const Model& model, const http::Caller& caller) {
  http::Outcome<Refill> refilled = refill(document, tokens, model, caller);
  TIFFIN_TRY(drop_if_unused(document.digest));
  return refilled;
}

http::Outcome<Refill> Prefills::refill(const Document& document, const Tokens& tokens,
                                       const Model& model, const http::Caller& caller) {
  Turn turn(*this, document.digest);
  TIFFIN_TRY(turn.take(caller));
  // A deletion that starts after this check sees that the prefill is in progress.
  if (!catalog_.has_text(document.digest)) return Refill{.failed = true};
  const Prefill before = find(document);
  if (!needs_engine(before, tokens, model)) return Refill{.failed = before.has_failed()};
  const bool was_stored = is_stored(before);
  const bool had_preamble = has_all(before.kv.space, before.kv.preamble_keys);
  // KV with unknown keys cannot be removed with its document. The prefill therefore continues after
  // the client disconnects, and one that may produce new keys is recorded before it starts.
  const std::string attempt = model.digest + digest_of_tokens(tokens);
  if (before.kv.keys.empty() || before.is_doubted || !is_made_from(before, tokens, model)) {
    TIFFIN_TRY(note_unreported(document.digest, attempt));
    TIFFIN_TRY(make_durable(document, caller));
  }
  TIFFIN_LET(report, compute(tokens, model, caller.patient()));
  Prefill after{model.digest,         tokens.size(),   digest_of_tokens(tokens),
                std::move(report.kv), report.fallback, find(document).unreported};
  if (report.has_arrived && after.unreported == attempt) after.unreported.clear();
  // Keep the old keys: the engine may have stored the KV under them, and reported too late.
  if (!report.has_arrived) after.kv = before.kv;
  const bool has_moved = after.kv != before.kv;
  if (after.has_failed() || (before.is_doubted && !has_moved)) {
    after.retry_at = Clock::now() + kRetryInterval;
  }
  TIFFIN_TRY(replace(document.digest, after));
  if (after.has_failed()) return Refill{.failed = true};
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

Status Prefills::note_unreported(const std::string& digest, const std::string& attempt) {
  const std::lock_guard lock(mutex_);
  Prefill& prefill = known_[digest];
  const bool is_only_one = prefill.unreported.empty() || prefill.unreported == attempt;
  prefill.unreported = is_only_one ? std::string_view(attempt) : kSeveralUnreported;
  return write(digest, prefill);
}

http::Outcome<Report> Prefills::compute(const Tokens& tokens, const Model& model,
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
  // Saving the same KV as exact blocks too would double its size, and they would outlive the
  // document.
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
  return take_report(store_, report_name, kStoreReportPatience, caller);
}

Status Prefills::replace(const std::string& digest, const Prefill& prefill) {
  const std::lock_guard lock(mutex_);
  Prefill& known = known_[digest];
  // Only this record has the keys from an earlier model or preamble, so remove those before
  // replacing it.
  std::vector<std::string> outdated = known.kv.keys;
  if (known.kv.space == prefill.kv.space) {
    const std::set<std::string> current(prefill.kv.keys.begin(), prefill.kv.keys.end());
    std::erase_if(outdated, [&](const std::string& key) { return current.contains(key); });
  }
  TIFFIN_TRY(remove_keys(known.kv.space, outdated));
  const Prefill old = std::exchange(known, prefill);
  const auto recorded = [](const Prefill& of) {
    return std::tie(of.model, of.tokens_digest, of.kv, of.fallback, of.unreported);
  };
  return recorded(old) == recorded(prefill) ? Status() : write(digest, prefill);
}

Status Prefills::write(const std::string& digest, const Prefill& prefill) const {
  return records_.write(digest,
                        {{"model", prefill.model},
                         {"tokens", prefill.tokens},
                         {"tokens_digest", prefill.tokens_digest},
                         {"namespace", prefill.kv.space},
                         {"keys", prefill.kv.keys},
                         {"preamble_keys", prefill.kv.preamble_keys},
                         {"fallback", prefill.fallback},
                         {"unreported", prefill.unreported}},
                        {});
}

}  // namespace tiffin::service
