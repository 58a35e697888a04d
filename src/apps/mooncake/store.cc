// Opening and closing, and the choice of a node for each call.
#include "apps/mooncake/store.h"

#include <algorithm>

#include "util/key.h"

namespace tiffin::mooncake {

Result<std::shared_ptr<Store>> Store::open(Settings settings) {
  print_library_log();
  auto store = std::make_shared<Store>(std::move(settings));
  TIFFIN_LET(staging, Staging::create(store->settings_.local_buffer_bytes));
  store->staging_ = std::move(staging);
  if (const NodeOptions& options = store->settings_.node; options.memory_bytes > 0) {
    TIFFIN_LET(node, Node::start(options));
    // `tiffin hidden` needs the address.
    if (!store->settings_.node.disks.empty()) log("this segment is at " + node.network_address());
    store->node_ = std::move(node);
  }
  TIFFIN_LET(pool, store->segments().refresh());
  for (const auto& segment : pool->segments) {
    if (store->node_ && segment->member().socket == store->node_->address())
      store->member_name_ = segment->member().name;
  }
  return store;
}

bool Store::close() {
  Status stopped;
  std::call_once(closed_, [&] {
    segments().close();
    if (!node_) return;
    stopped = node_->stop();
    node_.reset();
  });
  if (!stopped.ok()) log(stopped.error().message);
  return stopped.ok();
}

Status Store::check_health() {
  TIFFIN_TRY(segments().refresh());
  return {};
}

// A node that has gone fails at once, so there is time for others.
Result<bool> Store::through_any(const Call& call, const Order& order) {
  std::vector<std::uint64_t> tried;
  Status last;
  for (const Time start = Clock::now(); tried.size() < kMostTried;) {
    TIFFIN_LET(pool, tried.empty() ? segments().current() : segments().fresh());
    std::vector<Segment*> candidates;
    if (order) {
      candidates = order(*pool);
    } else {
      for (std::size_t at = 0; at < std::min(pool->segments.size(), tried.size() + 1); ++at)
        candidates.push_back(pool->segments[at].get());
    }
    if (candidates.empty()) return false;
    const auto next = std::ranges::find_if(candidates, [&](const Segment* segment) {
      return std::ranges::count(tried, segment->member().incarnation) == 0;
    });
    if (next == candidates.end()) break;
    const Result<Client> client = (*next)->client();
    last = client.ok() ? call(*client) : client.error();
    if (last.ok()) return true;
    if (last.error().code != Code::kUnavailable ||
        Clock::now() - start > settings_.node.network.liveness) {
      break;
    }
    tried.push_back((*next)->member().incarnation);
  }
  return last.error();
}

void Store::read(Keys keys, Rows rows, Codes& codes,
                 const std::function<Status(const Client&, const Rows&)>& visit) {
  // No such key can have been put.
  std::erase_if(rows, [&](std::size_t row) {
    return !check_key(keys[row]).ok() && (codes[row] = kNotFound, true);
  });
  const Result<std::shared_ptr<const Pool>> pool = segments().current();
  if (!pool.ok()) return fail_rows(rows, code_of(pool.error()), codes);
  if ((*pool)->segments.empty()) return fail_rows(rows, kNotFound, codes);

  // The first is left to the call below, which also finds what is far away.
  for (std::size_t at = 1; at < (*pool)->near_count && !rows.empty(); ++at) {
    const Client& near = (*pool)->segments[at]->near();
    const Batch<std::uint64_t> sizes = near.size_many_here(pick(keys, rows));
    if (!sizes.ok()) continue;
    Rows held;
    Rows rest;
    for (std::size_t each = 0; each < rows.size(); ++each)
      (*(*sizes)[each] > 0 ? held : rest).push_back(rows[each]);
    if (!held.empty() && visit(near, held).ok()) rows = std::move(rest);
  }
  if (rows.empty()) return;
  const Result<bool> ran = through_any([&](const Client& client) { return visit(client, rows); });
  if (!ran.ok() || !*ran) fail_rows(rows, ran.ok() ? kNotFound : code_of(ran.error()), codes);
}

Batch<std::vector<CopyInfo>> Store::locate(Keys keys) {
  Batch<std::vector<CopyInfo>> found = std::vector<Result<std::vector<CopyInfo>>>(keys.size());
  TIFFIN_TRY(through_any([&](const Client& client) -> Status {
    TIFFIN_LET(located, client.locate_many(keys));
    found = std::move(located);
    return {};
  }));
  for (Result<std::vector<CopyInfo>>& copies : *found) {
    if (!copies.ok()) copies = std::vector<CopyInfo>();
  }
  return found;
}

}  // namespace tiffin::mooncake
