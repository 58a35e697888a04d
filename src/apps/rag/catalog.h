// The list of uploaded documents. Their texts stay in the store, and their metadata is also kept in
// memory, loaded once at startup.
#pragma once

#include <map>
#include <mutex>

#include "apps/rag/record_store.h"

namespace tiffin::rag {

struct Document {
  std::string id;
  std::string title;
  std::string digest;  // Of the text without trailing whitespace, which does not affect tokens.
  std::uint64_t bytes = 0;
  std::uint64_t created_us = 0;  // Unix time.
  // The text was stored under record format 1. Questions of that time saved KV blocks outside the
  // namespaces that a deletion invalidates.
  bool has_untracked_kv = false;
};

// Thread-safe.
class DocumentCatalog {
 public:
  explicit DocumentCatalog(const Client& store) : records_(store, "document") {}
  Status load();

  // Returns once the document would survive a crash.
  http::Outcome<Document> add(std::string title, std::string_view text, const http::Caller& caller);
  // A deletion first calls unlist(). It then calls remove_record(), or relist() if it fails.
  http::Outcome<Document> unlist(const std::string& id);
  Status remove_record(const Document& document) const { return records_.remove(document.id); }
  void relist(const Document& document);

  http::Outcome<Document> find(const std::string& id) const;
  http::Outcome<std::string> read_text(const Document& document) const;
  std::vector<Document> oldest_first() const;
  std::size_t size() const;
  bool has_text(const std::string& digest) const;

 private:
  struct Text {
    std::size_t copies = 0;
    bool has_untracked_kv = false;
  };

  void insert_locked(const Document& document);

  RecordStore records_;
  mutable std::mutex mutex_;  // Guards the members below. Never held during a call to the store.
  std::map<std::string, Document> documents_;
  std::map<std::string, Text> texts_;  // By digest.
  std::size_t pending_adds_ = 0;
};

}  // namespace tiffin::rag
