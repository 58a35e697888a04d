#include "apps/rag/deletion.h"

#include "util/stats.h"

namespace tiffin::service {
namespace {

void note_kv(Deletion& deletion, std::string reason) {
  deletion.is_kv_removed = false;
  deletion.remains.push_back(std::move(reason));
}

void note_text_and_kv(Deletion& deletion, std::string reason) {
  deletion.is_text_removed = false;
  note_kv(deletion, std::move(reason));
}

// The document must already be unlisted. Its record is removed last, so that a crash cannot leave
// KV without its document.
Result<Deletion> remove_from_store(Library& library, const Document& document) {
  Deletion deletion;
  if (library.catalog.has_text(document.digest)) {
    note_text_and_kv(deletion, "Another document has the same text, and keeps it and its KV.");
    TIFFIN_TRY(library.catalog.remove_record(document));
    return deletion;
  }
  if (library.prefixes.is_in_use(document.digest) || library.prefills.is_under_way(document)) {
    note_kv(deletion, "A request still uses the document. Its KV is removed when that ends.");
  } else if (!library.prefills.find(document).unreported.empty()) {
    note_kv(deletion,
            "The engine did not report one of the document's prefills. If it stored KV, that stays "
            "until it is evicted.");
  }
  if (document.has_untracked_kv) {
    note_kv(deletion,
            "An earlier release of Tiffin kept this text. Blocks that its questions stored stay "
            "until they are evicted.");
  }
  TIFFIN_TRY(library.prefixes.remove(document.digest));
  TIFFIN_TRY(library.prefills.drop_if_unused(document.digest));
  TIFFIN_TRY(library.catalog.remove_record(document));
  return deletion;
}

// A flush overwrites removed objects on the disks of every node that is online.
void clear_disks(const Client& store, Deletion& deletion, const http::Caller& caller) {
  const Status flushed = store.flush({.timeout = kSlowCallTimeout, .stop = caller.stopping});
  if (!flushed.ok()) {
    note_text_and_kv(deletion, fmt::format("Its bytes may be on a disk until POST /drain succeeds, "
                                           "because the flush failed: {}.",
                                           flushed.error().message));
  }
  const Result<Stats> stats = store.stats({.stop = caller.stopping});
  if (!stats.ok() || stat_of<std::uint64_t>(*stats, "cluster_away_nodes") > 0) {
    note_text_and_kv(deletion,
                     "A node that is away from the cluster may have a copy on its disks until it "
                     "returns.");
  }
  const Result<std::vector<NodeInfo>> nodes = store.nodes({.stop = caller.stopping});
  const auto may_hide = [](const NodeInfo& node) {
    return node.hidden_objects > 0 || node.health == "unreachable";
  };
  if (!nodes.ok() || std::ranges::any_of(*nodes, may_hide)) {
    note_text_and_kv(deletion,
                     "A copy may be among the hard pins that `tiffin hidden` lists on some node.");
  }
}

}  // namespace

http::Outcome<Deletion> delete_document(Library& library, const std::string& id,
                                        const http::Caller& caller) {
  std::unique_lock lock(library.deletions, std::defer_lock);
  while (!lock.try_lock_for(http::Caller::kCheckInterval)) TIFFIN_TRY(caller.check());
  TIFFIN_LET(document, library.catalog.take(id));
  Result<Deletion> deletion = remove_from_store(library, document);
  if (!deletion.ok()) {
    library.catalog.put_back(document);
    return problem(http::kServiceUnavailable,
                   "the document is not deleted, because the store failed: {}; delete it again",
                   deletion.error().message);
  }
  lock.unlock();
  clear_disks(library.store, *deletion, caller);
  if (library.prompter.may_engine_keep_kv()) {
    deletion->remains.emplace_back(
        "The engine's own cache may have its KV until that memory is reused or the engine stops.");
  }
  return std::move(*deletion);
}

}  // namespace tiffin::service
