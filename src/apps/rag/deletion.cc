#include "apps/rag/deletion.h"

#include "util/stats.h"

namespace tiffin::rag {
namespace {

void report_kv_remains(Deletion& deletion, std::string reason) {
  deletion.is_kv_removed = false;
  deletion.remains.push_back(std::move(reason));
}

void report_text_and_kv_remain(Deletion& deletion, std::string reason) {
  deletion.is_text_removed = false;
  report_kv_remains(deletion, std::move(reason));
}

// The document must already be unlisted. Its record is removed last, so that a crash cannot leave
// KV without its document.
Result<Deletion> remove_from_store(ServiceContext& context, const Document& document) {
  Deletion deletion;
  if (context.catalog.has_text(document.digest)) {
    report_text_and_kv_remain(deletion,
                              "Another document has the same text, and keeps it and its KV.");
    TIFFIN_TRY(context.catalog.remove_record(document));
    return deletion;
  }
  if (context.prefixes.is_in_use(document.digest) || context.prefills.is_in_progress(document)) {
    report_kv_remains(deletion,
                      "A request still uses the document. Its KV is removed when that ends.");
  } else if (!context.prefills.find(document).unreported.empty()) {
    report_kv_remains(
        deletion,
        "The engine did not report one of the document's prefills. If it stored KV, that stays "
        "until it is evicted.");
  }
  if (document.has_untracked_kv) {
    report_kv_remains(
        deletion,
        "An earlier release of Tiffin kept this text. Blocks that its questions stored stay "
        "until they are evicted.");
  }
  TIFFIN_TRY(context.prefixes.remove(document.digest));
  TIFFIN_TRY(context.prefills.drop_if_unused(document.digest));
  TIFFIN_TRY(context.catalog.remove_record(document));
  return deletion;
}

// A flush overwrites removed objects on the disks of every node that is online.
void clear_disks(const Client& store, Deletion& deletion, const http::Caller& caller) {
  const Status flushed = store.flush({.timeout = kSlowCallTimeout, .stop = caller.stopping});
  if (!flushed.ok()) {
    report_text_and_kv_remain(deletion,
                              fmt::format("Its bytes may be on a disk until POST /drain succeeds, "
                                          "because the flush failed: {}.",
                                          flushed.error().message));
  }
  const Result<Stats> stats = store.stats({.stop = caller.stopping});
  if (!stats.ok() || get_stat<std::uint64_t>(*stats, "cluster_away_nodes") > 0) {
    report_text_and_kv_remain(
        deletion,
        "A node that is away from the cluster may have a copy on its disks until it returns.");
  }
  const Result<std::vector<NodeInfo>> nodes = store.nodes({.stop = caller.stopping});
  const auto may_have_hidden = [](const NodeInfo& node) {
    return node.hidden_objects > 0 || node.health == "unreachable";
  };
  if (!nodes.ok() || std::ranges::any_of(*nodes, may_have_hidden)) {
    report_text_and_kv_remain(
        deletion, "A copy may be among the hard pins that `tiffin hidden` lists on some node.");
  }
}

}  // namespace

http::Outcome<Deletion> delete_document(ServiceContext& context, const std::string& id,
                                        const http::Caller& caller) {
  std::unique_lock lock(context.deletion_mutex, std::defer_lock);
  while (!lock.try_lock_for(http::Caller::kCheckInterval)) TIFFIN_TRY(caller.check());
  TIFFIN_LET(document, context.catalog.unlist(id));
  Result<Deletion> deletion = remove_from_store(context, document);
  if (!deletion.ok()) {
    context.catalog.relist(document);
    return problem(http::kServiceUnavailable,
                   "the document is not deleted, because the store failed: {}; delete it again",
                   deletion.error().message);
  }
  lock.unlock();
  clear_disks(context.store, *deletion, caller);
  if (context.prompt_builder.may_engine_keep_kv()) {
    deletion->remains.emplace_back(
        "The engine's own cache may have its KV until that memory is reused or the engine stops.");
  }
  return std::move(*deletion);
}

}  // namespace tiffin::rag
