// Deletes a document's text and KV, and reports what could not be deleted.
#pragma once

#include "apps/rag/service_context.h"

namespace tiffin::rag {

struct Deletion {
  bool is_text_removed = true;  // From every node's store and disks.
  bool is_kv_removed = true;
  std::vector<std::string> remains;  // One sentence for each copy that may remain.
};

// After a failure the document is still listed, so that the call can be repeated.
http::Outcome<Deletion> delete_document(ServiceContext& context, const std::string& id,
                                        const http::Caller& caller);

}  // namespace tiffin::rag
