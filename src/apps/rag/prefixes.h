// The exact KV blocks that questions store.
//
// Their keys depend on the whole prompt and on the answer, and only the engine knows them. So it is
// told to keep them in one of a few namespaces, and a deletion invalidates those that may have the
// text. The first document picks the namespace: prompts that differ there share no more than the
// preamble.
#pragma once

#include <bitset>
#include <map>
#include <mutex>
#include <set>

#include "apps/rag/catalog.h"

namespace tiffin::service {

// The errand's `prefixes`; see docs/formats.md.
struct PrefixScope {
  std::string space;
  std::string epoch;
};

// Safe for any number of threads. Texts are named by their digests.
class Prefixes {
 public:
  // The question lasts until its last copy is dropped.
  using Use = std::shared_ptr<void>;

  Prefixes(Client store, std::string_view records_namespace);
  // An earlier run may have put these texts in any of the namespaces.
  void load(const std::vector<Document>& documents);

  // A question calls these two, and then makes sure that its documents still exist. A deletion that
  // it did not see then finds its texts here, and ends its epoch.
  Use use(std::vector<std::string> digests);
  Result<PrefixScope> scope_for(const std::vector<std::string>& digests);

  bool is_in_use(const std::string& digest) const;
  // One call at a time, once no document has the text.
  Status remove(const std::string& digest);

 private:
  // A deletion costs other documents 1/32 of their exact blocks for each namespace that it empties,
  // and a cluster notes only so many invalidations for a node that is away.
  static constexpr std::size_t kSpaces = 32;

  std::string name_of(std::size_t space) const;
  Status invalidate(std::size_t space);

  Client store_;
  std::string common_name_;
  mutable std::mutex mutex_;  // Guards all below, and is never held in a call to the store.
  std::map<std::string, std::bitset<kSpaces>> spaces_with_text_;
  std::multiset<std::string> in_use_;
};

}  // namespace tiffin::service
