// The documents. Their texts stay in the store; all else is also here, read once at the start.
#pragma once

#include <map>
#include <mutex>

#include "apps/rag/records.h"

namespace tiffin::service {

struct Document {
  std::string id;
  std::string title;
  std::string digest;  // Equal for texts that give equal tokens.
  std::uint64_t bytes = 0;
  std::uint64_t created_us = 0;  // Since 1970.
  // A service of format 1 has had this text. Its questions left blocks where no deletion finds
  // them.
  bool has_untracked_kv = false;
};

// Safe for any number of threads.
class Catalog {
 public:
  explicit Catalog(const Client& store) : records_(store, "document") {}
  Status load();

  // Returns once the document would survive a crash.
  http::Outcome<Document> add(std::string title, std::string_view text, const http::Caller& caller);
  // A deletion takes the document from the catalog, and then removes its record or puts it back.
  http::Outcome<Document> take(const std::string& id);
  Status remove_record(const Document& document) const { return records_.remove(document.id); }
  void put_back(const Document& document);

  http::Outcome<Document> find(const std::string& id) const;
  http::Outcome<std::string> text_of(const Document& document) const;
  std::vector<Document> oldest_first() const;
  std::size_t size() const;
  bool has_text(const std::string& digest) const;

 private:
  struct Text {
    std::size_t copies = 0;
    bool has_untracked_kv = false;
  };

  void enter(const Document& document);

  Records records_;
  mutable std::mutex mutex_;  // Guards all below, and is never held in a call to the store.
  std::map<std::string, Document> documents_;
  std::map<std::string, Text> texts_;  // By digest.
  std::size_t arriving_ = 0;
};

}  // namespace tiffin::service
