// Deletes a document's text and KV, and reports what could not be deleted.
#pragma once

#include "apps/rag/library.h"

namespace tiffin::service {

struct Deletion {
  bool is_text_removed = true;  // From every node's store and disks.
  bool is_kv_removed = true;
  std::vector<std::string> remains;  // One sentence for each copy that may remain.
};

// After a failure the document is still listed, so that the call can be repeated.
http::Outcome<Deletion> delete_document(Library& library, const std::string& id,
                                        const http::Caller& caller);

}  // namespace tiffin::service
