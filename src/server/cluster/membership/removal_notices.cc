#include "server/cluster/membership/removal_notices.h"

#include "util/fiber/fiber_pool.h"
#include "util/log.h"
#include "util/thread_pool.h"

namespace tiffin::cluster {

void send_removal_notices(Peers& peers, const membership::Snapshot& snapshot,
                          std::uint64_t incarnation, const View* before) {
  const bool is_first_view = before == nullptr || before->self_member().incarnation != incarnation;
  std::vector<membership::NodeRecord> recipients;
  for (auto& [name, record] : offline_records_of(snapshot)) {
    // A node that has called this one has it in its view, and needs its promise.
    const bool is_settled =
        !is_first_view && (before->offline_incarnations.contains(record.incarnation) ||
                           peers.has_been_called_by(record.incarnation));
    if (!is_settled && !record.address.empty()) recipients.push_back(std::move(record));
  }
  if (recipients.empty()) return;
  const Time deadline = Clock::now() + (Clock::duration(kShortTimeout) / 2);
  // The address may be another node's by now, whose health these attempts must not affect.
  transport::ConnectionPool connections(peers.connection_options());
  const auto notify = [&](std::size_t number) {
    const membership::NodeRecord& record = recipients[number];
    const Status sent = connections.with_connection(
        record.address, {deadline}, [&](transport::Connection& connection) -> Status {
          TIFFIN_TRY(connection.send_request(RemovalNotice{{0, incarnation, record.incarnation}}));
          return {};
        });
    if (!sent.ok())
      write_log(LogLevel::kDebug, "no removal notice has reached " + printable(record.address));
  };
  run_on_fiber([&] { in_parallel(recipients.size(), notify); });
}

}  // namespace tiffin::cluster
