// Divides each quota between the members, so that it limits the whole cluster.
//
// Each member that has quotas reports its usage to the first member of the view, about once a
// second. The reply gives its share: what is left once every other member has what it uses, or an
// equal amount if that is less. The reports are soft state, which a new view rebuilds.
#pragma once

#include "server/cluster/replication/context.h"
#include "util/periodic_thread.h"

namespace tiffin::cluster {

// Returns the most bytes that a member may use of `limit`, beside these others. They keep their
// unevictable bytes in any case.
std::uint64_t fair_share(std::uint64_t limit, std::span<const store::Quotas::Usage> others);

class QuotaSharing {
 public:
  explicit QuotaSharing(const ClusterContext& context);

  Status start();
  // Call it when the quotas have changed.
  void wake() { thread_.wake(); }
  void stop() { thread_.stop(); }

 private:
  Time report();
  Result<QuotaShares> answer(const ReportQuotaUsage& request);

  const ClusterContext& context_;
  std::mutex mutex_;  // Guards `usage_`.
  // By the quota's namespace, and then by incarnation. Usage of 0 is left out.
  std::map<std::string, std::map<std::uint64_t, store::Quotas::Usage>> usage_;
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster
