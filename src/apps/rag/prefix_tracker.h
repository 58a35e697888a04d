// Tracks the exact KV blocks that questions store, so that deleting a document can remove them.
//
// The blocks' keys depend on the whole prompt and answer, and only the engine computes them. The
// engine therefore saves them in one of a few namespaces, and a deletion invalidates every
// namespace that may contain the text. The prompt's first document selects the namespace, because
// prompts with different first documents share only the preamble.
#pragma once

#include <bitset>
#include <map>
#include <mutex>
#include <set>

#include "apps/rag/catalog.h"

namespace tiffin::rag {

// The `prefixes` field of a request to the connector. See docs/reference/formats.md.
struct PrefixScope {
  std::string namespace_name;
  std::string epoch;
};

// Thread-safe. Texts are identified by their digests.
class PrefixTracker {
 public:
  // The texts count as in use until the last copy of the guard is destroyed.
  using UseGuard = std::shared_ptr<void>;

  PrefixTracker(Client store, std::string_view records_namespace);
  // Assumes that an earlier run put these texts in all of the namespaces.
  void load(const std::vector<Document>& documents);

  // A question calls these two, and then checks that its documents still exist. Any later deletion
  // thus finds the question's texts here, and ends the namespace's epoch.
  UseGuard mark_in_use(std::vector<std::string> digests);
  Result<PrefixScope> scope_for(const std::vector<std::string>& digests);

  bool is_in_use(const std::string& digest) const;
  // Call only when no document has the text any more. Calls must not overlap.
  Status remove(const std::string& digest);

 private:
  // With fewer namespaces, a deletion would remove more blocks of other documents. With more, it
  // could exceed the number of invalidations that a cluster records for an offline node.
  static constexpr std::size_t kNamespaceCount = 32;

  std::string format_namespace(std::size_t index) const;
  Status invalidate(std::size_t index);

  Client store_;
  std::string namespace_prefix_;
  mutable std::mutex mutex_;  // Guards the members below. Never held during a call to the store.
  std::map<std::string, std::bitset<kNamespaceCount>> namespaces_by_text_;
  std::multiset<std::string> in_use_;
};

}  // namespace tiffin::rag
