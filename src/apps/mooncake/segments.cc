#include "apps/mooncake/segments.h"

#include <algorithm>
#include <map>
#include <set>

#include "apps/mooncake/log.h"
#include "protocol/transport/endpoint.h"
#include "util/errors.h"
#include "util/random.h"
#include "util/sizes.h"

namespace tiffin::mooncake {
namespace {

// The timeout covers a write that waits for a dead node to be removed from the membership.
ClientOptions options_for(const Settings& settings) {
  const NetworkOptions& network = settings.node.network;
  return {.timeout = network.liveness + std::chrono::seconds(5),
          .token = network.token,
          .plaintext = network.plaintext};
}

std::uint64_t bytes_of(const Segment* segment) { return segment->member().memory_bytes; }

// Returns whether this host has at least half of the mean host's memory. Local segments are much
// faster, but a host with little memory that preferred them would leave the cluster unused.
bool has_fair_share(const ClusterView& view) {
  std::uint64_t local_bytes = 0;
  std::uint64_t all_bytes = 0;
  std::set<std::string_view> other_hosts;
  for (const auto& segment : view.segments) {
    all_bytes += bytes_of(segment.get());
    if (segment->is_local()) {
      local_bytes += bytes_of(segment.get());
    } else {
      other_hosts.insert(segment->member().host);
    }
  }
  return 2 * local_bytes >= all_bytes / (other_hosts.size() + 1);
}

// Chooses at random, weighted by size, so that all segments fill and evict at the same rate.
Segment* choose_weighted(std::span<Segment* const> segments) {
  std::uint64_t total = 0;
  for (const Segment* segment : segments) total += bytes_of(segment);
  thread_local std::mt19937_64 random(random_uint64());
  std::uint64_t point = random() % std::max<std::uint64_t>(total, 1);
  for (Segment* segment : segments) {
    if (point < bytes_of(segment)) return segment;
    point -= bytes_of(segment);
  }
  return segments.front();
}

void warn_of_loopback(const ClusterView& view) {
  const auto is_unreachable = [&](const auto& segment) {
    const membership::Member& member = segment->member();
    return (member.address.starts_with("127.") || member.address.starts_with("[::1]")) &&
           std::ranges::any_of(view.segments, [&](const auto& other) {
             return other->member().host != member.host;
           });
  };
  if (!std::ranges::any_of(view.segments, is_unreachable)) return;
  log_once(
      "a segment listens on a loopback address, which the cluster's other hosts cannot reach; give "
      "its client that host's address as local_hostname");
}

bool is_offline_disk(const membership::Snapshot& snapshot, const std::string& name) {
  const membership::NodeRecord& record = snapshot.node_records.at(name);
  return record.disk_run_id != 0 && !record.all_suspect &&
         std::ranges::count(snapshot.members, name, &membership::Member::name) == 0;
}

// Returns false if another writer changed a node record meanwhile.
Result<bool> try_invalidate_offline_disks(membership::MembershipStore& membership,
                                          const std::string& namespace_name, bool removes_all) {
  TIFFIN_LET(snapshot, membership.read());
  for (auto [name, record] : snapshot.node_records) {
    if (!is_offline_disk(snapshot, name) || !record.add_invalidation({namespace_name}, removes_all))
      continue;
    record.edit_stamp = record.edit_stamp.next();
    TIFFIN_LET(updated, membership.update_record(name, record, false));
    if (!updated) return false;
  }
  return true;
}

template <class Condition>
void prefer(std::vector<Segment*>& segments, Condition condition) {
  if (std::ranges::any_of(segments, condition)) std::erase_if(segments, std::not_fn(condition));
}

}  // namespace

Segment::Segment(membership::Member member, const Settings& settings)
    : member_(std::move(member)),
      options_(options_for(settings)),
      namespace_name_(settings.namespace_name) {
  if (member_.socket.empty()) return;
  if (Result<Client> client = connect(member_.socket); client.ok())
    local_client_ = std::move(*client);
}

Result<Client> Segment::client() {
  if (local_client_) return *local_client_;
  if (const std::scoped_lock lock(mutex_); remote_client_) return *remote_client_;
  TIFFIN_LET(client, connect(std::string(transport::kScheme) + member_.address));
  const std::scoped_lock lock(mutex_);
  if (!remote_client_) remote_client_ = client;
  return *remote_client_;
}

void Segment::close() {
  const std::scoped_lock lock(mutex_);
  if (local_client_) local_client_->close();
  if (remote_client_) remote_client_->close();
}

Result<Client> Segment::connect(const std::string& address) const {
  TIFFIN_LET(client, Client::connect(address, options_));
  return client.in_namespace(namespace_name_);
}

std::vector<Segment*> ClusterView::choose(const Config& config, std::string_view replica_node,
                                          std::uint64_t bytes, std::uint64_t largest) const {
  std::vector<Segment*> fitting;
  for (const auto& segment : segments) {
    if (bytes_of(segment.get()) >= footprint(largest)) fitting.push_back(segment.get());
  }
  if (fitting.size() < 2) return fitting;
  std::vector<Segment*> best = fitting;
  prefer(best, [&](const Segment* segment) { return segment->member().address == replica_node; });
  for (const std::string& name : config.preferred())
    prefer(best, [&](const Segment* segment) { return segment->member().label == name; });
  if (has_fair_share(*this))
    prefer(best, [](const Segment* segment) { return segment->is_local(); });
  prefer(best, [&](const Segment* segment) { return bytes_of(segment) >= bytes; });
  std::iter_swap(fitting.begin(), std::ranges::find(fitting, choose_weighted(best)));
  return fitting;
}

std::uint64_t ClusterView::largest_segment() const {
  std::uint64_t largest = 0;
  for (const auto& segment : segments) largest = std::max(largest, bytes_of(segment.get()));
  return largest;
}

bool ClusterView::has_segment(std::string_view name) const {
  return std::ranges::any_of(segments,
                             [&](const auto& segment) { return segment->member().label == name; });
}

Result<ViewPtr> SegmentWatcher::current() {
  ViewPtr view = cached();
  if (view && !view->segments.empty()) [[likely]]
    return view;
  return refresh();
}

Result<ViewPtr> SegmentWatcher::refresh() {
  const std::unique_lock refresh_lock(refresh_mutex_, kMembershipTimeout);
  if (!refresh_lock)
    return fail(Code::kUnavailable, "the master does not answer; check that it runs");
  if (closed_) return invalid("the store is closed; call setup again");
  Result<ViewPtr> view = settings_.attach_to.empty() ? read_membership() : read_attached_node();
  last_refresh_failed_ = !view.ok();
  TIFFIN_TRY(view);
  ViewPtr before = *view;
  const std::scoped_lock lock(mutex_);
  view_.swap(before);
  return view;
}

Status SegmentWatcher::invalidate_offline_disks(bool removes_all) {
  constexpr int kTries = 8;
  Result<ViewPtr> view = refresh_if_reachable();
  TIFFIN_LET(last_view, view.ok() ? view : current());
  // `membership_` does not change once there is a view, so it needs no lock here.
  for (int tried = 0; last_view->has_offline_disk; ++tried) {
    if (tried == kTries)
      return fail(Code::kUnavailable, "the membership keeps changing; try again");
    TIFFIN_LET(invalidated,
               try_invalidate_offline_disks(*membership_, settings_.namespace_name, removes_all));
    if (invalidated) break;
  }
  return {};
}

void SegmentWatcher::close() {
  ViewPtr last;
  {
    const std::scoped_lock locks(refresh_mutex_, mutex_);
    closed_ = true;
    last.swap(view_);
  }
  poller_.stop();
  if (!last) return;
  for (const auto& segment : last->segments) segment->close();
}

Status SegmentWatcher::start() {
  const NetworkOptions& network = settings_.node.network;
  TIFFIN_LET(membership, membership::make_etcd_membership_store(network.etcd, network.cluster));
  TIFFIN_TRY(poller_.start("tiffin-segments", [this] {
    static_cast<void>(refresh());
    return Clock::now() + std::chrono::seconds(1);
  }));
  membership_ = std::move(membership);
  return {};
}

Result<ViewPtr> SegmentWatcher::read_membership() {
  if (!membership_) TIFFIN_TRY(start());
  ViewPtr before = cached();
  TIFFIN_LET(revision, membership_->revision(kMembershipTimeout));
  if (before && revision == revision_) return before;
  TIFFIN_LET(snapshot, membership_->read());
  std::map<std::uint64_t, std::shared_ptr<Segment>> previous;
  if (before) {
    for (const auto& segment : before->segments) previous[segment->member().incarnation] = segment;
  }
  auto view = std::make_shared<ClusterView>();
  for (const membership::Member& member : snapshot.members) {
    const std::shared_ptr<Segment>& existing = previous[member.incarnation];
    view->segments.push_back(existing ? existing : std::make_shared<Segment>(member, settings_));
  }
  view->has_offline_disk = std::ranges::any_of(snapshot.node_records, [&](const auto& entry) {
    return is_offline_disk(snapshot, entry.first);
  });
  warn_of_loopback(*view);
  // Shuffle, so that the clients that have no local node do not all call the same one.
  std::ranges::shuffle(view->segments, std::mt19937_64(random_uint64()));
  view->node_count = view->segments.size();
  view->local_count =
      view->node_count - std::ranges::partition(view->segments, &Segment::is_local).size();
  revision_ = snapshot.revision;
  return ViewPtr(std::move(view));
}

Result<ViewPtr> SegmentWatcher::read_attached_node() {
  const ViewPtr before = cached();
  const std::string& address = settings_.attach_to;
  const bool is_remote = address.starts_with(transport::kScheme);
  TIFFIN_LET(client, before ? before->segments[0]->client()
                            : Client::connect(address, options_for(settings_)));
  TIFFIN_LET(stats, client.stats());
  const auto number = [&](const char* name) {
    const auto found = stats.find(name);
    return found != stats.end() ? std::get<std::uint64_t>(found->second) : 1;
  };
  const membership::Member member{
      .address = is_remote ? address.substr(transport::kScheme.size()) : "",
      .socket = is_remote ? "" : address,
      .memory_bytes = number("memory_capacity_bytes")};
  auto segment = before ? before->segments[0] : std::make_shared<Segment>(member, settings_);
  const std::size_t local_count = segment->is_local() ? 1 : 0;
  return std::make_shared<const ClusterView>(
      ClusterView{{segment}, local_count, number("cluster_nodes")});
}

ViewPtr SegmentWatcher::cached() const {
  const std::scoped_lock lock(mutex_);
  return view_;
}

}  // namespace tiffin::mooncake
