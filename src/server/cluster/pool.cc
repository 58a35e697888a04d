#include "server/cluster/pool.h"

#include <thread>

#include "server/cluster/changes.h"
#include "server/cluster/intake.h"
#include "server/cluster/probation.h"
#include "server/cluster/rounds.h"
#include "util/log.h"
#include "util/workers.h"

namespace tiffin::cluster {
namespace {

// A node is named after its disks, so that its record follows it to any address.
roster::Member named(roster::Member me, const store::Lineage& lineage) {
  me.name = lineage.identity != 0
                ? fmt::format("{}{:08x}", roster::kDiskNamePrefix, lineage.identity)
                : me.address;
  return me;
}

// Each value has two location records. The further factor allows for members with larger stores.
std::size_t max_records_of(const LockedStore& desk) {
  return std::max<std::size_t>(std::size_t{4} * desk.index_header().max_slots, 4 * kMiB);
}

}  // namespace

Pool::Pool(LockedStore& desk, net::Terms terms, std::unique_ptr<roster::Roster> roster,
           roster::Member me, const NetworkOptions& options)
    : desk_(desk),
      liveness_(options.liveness),
      peers_(desk, std::move(terms), [this] { membership_.refresh(); }),
      directory_(max_records_of(desk),
                 [this](std::uint64_t watcher, const Digest& digest) {
                   vigil_.send_wake(watcher, digest);
                 }),
      membership_(desk, peers_, std::move(roster), named(std::move(me), desk.lineage()), options,
                  {[this, cluster = options.cluster](const roster::Note& note) {
                     return on_enrolment(note, cluster);
                   },
                   [this](const View* before, const ViewPtr& now) { on_view(before, now); }}) {
  peers_.on<Look>([this](const Look& request) { return directory_.look(request); });
  peers_.on<Begin>([this](const Begin& request) { return directory_.begin(request); });
  peers_.on<Publish>([this](const Publish& request) { return directory_.publish(request); });
  peers_.on<Confirm>([this](const Confirm& request) { return directory_.confirm(request); });
  peers_.on<Pull>([this](const Pull& request, const Report& report) {
    return take_in(site_, request, report);
  });
  serve_changes(site_);
  serve_rounds(site_);
  holdings_.take_stock();
}

Status Pool::join(std::function<void(Vigil::Id)> on_found) {
  TIFFIN_TRY(membership_.join());
  TIFFIN_TRY(publisher_.start());
  TIFFIN_TRY(keeper_.start());
  TIFFIN_TRY(finder_.start());
  TIFFIN_TRY(vigil_.start(std::move(on_found)));
  TIFFIN_TRY(leasing_.start());
  TIFFIN_TRY(spiller_.start());
  TIFFIN_TRY(drainer_.start());
  // Once the publisher is synced, every other member has this node in its view.
  const Time give_up = Clock::now() + (3 * kBrief);
  while (!publisher_.is_settled() && Clock::now() < give_up) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return {};
}

// Replication needs both directory nodes of a key, so it may have to wait until a dead one is
// removed from the membership.
Status Pool::hand_over() {
  constexpr std::chrono::seconds kLongestPatience{15};
  const Status moved = drainer_.hand_over(std::min(liveness_ + (2 * kBrief), kLongestPatience));
  membership_.announce_stop();
  return moved;
}

void Pool::leave() {
  drainer_.stop();
  spiller_.stop();
  leasing_.stop();
  vigil_.stop();
  finder_.stop();
  keeper_.stop();
  publisher_.stop();
  {
    std::unique_lock lock(mutex_);
    task_ended_.wait(lock, [&] { return tasks_ == 0; });
  }
  absentees_.save_log();
  membership_.leave();
  const StoreLock lock(desk_);
  desk_.store().on_departure(nullptr);
}

Status Pool::spawn(std::function<void()> task) {
  static auto* const workers = new PerProcess<Workers>;
  const auto end = [this] {
    const std::scoped_lock lock(mutex_);
    --tasks_;
    task_ended_.notify_all();
  };
  {
    const std::scoped_lock lock(mutex_);
    if (desk_.is_stopping()) return stopping_error();
    ++tasks_;
  }
  const auto body = [task = std::move(task), end]() mutable {
    std::exchange(task, nullptr)();
    end();
  };
  if (workers->get().run(body, {}).ok()) return {};
  end();
  return fail(Code::kUnavailable, "{} calls are already waiting for other nodes; check those nodes",
              Workers::kMaxTasks);
}

Result<wire::Outcomes> Pool::commit(const Put& put, Budget& budget) {
  return cluster::commit(site_, put,
                         {[this](std::span<const Digest> digests) { vigil_.wake(digests); },
                          [this] { keeper_.ask_for_audit(); }},
                         budget);
}

Stats Pool::stats() {
  return {
      {"cluster_health", health_of(site_)},
      {"cluster_nodes", std::uint64_t{peers_.view()->size()}},
      {"cluster_away_nodes", std::uint64_t{peers_.view()->absent_with_disks}},
      {"cluster_records", directory_.record_count()},
      {"peer_errors", peers_.errors()},
      {"spilled_objects", spiller_.moved().objects},
      {"spilled_bytes", spiller_.moved().bytes},
      {"repaired_objects", keeper_.repaired()},
      {"borrowed_blocks", finder_.borrowed()},
  };
}

// The disks record this start only after etcd has the matching node record.
Status Pool::on_enrolment(const roster::Note& note, const std::string& cluster) {
  if (!std::exchange(has_recorded_start_, true)) {
    const StoreLock lock(desk_);
    TIFFIN_TRY(desk_.store().disk().record_start(cluster));
  }
  withdraw_voided(site_, note).report();
  return {};
}

void Pool::on_view(const View* before, const ViewPtr& now) {
  directory_.set_view(now);
  publisher_.wake();
  keeper_.wake();
  vigil_.wake_all();
  if (before != nullptr) on_members_changed(*before, *now);
  directory_.sweep();
}

void Pool::on_members_changed(const View& before, const View& now) {
  for (const roster::Member& member : now.members) {
    if (!before.contains(member.incarnation)) log_info("{} has joined", printable(member.address));
  }
  for (const roster::Member& member : before.members) {
    if (now.contains(member.incarnation)) continue;
    log_info("{} has left", printable(member.address));
    const StoreLock lock(desk_);
    desk_.store().leases().end_all_of(member.incarnation);
    desk_.bell().ring();
  }
}

}  // namespace tiffin::cluster
