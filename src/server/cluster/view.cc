#include "server/cluster/view.h"

#include <set>

namespace tiffin::cluster {
namespace {

Placement place(const std::vector<roster::Member>& members, const View* previous) {
  std::vector<std::string_view> names;
  for (const roster::Member& member : members) names.emplace_back(member.name);
  return Placement(names, previous != nullptr ? &previous->placement : nullptr);
}

}  // namespace

Error other_view() {
  return {Code::kUnavailable, "the nodes do not agree yet on who is in the cluster; check etcd"};
}

std::map<std::string, roster::Note> absentees_of(const roster::Snapshot& snapshot) {
  std::map<std::string, roster::Note> absent = snapshot.notes;
  for (const roster::Member& member : snapshot.members) absent.erase(member.name);
  return absent;
}

std::uint64_t fingerprint_of(const roster::Snapshot& snapshot) {
  std::string all;
  for (const roster::Member& member : snapshot.members)
    all += fmt::format("+{}", member.incarnation);
  for (const auto& [name, note] : absentees_of(snapshot))
    all += fmt::format("-{}", note.incarnation);
  return digest_of({}, all).high | 1U;
}

View::View(const roster::Snapshot& snapshot, std::uint64_t incarnation, const View* previous)
    : members(snapshot.members),
      placement(place(members, previous)),
      fingerprint(fingerprint_of(snapshot)) {
  std::set<std::string_view> distinct;
  for (Seat seat = 0; seat < size(); ++seat) {
    seats[members[seat].incarnation] = seat;
    distinct.insert(members[seat].host);
  }
  self = seats.at(incarnation);
  hosts = distinct.size();
  for (const auto& [name, note] : absentees_of(snapshot)) {
    if (note.run != 0) ++absent_with_disks;
    if (note.void_all) continue;
    absent_trust_any = true;
    if (!note.stale_names) absent_trust_names = true;
  }
}

}  // namespace tiffin::cluster
