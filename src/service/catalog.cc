#include "service/catalog.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "service/text.h"

namespace tiffin::service {
namespace {

std::uint64_t microseconds_now() {
  const auto since_1970 = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint64_t>(since_1970 / std::chrono::microseconds(1));
}

}  // namespace

Status Catalog::load(const Log& log) {
  const auto take = [&](const std::string& id, const http::Json& header) {
    enter(
        {id, header.at("title"), header.at("digest"), header.at("bytes"), header.at("created_us")});
  };
  return records_.load(take, log);
}

http::Outcome<Document> Catalog::add(std::string title, std::string_view text,
                                     const http::Caller& caller) {
  const Document document{random_name(), std::move(title), digest_of(without_trailing_space(text)),
                          text.size(), microseconds_now()};
  std::unique_lock lock(mutex_);
  if (documents_.size() + arriving_ >= kMaxDocuments) {
    return problem(http::kInsufficientStorage, "there are {} documents, the limit; delete some",
                   kMaxDocuments);
  }
  ++arriving_;
  lock.unlock();

  Status kept = records_.write(document.id,
                               {{"title", document.title},
                                {"digest", document.digest},
                                {"bytes", document.bytes},
                                {"created_us", document.created_us}},
                               text);
  if (kept.ok()) kept = records_.make_durable(document.id, {.stop = caller.stopping});
  // Should this fail too, the document is whole, and appears after the next start.
  if (!kept.ok()) std::ignore = records_.remove(document.id);

  lock.lock();
  --arriving_;
  TIFFIN_TRY(kept);
  enter(document);
  return document;
}

http::Outcome<Document> Catalog::remove(const std::string& id) {
  TIFFIN_LET(document, find(id));
  TIFFIN_TRY(records_.remove(id));
  const std::lock_guard lock(mutex_);
  if (documents_.erase(id) > 0 && --copies_of_text_[document.digest] == 0) {
    copies_of_text_.erase(document.digest);
  }
  return document;
}

http::Outcome<Document> Catalog::find(const std::string& id) const {
  constexpr std::size_t kShownBytes = 64;
  const std::lock_guard lock(mutex_);
  if (const auto found = documents_.find(id); found != documents_.end()) return found->second;
  return problem(http::kNotFound, "no document has the id '{}'; GET /documents lists them",
                 printable(id.substr(0, kShownBytes)));
}

http::Outcome<std::string> Catalog::text_of(const Document& document) const {
  TIFFIN_LET(text, records_.payload(document.id));
  if (text) return std::move(*text);
  return problem(http::kNotFound,
                 "the text of '{}' has left the store; delete it, and add it again", document.id);
}

std::vector<Document> Catalog::oldest_first() const {
  std::vector<Document> documents;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, document] : documents_) documents.push_back(document);
  std::ranges::sort(documents, {}, &Document::created_us);
  return documents;
}

std::size_t Catalog::size() const {
  const std::lock_guard lock(mutex_);
  return documents_.size();
}

bool Catalog::has_text(const std::string& digest) const {
  const std::lock_guard lock(mutex_);
  return copies_of_text_.contains(digest);
}

void Catalog::enter(const Document& document) {
  documents_[document.id] = document;
  ++copies_of_text_[document.digest];
}

}  // namespace tiffin::service
