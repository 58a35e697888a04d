#include "server/cluster/operations/quota_sharing.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

using store::Quotas;

// In a large cluster the members report less often, so that the first gets 50 reports a second.
Clock::duration report_interval(std::size_t members) {
  return std::max<Clock::duration>(std::chrono::seconds(1),
                                   std::chrono::milliseconds(20) * members);
}

}  // namespace

std::uint64_t fair_share(std::uint64_t limit, std::span<const Quotas::Usage> others) {
  const auto fits = [&](std::uint64_t share) {
    std::uint64_t total = share;
    for (const Quotas::Usage& other : others)
      total = shm::saturating_add(total,
                                  std::min(other.bytes, std::max(share, other.unevictable_bytes)));
    return total <= limit;
  };
  std::uint64_t share = 0;
  for (std::uint64_t step = std::bit_floor(limit); step > 0; step /= 2) {
    if (fits(share + step)) share += step;
  }
  return share;
}

QuotaSharing::QuotaSharing(const ClusterContext& context) : context_(context) {
  context.peers.register_handler<ReportQuotaUsage>(
      [this](const ReportQuotaUsage& request) { return answer(request); });
}

Status QuotaSharing::start() {
  return thread_.start("tiffin-quotas", [this] { return report(); });
}

// If the first member does not answer, this node keeps its shares.
Time QuotaSharing::report() {
  ReportQuotaUsage request;
  StoreLock lock(context_.locked_store);
  for (const auto& [name, account] : context_.store().quotas().accounts()) {
    if (account.limit != 0)
      request.items.push_back(
          {name, account.limit, account.total.bytes, account.total.unevictable_bytes});
  }
  lock.unlock();
  if (request.items.empty()) return Time::max();
  const ViewPtr view = context_.peers.view();
  const Result<QuotaShares> reply =
      context_.peers.call(*view, 0, request, {Clock::now() + kShortTimeout});
  if (reply.ok() && reply->items.size() == request.items.size()) {
    lock.lock();
    for (std::size_t i = 0; i < reply->items.size(); ++i) {
      context_.store().limits().set_share(request.items[i].name, reply->items[i].share,
                                          reply->items[i].bytes_elsewhere);
    }
    context_.locked_store.wakeup().notify();
  }
  return Clock::now() + report_interval(view->size());
}

Result<QuotaShares> QuotaSharing::answer(const ReportQuotaUsage& request) {
  TIFFIN_LET(view, context_.peers.require_same_view(request.envelope));
  if (request.items.size() > kMaxQuotas) return invalid("there are too many quotas");
  const std::scoped_lock lock(mutex_);
  for (auto& [name, by_member] : usage_) {
    std::erase_if(by_member, [&](const auto& entry) {
      return entry.first == request.envelope.from || !view->contains(entry.first);
    });
  }
  QuotaShares reply;
  std::vector<Quotas::Usage> others;
  for (const ReportQuotaUsage::Item& item : request.items) {
    auto& by_member = usage_[item.name];
    std::uint64_t bytes_elsewhere = 0;
    others.clear();
    for (const auto& [member, usage] : by_member)
      bytes_elsewhere = shm::saturating_add(bytes_elsewhere, others.emplace_back(usage).bytes);
    reply.items.push_back({fair_share(item.limit, others), bytes_elsewhere});
    if (item.bytes > 0) by_member[request.envelope.from] = {item.bytes, item.unevictable_bytes};
  }
  std::erase_if(usage_, [](const auto& entry) { return entry.second.empty(); });
  return reply;
}

}  // namespace tiffin::cluster
