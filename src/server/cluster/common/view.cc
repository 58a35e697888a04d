#include "server/cluster/common/view.h"

#include <set>

namespace tiffin::cluster {
namespace {

Placement make_placement(const std::vector<membership::Member>& members, const View* previous) {
  std::vector<std::string_view> names;
  for (const membership::Member& member : members) names.emplace_back(member.name);
  return Placement(names, previous != nullptr ? &previous->placement : nullptr);
}

}  // namespace

Error view_mismatch() {
  return {Code::kUnavailable, "the nodes do not agree yet on who is in the cluster; check etcd"};
}

std::map<std::string, membership::NodeRecord> offline_records_of(
    const membership::Snapshot& snapshot) {
  std::map<std::string, membership::NodeRecord> offline = snapshot.node_records;
  for (const membership::Member& member : snapshot.members) offline.erase(member.name);
  return offline;
}

std::uint64_t fingerprint_of(const membership::Snapshot& snapshot) {
  std::string all;
  for (const membership::Member& member : snapshot.members)
    all += fmt::format("+{}", member.incarnation);
  for (const auto& [name, record] : offline_records_of(snapshot))
    all += fmt::format("-{}", record.incarnation);
  return digest_of({}, all).high | 1U;
}

View::View(const membership::Snapshot& snapshot, std::uint64_t incarnation, const View* previous)
    : members(snapshot.members),
      placement(make_placement(members, previous)),
      fingerprint(fingerprint_of(snapshot)) {
  std::set<std::string_view> distinct;
  for (NodeIndex node_index = 0; node_index < size(); ++node_index) {
    node_indices[members[node_index].incarnation] = node_index;
    distinct.insert(members[node_index].host);
  }
  self = node_indices.at(incarnation);
  host_count = distinct.size();
  for (const auto& [name, record] : offline_records_of(snapshot)) {
    offline_incarnations.insert(record.incarnation);
    if (!record.address.empty()) offline_addresses.insert(record.address);
    if (record.disk_run_id != 0) ++offline_with_disks;
    if (record.all_suspect) continue;
    must_record_invalidation = true;
    if (!record.has_unlisted_writes) must_register_writer = true;
  }
  for (const membership::Member& member : members) offline_addresses.erase(member.address);
}

}  // namespace tiffin::cluster
