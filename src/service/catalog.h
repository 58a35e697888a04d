// The documents. Their texts stay in the store; all else is also here, read once at the start.
#pragma once

#include <map>
#include <mutex>

#include "service/records.h"

namespace tiffin::service {

struct Document {
  std::string id;
  std::string title;
  std::string digest;  // Equal for texts that give equal tokens.
  std::uint64_t bytes = 0;
  std::uint64_t created_us = 0;  // Since 1970.
};

// Safe for any number of threads.
class Catalog {
 public:
  explicit Catalog(const Client& store) : records_(store, "document") {}
  Status load(const Log& log);

  // Returns once the document would survive a crash.
  http::Outcome<Document> add(std::string title, std::string_view text, const http::Caller& caller);
  http::Outcome<Document> remove(const std::string& id);

  http::Outcome<Document> find(const std::string& id) const;
  http::Outcome<std::string> text_of(const Document& document) const;
  std::vector<Document> oldest_first() const;
  std::size_t size() const;
  bool has_text(const std::string& digest) const;

 private:
  void enter(const Document& document);

  Records records_;
  mutable std::mutex mutex_;  // Guards all below, and is never held in a call to the store.
  std::map<std::string, Document> documents_;
  std::map<std::string, std::size_t> copies_of_text_;
  std::size_t arriving_ = 0;
};

}  // namespace tiffin::service
