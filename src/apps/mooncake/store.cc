// Opens and closes a Store, and chooses the node for each call.
#include "apps/mooncake/store.h"

#include <algorithm>

#include "util/key.h"

namespace tiffin::mooncake {

Result<std::shared_ptr<Store>> Store::open(Settings settings) {
  print_library_log();
  auto store = std::make_shared<Store>(std::move(settings));
  TIFFIN_LET(local_buffer, LocalBuffer::create(store->settings_.local_buffer_bytes));
  store->local_buffer_ = std::move(local_buffer);
  if (const NodeOptions& options = store->settings_.node; options.memory_bytes > 0) {
    TIFFIN_LET(node, Node::start(options));
    // `tiffin hidden` needs the address.
    if (!store->settings_.node.disks.empty()) log("this segment is at " + node.network_address());
    store->node_ = std::move(node);
  }
  TIFFIN_LET(view, store->segments().refresh());
  for (const auto& segment : view->segments) {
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

// A call to a stopped node fails at once, which leaves time to try others.
Result<bool> Store::call_any_node(const Call& call, const Order& order) {
  std::vector<std::uint64_t> tried;
  Status last;
  for (const Time start = Clock::now(); tried.size() < kMaxNodesTried;) {
    TIFFIN_LET(view, tried.empty() ? segments().current() : segments().refresh_if_reachable());
    std::vector<Segment*> candidates;
    if (order) {
      candidates = order(*view);
    } else {
      for (std::size_t position = 0; position < std::min(view->segments.size(), tried.size() + 1);
           ++position)
        candidates.push_back(view->segments[position].get());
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

void Store::read(Keys keys, Indices indices, Codes& codes,
                 const std::function<Status(const Client&, const Indices&)>& visit) {
  // An invalid key cannot have been stored, so it is a miss.
  std::erase_if(indices, [&](std::size_t index) {
    return !check_key(keys[index]).ok() && (codes[index] = kNotFound, true);
  });
  const Result<ViewPtr> view = segments().current();
  if (!view.ok()) return fail_all(indices, report_error(view.error()), codes);
  if ((*view)->segments.empty()) return fail_all(indices, kNotFound, codes);

  // The first local segment is skipped: call_any_node() uses it below, and finds remote keys too.
  for (std::size_t position = 1; position < (*view)->local_count && !indices.empty(); ++position) {
    const Client& local_client = (*view)->segments[position]->local_client();
    const Batch<std::uint64_t> sizes = local_client.size_many_here(select_items(keys, indices));
    if (!sizes.ok()) continue;
    Indices present;
    Indices rest;
    for (std::size_t i = 0; i < indices.size(); ++i)
      (*(*sizes)[i] > 0 ? present : rest).push_back(indices[i]);
    if (!present.empty() && visit(local_client, present).ok()) indices = std::move(rest);
  }
  if (indices.empty()) return;
  const Result<bool> reached_node =
      call_any_node([&](const Client& client) { return visit(client, indices); });
  if (!reached_node.ok() || !*reached_node)
    fail_all(indices, reached_node.ok() ? kNotFound : report_error(reached_node.error()), codes);
}

Batch<std::vector<CopyInfo>> Store::locate(Keys keys) {
  Batch<std::vector<CopyInfo>> found = std::vector<Result<std::vector<CopyInfo>>>(keys.size());
  TIFFIN_TRY(call_any_node([&](const Client& client) -> Status {
    TIFFIN_LET(located, client.locate_many(keys));
    found = std::move(located);
    return {};
  }));
  for (Result<std::vector<CopyInfo>>& replicas : *found) {
    if (!replicas.ok()) replicas = std::vector<CopyInfo>();
  }
  return found;
}

}  // namespace tiffin::mooncake
