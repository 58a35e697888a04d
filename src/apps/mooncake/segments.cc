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

using PoolPtr = std::shared_ptr<const Pool>;

// A write may have to wait for a dead node to be expelled.
ClientOptions options_for(const Settings& settings) {
  const NetworkOptions& network = settings.node.network;
  return {.timeout = network.liveness + std::chrono::seconds(5),
          .token = network.token,
          .plaintext = network.plaintext};
}

std::uint64_t bytes_of(const Segment* segment) { return segment->member().memory_bytes; }

// Shared memory is much faster, but a host that lends little would leave the pool unused.
bool lends_its_share(const Pool& pool) {
  std::uint64_t near_bytes = 0;
  std::uint64_t all_bytes = 0;
  std::set<std::string_view> other_hosts;
  for (const auto& segment : pool.segments) {
    all_bytes += bytes_of(segment.get());
    if (segment->is_near()) {
      near_bytes += bytes_of(segment.get());
    } else {
      other_hosts.insert(segment->member().host);
    }
  }
  return 2 * near_bytes >= all_bytes / (other_hosts.size() + 1);
}

// By their sizes, so that all fill and turn over alike.
Segment* draw(std::span<Segment* const> segments) {
  std::uint64_t total = 0;
  for (const Segment* segment : segments) total += bytes_of(segment);
  thread_local std::mt19937_64 random(random_word());
  std::uint64_t ticket = random() % std::max<std::uint64_t>(total, 1);
  for (Segment* segment : segments) {
    if (ticket < bytes_of(segment)) return segment;
    ticket -= bytes_of(segment);
  }
  return segments.front();
}

void warn_of_loopback(const Pool& pool) {
  const auto is_out_of_reach = [&](const auto& segment) {
    const roster::Member& member = segment->member();
    return (member.address.starts_with("127.") || member.address.starts_with("[::1]")) &&
           std::ranges::any_of(pool.segments, [&](const auto& other) {
             return other->member().host != member.host;
           });
  };
  if (!std::ranges::any_of(pool.segments, is_out_of_reach)) return;
  log_once(
      "a segment listens on a loopback address, which the pool's other hosts cannot reach; give "
      "its client that host's address as local_hostname");
}

bool is_absent_disk(const roster::Snapshot& snapshot, const std::string& name) {
  const roster::Note& note = snapshot.notes.at(name);
  return note.run != 0 && !note.void_all &&
         std::ranges::count(snapshot.members, name, &roster::Member::name) == 0;
}

// False if a note changed meanwhile.
Result<bool> try_to_warn(roster::Roster& roster, const std::string& space, bool removes_all) {
  constexpr std::size_t kMaxVoidSpaces = 64;
  TIFFIN_LET(snapshot, roster.read());
  for (auto [name, note] : snapshot.notes) {
    if (!is_absent_disk(snapshot, name) || std::ranges::count(note.void_spaces, space) > 0)
      continue;
    note.void_all = !removes_all || note.void_spaces.size() >= kMaxVoidSpaces;
    if (!note.void_all) note.void_spaces.push_back(space);
    note.amendment = note.amendment.next();
    TIFFIN_LET(amended, roster.amend(name, note, false));
    if (!amended) return false;
  }
  return true;
}

template <class Condition>
void keep_if_any(std::vector<Segment*>& segments, Condition condition) {
  if (std::ranges::any_of(segments, condition)) std::erase_if(segments, std::not_fn(condition));
}

}  // namespace

Segment::Segment(roster::Member member, const Settings& settings)
    : member_(std::move(member)), options_(options_for(settings)), space_(settings.space) {
  if (member_.socket.empty()) return;
  if (Result<Client> client = connect(member_.socket); client.ok()) near_ = std::move(*client);
}

Result<Client> Segment::client() {
  if (near_) return *near_;
  if (const std::scoped_lock lock(mutex_); far_) return *far_;
  TIFFIN_LET(client, connect(std::string(net::kScheme) + member_.address));
  const std::scoped_lock lock(mutex_);
  if (!far_) far_ = client;
  return *far_;
}

void Segment::close() {
  const std::scoped_lock lock(mutex_);
  if (near_) near_->close();
  if (far_) far_->close();
}

Result<Client> Segment::connect(const std::string& address) const {
  TIFFIN_LET(client, Client::connect(address, options_));
  return client.in_namespace(space_);
}

std::vector<Segment*> Pool::choose(const Config& config, std::string_view holder,
                                   std::uint64_t bytes, std::uint64_t largest) const {
  std::vector<Segment*> fitting;
  for (const auto& segment : segments) {
    if (bytes_of(segment.get()) >= footprint(largest)) fitting.push_back(segment.get());
  }
  if (fitting.size() < 2) return fitting;
  std::vector<Segment*> best = fitting;
  keep_if_any(best, [&](const Segment* segment) { return segment->member().address == holder; });
  for (const std::string& name : config.preferred())
    keep_if_any(best, [&](const Segment* segment) { return segment->member().label == name; });
  if (lends_its_share(*this))
    keep_if_any(best, [](const Segment* segment) { return segment->is_near(); });
  keep_if_any(best, [&](const Segment* segment) { return bytes_of(segment) >= bytes; });
  std::iter_swap(fitting.begin(), std::ranges::find(fitting, draw(best)));
  return fitting;
}

std::uint64_t Pool::largest_segment() const {
  std::uint64_t largest = 0;
  for (const auto& segment : segments) largest = std::max(largest, bytes_of(segment.get()));
  return largest;
}

bool Pool::has(std::string_view name) const {
  return std::ranges::any_of(segments,
                             [&](const auto& segment) { return segment->member().label == name; });
}

Result<PoolPtr> Segments::current() {
  PoolPtr pool = known();
  if (pool && !pool->segments.empty()) [[likely]]
    return pool;
  return refresh();
}

Result<PoolPtr> Segments::refresh() {
  const std::unique_lock turn(refreshing_, kRosterPatience);
  if (!turn) return fail(Code::kUnavailable, "the master does not answer; check that it runs");
  if (closed_) return invalid("the store is closed; call setup again");
  Result<PoolPtr> pool = settings_.attach_to.empty() ? read_roster() : reach_attached();
  is_cut_off_ = !pool.ok();
  TIFFIN_TRY(pool);
  PoolPtr before = *pool;
  const std::scoped_lock lock(mutex_);
  pool_.swap(before);
  return pool;
}

Status Segments::warn_absent_disks(bool removes_all) {
  constexpr int kTries = 8;
  Result<PoolPtr> pool = fresh();
  TIFFIN_LET(last_known, pool.ok() ? pool : current());
  // Once there is a pool, `roster_` does not change.
  for (int tried = 0; last_known->has_absent_disk; ++tried) {
    if (tried == kTries) return fail(Code::kUnavailable, "the pool keeps changing; try again");
    TIFFIN_LET(warned, try_to_warn(*roster_, settings_.space, removes_all));
    if (warned) break;
  }
  return {};
}

void Segments::close() {
  PoolPtr last;
  {
    const std::scoped_lock locks(refreshing_, mutex_);
    closed_ = true;
    last.swap(pool_);
  }
  follower_.stop();
  if (!last) return;
  for (const auto& segment : last->segments) segment->close();
}

Status Segments::start() {
  const NetworkOptions& network = settings_.node.network;
  TIFFIN_LET(roster, roster::make_etcd_roster(network.etcd, network.cluster));
  TIFFIN_TRY(follower_.start("tiffin-segments", [this] {
    static_cast<void>(refresh());
    return Clock::now() + std::chrono::seconds(1);
  }));
  roster_ = std::move(roster);
  return {};
}

Result<PoolPtr> Segments::read_roster() {
  if (!roster_) TIFFIN_TRY(start());
  PoolPtr before = known();
  TIFFIN_LET(revision, roster_->revision(kRosterPatience));
  if (before && revision == revision_) return before;
  TIFFIN_LET(snapshot, roster_->read());
  std::map<std::uint64_t, std::shared_ptr<Segment>> kept;
  if (before) {
    for (const auto& segment : before->segments) kept[segment->member().incarnation] = segment;
  }
  auto pool = std::make_shared<Pool>();
  for (const roster::Member& member : snapshot.members) {
    const std::shared_ptr<Segment>& same = kept[member.incarnation];
    pool->segments.push_back(same ? same : std::make_shared<Segment>(member, settings_));
  }
  pool->has_absent_disk = std::ranges::any_of(
      snapshot.notes, [&](const auto& entry) { return is_absent_disk(snapshot, entry.first); });
  warn_of_loopback(*pool);
  // So that the clients with no node near them do not all ask the same one.
  std::ranges::shuffle(pool->segments, std::mt19937_64(random_word()));
  pool->node_count = pool->segments.size();
  pool->near_count =
      pool->node_count - std::ranges::partition(pool->segments, &Segment::is_near).size();
  revision_ = snapshot.revision;
  return PoolPtr(std::move(pool));
}

Result<PoolPtr> Segments::reach_attached() {
  const PoolPtr before = known();
  const std::string& address = settings_.attach_to;
  const bool is_far = address.starts_with(net::kScheme);
  TIFFIN_LET(client, before ? before->segments[0]->client()
                            : Client::connect(address, options_for(settings_)));
  TIFFIN_LET(stats, client.stats());
  const auto number = [&](const char* name) {
    const auto found = stats.find(name);
    return found != stats.end() ? std::get<std::uint64_t>(found->second) : 1;
  };
  const roster::Member member{.address = is_far ? address.substr(net::kScheme.size()) : "",
                              .socket = is_far ? "" : address,
                              .memory_bytes = number("memory_capacity_bytes")};
  auto segment = before ? before->segments[0] : std::make_shared<Segment>(member, settings_);
  const std::size_t near_count = segment->is_near() ? 1 : 0;
  return std::make_shared<const Pool>(Pool{{segment}, near_count, number("cluster_nodes")});
}

PoolPtr Segments::known() const {
  const std::scoped_lock lock(mutex_);
  return pool_;
}

}  // namespace tiffin::mooncake
