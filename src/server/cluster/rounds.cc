#include "server/cluster/rounds.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

constexpr std::chrono::seconds kFlushPatience{60};

Result<wire::Listing> list_here(const Site& site, const ListHere& request) {
  const StoreLock lock(site.desk);
  TIFFIN_TRY(site.check_fence(request.scope));
  std::vector<ObjectInfo> objects;
  wire::Listing reply;
  reply.cursor = site.desk.store().list(request.scope, request.prefix, request.cursor, objects);
  for (ObjectInfo& object : objects) reply.items.push_back({std::move(object)});
  return reply;
}

// Returns a callback that reports the time spent on the disk's backlog, up to `allowance` in total.
std::function<void()> credit_for_backlog(Clock::duration allowance, const Report& report) {
  return [allowance, &report, reported = Clock::now()]() mutable {
    const Time now = Clock::now();
    const Clock::duration credit = std::min(now - std::exchange(reported, now), allowance);
    allowance -= credit;
    report(credit);
  };
}

Result<wire::Outcomes> persist_here(const Site& site, const Persist& request,
                                    const Report& report) {
  const wire::Keys& keys = request.keys;
  if (request.versions.size() != keys.keys.size()) return invalid("each key needs a version");
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  wire::Outcomes reply{std::vector(digests.size(), Outcome::kNo)};
  StoreLock lock(site.desk);
  store::DiskTier& disk = site.desk.store().disk();
  if (!disk.exists()) return reply;
  const auto slot_at = [&](std::size_t row) TIFFIN_REQUIRES(store_mutex) {
    const Slot slot = site.desk.objects().find(keys.scope, keys.keys[row]);
    const bool stays = slot != store::kNoSlot && !site.holdings.leaving.contains(digests[row]) &&
                       site.desk.objects()[slot].version >= request.versions[row];
    return stays ? slot : store::kNoSlot;
  };
  std::vector<Slot> slots;
  for (std::size_t row = 0; row < digests.size(); ++row) slots.push_back(slot_at(row));
  std::erase(slots, store::kNoSlot);
  const Clock::duration allowance = allowance_for(disk.writes().backlog_bytes());
  const Status written = site.desk.await_durable(slots, Clock::now() + kDiskPatience + allowance,
                                                 credit_for_backlog(allowance, report));
  if (!written.ok() && written.error().code != Code::kStoreFull) return written.error();
  for (std::size_t row = 0; row < digests.size(); ++row) {
    if (const Slot slot = slot_at(row); slot != store::kNoSlot)
      reply.outcomes[row] = disk.is_durable(slot) ? Outcome::kYes : Outcome::kNoRoom;
  }
  return reply;
}

Result<wire::Number> flush_here(const Site& site, const Report& report) {
  site.absentees.save_log();
  StoreLock lock(site.desk);
  store::DiskTier& disk = site.desk.store().disk();
  if (!disk.exists()) return wire::Number{};
  const Clock::duration allowance = allowance_for(disk.writes().backlog_bytes());
  const Time until = Clock::now() + kFlushPatience + allowance;
  TIFFIN_TRY(site.desk.await_disk(
      until, [&](auto then) { disk.flush(std::move(then)); },
      credit_for_backlog(allowance, report)));
  return wire::Number{};
}

}  // namespace

void serve_rounds(const Site& site) {
  site.peers.on<ListHere>([site](const ListHere& request) { return list_here(site, request); });
  site.peers.on<FlushHere>(
      [site](const FlushHere&, const Report& report) { return flush_here(site, report); });
  site.peers.on<Persist>([site](const Persist& request, const Report& report) {
    return persist_here(site, request, report);
  });
  site.peers.on<Describe>([site](const Describe&) -> Result<wire::NodeList> {
    const StoreLock lock(site.desk);
    NodeInfo self = fill_of(site.desk.store());
    self.health = health_of(site);
    return wire::NodeList::of({&self, 1});
  });
}

Result<wire::Listing> list(const Site& site, const wire::List& request, const Time& until) {
  wire::Listing reply;
  TIFFIN_TRY(site.peers.persist(until, [&](const View& view) -> Status {
    const auto member =
        std::ranges::lower_bound(view.members, request.node, {}, &roster::Member::name);
    if (member == view.members.end()) return {};
    const auto seat = static_cast<Seat>(member - view.members.begin());
    const ListHere part{
        {}, request.scope, request.prefix, member->name == request.node ? request.cursor : 0};
    Result<wire::Listing> listing = site.peers.ask(view, seat, part, {until});
    if (!listing.ok() && site.peers.health(view, seat) != net::Health::kGone)
      return listing.error();
    if (listing.ok()) reply = std::move(*listing);
    const auto next = reply.cursor != 0 ? member : std::next(member);
    reply.node = next != view.members.end() ? next->name : "";
    return {};
  }));
  return reply;
}

// Flushes every member, since values that were put here may have spilled or been replicated
// anywhere.
Result<wire::Number> flush(const Site& site, Budget& budget) {
  const ViewPtr view = site.peers.view();
  TIFFIN_TRY(fan_out(everyone(*view), [&](Seat seat, const Rows& /*rows*/) -> Status {
    TIFFIN_TRY(site.peers.ask(*view, seat, FlushHere{}, budget.limit()));
    return {};
  }));
  return wire::Number{};
}

wire::NodeList list_nodes(const Site& site, const Time& until) {
  const ViewPtr view = site.peers.view();
  std::vector<NodeInfo> nodes(view->size());
  static_cast<void>(fan_out(everyone(*view), [&](Seat seat, const Rows& /*rows*/) -> Status {
    const Result<wire::NodeList> own = site.peers.ask(*view, seat, Describe{}, Limit::brief(until));
    NodeInfo& node = nodes[seat];
    node.health = "unreachable";
    if (own.ok() && own->items.size() == 1) node = own->nodes()[0];
    node.address = view->members[seat].address;
    node.host = view->members[seat].host;
    node.release = view->members[seat].release;
    return {};
  }));
  std::ranges::sort(nodes, {}, &NodeInfo::address);
  return wire::NodeList::of(nodes);
}

NodeInfo fill_of(store::Store& store) {
  return {.objects = store.objects().spaces().visible_objects(),
          .memory_used_bytes = store.capacity() - store.free_bytes(),
          .memory_capacity_bytes = store.capacity(),
          .disk_used_bytes = store.disk().used_bytes(),
          .disk_capacity_bytes = store.disk().capacity_bytes(),
          .hidden_objects = store.objects().spaces().hidden_objects()};
}

std::string health_of(const Site& site) {
  if (site.membership.probation()) return "joining";
  if (!site.desk.names_are_valid()) return "fenced";
  if (site.holdings.draining) return "draining";
  if (site.membership.is_cut_off()) return "no-etcd";
  return site.publisher.is_settled() ? "ok" : "settling";
}

}  // namespace tiffin::cluster
