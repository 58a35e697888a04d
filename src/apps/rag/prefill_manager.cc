#include "apps/rag/prefill_manager.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/rag/text.h"

namespace tiffin::rag {
namespace {

constexpr std::chrono::seconds kPrefillReportTimeout{10};
constexpr std::chrono::seconds kRetryInterval{60};
// Prefill::unreported identifies one attempt whose keys are unknown, and a report for the same
// model and tokens clears it. If a different attempt starts first, it gets this value for good.
constexpr std::string_view kSeveralUnreported = "several";

std::string digest_of_tokens(const Tokens& tokens) {
  return digest_of({reinterpret_cast<const char*>(tokens.data()), std::span(tokens).size_bytes()});
}

bool is_made_from(const Prefill& prefill, const Tokens& tokens, const ModelInfo& model) {
  return prefill.model == model.digest && prefill.tokens_digest == digest_of_tokens(tokens);
}

std::vector<std::string_view> to_views(const std::vector<std::string>& keys) {
  return {keys.begin(), keys.end()};
}

}  // namespace

// An exclusive lock on prefilling one text, so that equal texts are computed once.
class PrefillManager::PrefillLock {
 public:
  PrefillLock(PrefillManager& owner, const std::string& digest) : owner_(owner), digest_(digest) {}
  PrefillLock(const PrefillLock&) = delete;
  PrefillLock& operator=(const PrefillLock&) = delete;
  ~PrefillLock() {
    const std::lock_guard lock(owner_.mutex_);
    if (is_held_) owner_.in_progress_.erase(digest_);
    owner_.prefill_ended_.notify_all();
  }

  http::VoidOutcome acquire(const http::Caller& caller) {
    std::unique_lock lock(owner_.mutex_);
    while (!owner_.in_progress_.insert(digest_).second) {
      TIFFIN_TRY(caller.check());
      owner_.prefill_ended_.wait_for(lock, http::Caller::kCheckInterval);
    }
    is_held_ = true;
    return {};
  }

 private:
  PrefillManager& owner_;
  const std::string& digest_;
  bool is_held_ = false;
};

Status PrefillManager::load() {
  std::vector<std::string> digests;
  const auto visit = [&](const std::string& digest, const http::Json& header,
                         std::string_view payload) {
    const bool has_tokens = header.at("format") == 1;
    by_digest_[digest] = {
        header.at("model"),
        header.at("tokens"),
        has_tokens ? digest_of(payload) : header.at("tokens_digest").get<std::string>(),
        {header.at("namespace"), header.at("keys"), header.at("preamble_keys")},
        header.at("fallback"),
        header.value("unreported", "")};
    digests.push_back(digest);
  };
  TIFFIN_TRY(records_.load(visit));
  // Finish the cleanup for documents that were deleted during a prefill that a crash interrupted.
  for (const std::string& digest : digests) TIFFIN_TRY(drop_if_unused(digest));
  return {};
}

Prefill PrefillManager::find(const Document& document) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_digest_.find(document.digest);
  return found == by_digest_.end() ? Prefill() : found->second;
}

bool PrefillManager::is_stored(const Prefill& prefill) const {
  return !prefill.has_failed() && has_all(prefill.kv.namespace_name, prefill.kv.keys);
}

bool PrefillManager::is_in_progress(const Document& document) const {
  const std::lock_guard lock(mutex_);
  return in_progress_.contains(document.digest);
}

bool PrefillManager::needs_engine(const Prefill& prefill, const Tokens& tokens,
                                  const ModelInfo& model) const {
  // Suspect KV is stored, but the engine did not reuse it, perhaps because its weights changed.
  if (!is_made_from(prefill, tokens, model) || prefill.is_suspect) return true;
  if (prefill.has_failed()) return Clock::now() >= prefill.retry_at;
  return !is_stored(prefill) || !has_all(prefill.kv.namespace_name, prefill.kv.preamble_keys);
}

http::Outcome<RefillResult> PrefillManager::ensure(const Document& document, const Tokens& tokens,
                                                   const ModelInfo& model,
                                                   const http::Caller& caller) {
  http::Outcome<RefillResult> refilled = refill(document, tokens, model, caller);
  TIFFIN_TRY(drop_if_unused(document.digest));
  return refilled;
}

http::Outcome<RefillResult> PrefillManager::refill(const Document& document, const Tokens& tokens,
                                                   const ModelInfo& model,
                                                   const http::Caller& caller) {
  PrefillLock prefill_lock(*this, document.digest);
  TIFFIN_TRY(prefill_lock.acquire(caller));
  // A deletion that starts after this check sees that the prefill is in progress, and reports that
  // KV remains. ensure() then removes that KV when the prefill ends.
  if (!catalog_.has_text(document.digest)) return RefillResult{.failed = true};
  const Prefill before = find(document);
  if (!needs_engine(before, tokens, model)) return RefillResult{.failed = before.has_failed()};
  const bool was_stored = is_stored(before);
  const bool had_preamble = has_all(before.kv.namespace_name, before.kv.preamble_keys);
  // KV with unknown keys cannot be removed with its document. The prefill therefore continues after
  // the client disconnects, and one that may produce new keys is recorded before it starts.
  const std::string attempt = model.digest + digest_of_tokens(tokens);
  if (before.kv.keys.empty() || before.is_suspect || !is_made_from(before, tokens, model)) {
    TIFFIN_TRY(record_unreported(document.digest, attempt));
    TIFFIN_TRY(make_durable(document, caller));
  }
  TIFFIN_LET(report, compute(tokens, model, caller.ignoring_disconnect()));
  Prefill after{model.digest,         tokens.size(),   digest_of_tokens(tokens),
                std::move(report.kv), report.fallback, find(document).unreported};
  if (report.has_arrived && after.unreported == attempt) after.unreported.clear();
  // Keep the old keys: the engine may have stored the KV under them, and reported too late.
  if (!report.has_arrived) after.kv = before.kv;
  // Whether the keys changed. If suspect KV kept its keys, prefilling it again soon would not help.
  const bool has_moved = after.kv != before.kv;
  if (after.has_failed() || (before.is_suspect && !has_moved)) {
    after.retry_at = Clock::now() + kRetryInterval;
  }
  TIFFIN_TRY(replace(document.digest, after));
  if (after.has_failed()) return RefillResult{.failed = true};
  // Each flag is true if that part was computed just now, rather than found in the store.
  return RefillResult{.document = has_moved || !was_stored, .preamble = has_moved || !had_preamble};
}

void PrefillManager::touch(const Prefill& prefill) const {
  const Result<Client> scoped = store_.in_namespace(prefill.kv.namespace_name);
  if (!scoped.ok() || prefill.kv.keys.empty()) return;
  // Taking a lease counts as a use for the eviction policy. The lease itself is not needed.
  std::ignore = scoped->lease(to_views(prefill.kv.keys), std::chrono::seconds(1));
}

void PrefillManager::mark_suspect(const Document& document) {
  const std::lock_guard lock(mutex_);
  const auto found = by_digest_.find(document.digest);
  if (found != by_digest_.end() && Clock::now() >= found->second.retry_at)
    found->second.is_suspect = true;
}

Status PrefillManager::make_durable(const Document& document, const http::Caller& caller) const {
  return records_.make_durable(document.digest, {.stop = caller.stopping});
}

Status PrefillManager::drop_if_unused(const std::string& digest) {
  const std::lock_guard lock(mutex_);
  const auto found = by_digest_.find(digest);
  if (found == by_digest_.end() || catalog_.has_text(digest)) return {};
  TIFFIN_TRY(remove_keys(found->second.kv.namespace_name, found->second.kv.keys));
  TIFFIN_TRY(records_.remove(digest));
  by_digest_.erase(found);
  return {};
}

bool PrefillManager::has_all(const std::string& namespace_name,
                             const std::vector<std::string>& keys) const {
  if (keys.empty()) return true;
  const Result<Client> scoped = store_.in_namespace(namespace_name);
  if (!scoped.ok()) return false;
  const Batch<std::uint64_t> sizes = scoped->size_many(to_views(keys));
  return sizes.ok() &&
         std::ranges::all_of(*sizes, [](const auto& size) { return size.ok() && *size > 0; });
}

Status PrefillManager::remove_keys(const std::string& namespace_name,
                                   const std::vector<std::string>& keys) const {
  if (keys.empty()) return {};
  TIFFIN_LET(scoped, store_.in_namespace(namespace_name));
  TIFFIN_LET(removals, scoped.remove_many(to_views(keys), true));
  for (const Result<bool>& removal : removals) TIFFIN_TRY(removal);
  return {};
}

Status PrefillManager::record_unreported(const std::string& digest, const std::string& attempt) {
  const std::lock_guard lock(mutex_);
  Prefill& prefill = by_digest_[digest];
  const bool is_only_one = prefill.unreported.empty() || prefill.unreported == attempt;
  prefill.unreported = is_only_one ? std::string_view(attempt) : kSeveralUnreported;
  return write(digest, prefill);
}

http::Outcome<ConnectorReport> PrefillManager::compute(const Tokens& tokens, const ModelInfo& model,
                                                       const http::Caller& caller) const {
  Tokens prompt = model.preamble;
  append(prompt, tokens);
  const std::array span{model.preamble.size(), prompt.size()};
  append(prompt, model.tail);
  const std::string report_name = random_id();
  const http::Json document_request{{"mode", "exact"},
                                    {"documents", http::Json::array({span})},
                                    {"store", true},
                                    {"report", report_name}};
  // Saving the KV as exact blocks too would double its size, and they would outlive the document.
  const http::Json transfer_params{{"tiffin", document_request}, {"skip_save", true}};
  TIFFIN_LET(completion, engine_.complete({{"model", model.card.name},
                                           {"prompt", prompt},
                                           {"max_tokens", 1},
                                           {"temperature", 0},
                                           {"kv_transfer_params", transfer_params}},
                                          caller));
  for (bool has_more = true; has_more;) {
    TIFFIN_LET(chunk, completion->next());
    has_more = chunk.has_value();
  }
  return receive_report(store_, report_name, kPrefillReportTimeout, caller);
}

Status PrefillManager::replace(const std::string& digest, const Prefill& prefill) {
  const std::lock_guard lock(mutex_);
  Prefill& entry = by_digest_[digest];
  // Only the old record has the keys from an earlier model or preamble, so remove those first.
  std::vector<std::string> outdated = entry.kv.keys;
  if (entry.kv.namespace_name == prefill.kv.namespace_name) {
    const std::set<std::string> current(prefill.kv.keys.begin(), prefill.kv.keys.end());
    std::erase_if(outdated, [&](const std::string& key) { return current.contains(key); });
  }
  TIFFIN_TRY(remove_keys(entry.kv.namespace_name, outdated));
  const Prefill old = std::exchange(entry, prefill);
  const auto recorded = [](const Prefill& record) {
    return std::tie(record.model, record.tokens_digest, record.kv, record.fallback,
                    record.unreported);
  };
  return recorded(old) == recorded(prefill) ? Status() : write(digest, prefill);
}

Status PrefillManager::write(const std::string& digest, const Prefill& prefill) const {
  return records_.write(digest,
                        {{"model", prefill.model},
                         {"tokens", prefill.tokens},
                         {"tokens_digest", prefill.tokens_digest},
                         {"namespace", prefill.kv.namespace_name},
                         {"keys", prefill.kv.keys},
                         {"preamble_keys", prefill.kv.preamble_keys},
                         {"fallback", prefill.fallback},
                         {"unreported", prefill.unreported}},
                        {});
}

}  // namespace tiffin::rag
