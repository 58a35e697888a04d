#include "apps/rag/catalog.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/rag/text.h"

namespace tiffin::rag {
namespace {

std::uint64_t microseconds_now() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint64_t>(since_epoch / std::chrono::microseconds(1));
}

}  // namespace

Status DocumentCatalog::load() {
  const auto read = [&](const std::string& id, const http::Json& header,
                        std::string_view /*text*/) {
    insert_locked({id, header.at("title"), header.at("digest"), header.at("bytes"),
                   header.at("created_us"),
                   header.at("format") == 1 || header.at("untracked_kv").get<bool>()});
  };
  return records_.load(read);
}

http::Outcome<Document> DocumentCatalog::add(std::string title, std::string_view text,
                                             const http::Caller& caller) {
  Document document{random_id(), std::move(title), digest_of(without_trailing_space(text)),
                    text.size(), microseconds_now()};
  std::unique_lock lock(mutex_);
  if (documents_.size() + pending_adds_ >= kMaxDocuments) {
    return problem(http::kInsufficientStorage, "there are {} documents, the limit; delete some",
                   kMaxDocuments);
  }
  const auto same_text = texts_.find(document.digest);
  document.has_untracked_kv = same_text != texts_.end() && same_text->second.has_untracked_kv;
  ++pending_adds_;
  lock.unlock();

  Status stored = records_.write(document.id,
                                 {{"title", document.title},
                                  {"digest", document.digest},
                                  {"bytes", document.bytes},
                                  {"created_us", document.created_us},
                                  {"untracked_kv", document.has_untracked_kv}},
                                 text);
  if (stored.ok()) stored = records_.make_durable(document.id, {.stop = caller.stopping});
  // If the removal fails too, the record is complete, so the document appears after a restart.
  if (!stored.ok()) std::ignore = records_.remove(document.id);

  lock.lock();
  --pending_adds_;
  TIFFIN_TRY(stored);
  insert_locked(document);
  return document;
}

http::Outcome<Document> DocumentCatalog::unlist(const std::string& id) {
  TIFFIN_LET(document, find(id));
  const std::lock_guard lock(mutex_);
  if (documents_.erase(id) > 0 && --texts_[document.digest].copies == 0) {
    texts_.erase(document.digest);
  }
  return document;
}

void DocumentCatalog::relist(const Document& document) {
  const std::lock_guard lock(mutex_);
  insert_locked(document);
}

http::Outcome<Document> DocumentCatalog::find(const std::string& id) const {
  constexpr std::size_t kShownBytes = 64;
  const std::lock_guard lock(mutex_);
  if (const auto found = documents_.find(id); found != documents_.end()) return found->second;
  return problem(http::kNotFound, "no document has the id '{}'; GET /documents lists them",
                 printable(id.substr(0, kShownBytes)));
}

http::Outcome<std::string> DocumentCatalog::read_text(const Document& document) const {
  TIFFIN_LET(text, records_.payload(document.id));
  if (text) return std::move(*text);
  return problem(http::kNotFound,
                 "the text of '{}' is no longer in the store; delete it, and add it again",
                 document.id);
}

std::vector<Document> DocumentCatalog::oldest_first() const {
  std::vector<Document> documents;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, document] : documents_) documents.push_back(document);
  std::ranges::sort(documents, {}, &Document::created_us);
  return documents;
}

std::size_t DocumentCatalog::size() const {
  const std::lock_guard lock(mutex_);
  return documents_.size();
}

bool DocumentCatalog::has_text(const std::string& digest) const {
  const std::lock_guard lock(mutex_);
  return texts_.contains(digest);
}

void DocumentCatalog::insert_locked(const Document& document) {
  documents_[document.id] = document;
  Text& text = texts_[document.digest];
  ++text.copies;
  text.has_untracked_kv |= document.has_untracked_kv;
}

}  // namespace tiffin::rag
