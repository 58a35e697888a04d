#include "faults.h"

#include <array>

namespace tiffin::simulation {

FaultInjector::FaultInjector(Infrastructure& shared, std::deque<Host>& hosts, History& history)
    : shared_(shared),
      scheduler_(shared.scheduler),
      random_(scheduler_.random),
      hosts_(hosts),
      history_(history),
      liveness_(hosts[0].options.liveness),
      disk_errors_(hosts.size()) {
  using Self = FaultInjector;
  constexpr std::array kAll{&Self::kill,
                            &Self::kill,
                            &Self::cut_power,
                            &Self::cut_power,
                            &Self::cut_all_power,
                            &Self::restart_slowly,
                            &Self::restart_slowly,
                            &Self::stop,
                            &Self::stop,
                            &Self::drain,
                            &Self::pause,
                            &Self::pause,
                            &Self::cut_link,
                            &Self::isolate,
                            &Self::isolate,
                            &Self::reject_connections,
                            &Self::delay_links,
                            &Self::break_connections,
                            &Self::step_wall_clock,
                            &Self::cut_from_etcd,
                            &Self::slow_etcd,
                            &Self::stop_etcd,
                            &Self::fill_etcd,
                            &Self::wipe_etcd,
                            &Self::restore_etcd,
                            &Self::roll_back_etcd,
                            &Self::fill_disk,
                            &Self::fail_disk,
                            &Self::stall_disk};
  for (std::size_t count = 1 + random_.below(8); faults_.size() < count;)
    faults_.push_back(random_.pick(kAll));
}

void FaultInjector::run(Time end) {
  const Duration max_interval = random_.between(500ms, 3 * liveness_);
  const bool is_etcd_shared = random_.one_in(3);
  while (scheduler_.sleep_for(random_.between(0ms, max_interval)), scheduler_.now() < end) {
    backups_.push_back(shared_.etcd.state());
    if (is_etcd_shared) shared_.etcd.advance_revision();
    (this->*random_.pick(faults_))(random_.pick(hosts_));
  }
  wait_until_calm();
}

void FaultInjector::crash(Host& host, Host::Crash kind) {
  at_some_step(host, [this, &host, kind] {
    const Duration downtime = some_duration();
    calm_at_ = std::max(calm_at_, scheduler_.now() + downtime);
    host.crash(kind, downtime);
  });
}

void FaultInjector::cut_all_power(Host& host) {
  at_some_step(host, [this] {
    for (Host& each : hosts_) each.crash(Host::Crash::kPowerCut, some_duration());
  });
}

// A node opens for clients once its scan has taken a second.
void FaultInjector::restart_slowly(Host& host) {
  if (!host.options.has_disk) return;
  const Duration downtime = some_duration();
  host.drive.scan_stalls_until = scheduler_.now() + downtime + 1s + some_duration();
  calm_at_ = std::max(calm_at_, host.drive.scan_stalls_until);
  host.crash(Host::Crash::kKill, downtime);
}

void FaultInjector::stop(Host& host) {
  if (host.state() != Host::State::kServing) return;
  add_outage(&host, scheduler_.now() + 20s);
  host.stop(some_duration());
}

void FaultInjector::drain(Host& host) {
  if (host.state() != Host::State::kServing) return;
  scheduler_.trace("FAULT: host {} is drained", host.id);
  const Time end = scheduler_.now() + some_duration();
  calm_at_ = std::max(calm_at_, end);
  history_.departures.push_back({scheduler_.now(), end + 10s, true});
  add_outage(&host, end);
  host.spawn_client([this, &host, end](const Client& client) {
    for (; scheduler_.now() < end; scheduler_.sleep_for(300ms)) {
      const Result<DrainProgress> progress = client.drain();
      if (progress.ok() && progress->objects_left == 0) return stop(host);
    }
    while (!client.drain(false).ok()) scheduler_.sleep_for(300ms);
  });
}

void FaultInjector::pause(Host& host) {
  at_some_step(host, [this, &host] {
    Time& until = host.node_process().paused_until;
    until = std::max(until, begin("is paused", &host));
  });
}

void FaultInjector::cut_link(Host& host) {
  const Host& other = other_than(host);
  const Time end = begin(fmt::format("cannot send to host {}", other.id), &host);
  add_outage(&other, end);
  shared_.network.link(host.id, other.id).drops_until = end;
}

// Each of the three directions (in, out and to etcd) is cut or not.
void FaultInjector::isolate(Host& host) {
  const std::size_t cuts = random_.one_in(2) ? 7 : 1 + random_.below(7);
  const Time end =
      begin(fmt::format("is cut off from {}{}{}", (cuts & 1U) != 0 ? "[in]" : "",
                        (cuts & 2U) != 0 ? "[out]" : "", (cuts & 4U) != 0 ? "[etcd]" : ""),
            &host);
  for (const Host& other : hosts_) {
    if (&other == &host) continue;
    if ((cuts & 1U) != 0) shared_.network.link(other.id, host.id).drops_until = end;
    if ((cuts & 2U) != 0) shared_.network.link(host.id, other.id).drops_until = end;
  }
  if ((cuts & 4U) != 0) shared_.etcd.links[host.id].drops_until = end;
}

void FaultInjector::reject_connections(Host& host) {
  const Time end = begin("rejects connections", &host);
  for (const Host& other : hosts_) {
    if (&other != &host) shared_.network.link(other.id, host.id).refuses_until = end;
  }
  shared_.network.break_connections(host.id, 1);
}

void FaultInjector::delay_links(Host& host) {
  const Duration delay = random_.between(1ms, random_.one_in(2) ? 50ms : 1500ms);
  const Time end = begin(fmt::format("has delays of {} ms", delay / 1ms), &host);
  for (const Host& other : hosts_) {
    for (Link* const link :
         {&shared_.network.link(host.id, other.id), &shared_.network.link(other.id, host.id)}) {
      link->is_slow_until = end;
      link->slow_delay = delay;
    }
  }
}

void FaultInjector::break_connections(Host& host) {
  at_some_step(host, [this, &host] {
    scheduler_.trace("FAULT: connections of host {} are reset", host.id);
    shared_.network.break_connections(host.id, 1 + random_.below(2));
  });
}

void FaultInjector::step_wall_clock(Host& host) {
  if (host.state() == Host::State::kDown) return;
  scheduler_.trace("FAULT: the wall clock of host {} jumps", host.id);
  host.machine().wall_clock_offset += random_.between(-48h, 48h);
}

void FaultInjector::cut_from_etcd(Host& host) {
  Link& link = shared_.etcd.links[host.id];
  if (random_.one_in(2)) {
    link.drops_until = begin("cannot send to etcd", &host);
  } else {
    link.refuses_until = begin("gets no response from etcd", &host);
  }
}

void FaultInjector::slow_etcd(Host& /*host*/) {
  const Duration delay = random_.between(10ms, liveness_);
  const Time end = begin(fmt::format("etcd has delays of {} ms", delay / 1ms), nullptr);
  for (Link& link : shared_.etcd.links) {
    link.is_slow_until = end;
    link.slow_delay = delay;
  }
}

void FaultInjector::stop_etcd(Host& /*host*/) {
  shared_.etcd.go_down(begin("etcd is down", nullptr));
}

void FaultInjector::fill_etcd(Host& /*host*/) {
  shared_.etcd.is_full_until = begin("etcd is full", nullptr);
}

void FaultInjector::wipe_etcd(Host& /*host*/) {
  const Time end = begin("etcd is wiped", nullptr);
  if (random_.one_in(2)) shared_.etcd.go_down(end);
  shared_.etcd.restore({.cluster_id = shared_.etcd.state().cluster_id + random_.below(2)});
  backups_.clear();
  history_.etcd_lost_data_at = scheduler_.now();
}

void FaultInjector::restore_etcd(Host& /*host*/) {
  const Time end = begin("etcd is restored with a new token", nullptr);
  if (random_.one_in(2)) shared_.etcd.go_down(end);
  SimulatedEtcd::State backup = random_.pick(backups_);
  backup.cluster_id = shared_.etcd.state().cluster_id + 1;
  shared_.etcd.restore(std::move(backup));
  history_.etcd_lost_data_at = scheduler_.now();
  backups_.clear();
}

// The manual promises nothing about a rollback that no running, reachable member can detect. So the
// host first goes away by itself, and returns to a calm cluster just as etcd is rolled back.
void FaultInjector::roll_back_etcd(Host& host) {
  const auto is_serving = [](const Host& each) { return each.state() == Host::State::kServing; };
  wait_until_calm();
  scheduler_.sleep_for(liveness_);
  if (!std::ranges::all_of(hosts_, is_serving)) return;
  const SimulatedEtcd::State backup = shared_.etcd.state();
  const Duration downtime = random_.between(0ms, 3 * liveness_);
  host.crash(Host::Crash::kKill, downtime);
  scheduler_.sleep_for(std::max(Duration(), downtime + random_.between(-300ms, 10ms)));
  begin("etcd is rolled back", nullptr);
  shared_.etcd.restore(backup);
  backups_.clear();
  scheduler_.sleep_for(liveness_ + 1s);
}

void FaultInjector::fill_disk(Host& host) {
  if (!host.options.has_disk) return;
  disk_errors_[host.id] = true;
  host.drive.is_full_until = begin("has a full disk", &host);
}

void FaultInjector::fail_disk(Host& host) {
  if (!host.options.has_disk) return;
  disk_errors_[host.id] = true;
  host.drive.failure_odds = 1 + random_.below(4);
  host.drive.fails_until = begin("has I/O errors", &host);
}

void FaultInjector::stall_disk(Host& host) {
  if (host.options.has_disk) host.drive.stalls_until = begin("has a stalled disk", &host);
}

void FaultInjector::at_some_step(Host& host, std::function<void()> fault) {
  if (host.state() == Host::State::kDown) return;
  if (random_.one_in(4)) return fault();
  host.node_process().trigger = std::move(fault);
  host.node_process().steps_to_trigger = 1 + random_.below(100);
}

// Durations near the liveness timeout are the most revealing, but some are much shorter.
Duration FaultInjector::some_duration() {
  return random_.between(1ms, random_.one_in(3) ? liveness_ / 4 : 3 * liveness_);
}

Time FaultInjector::begin(std::string_view name, const Host* host) {
  const Time end = scheduler_.now() + some_duration();
  scheduler_.trace("FAULT: {}{} until {:.6f}",
                   host != nullptr ? fmt::format("host {} ", host->id) : "", name, seconds_of(end));
  calm_at_ = std::max(calm_at_, end);
  add_outage(host, end);
  return end;
}

// A host may be removed until a liveness timeout after its fault, and then needs time to rejoin.
void FaultInjector::add_outage(const Host* host, Time end) {
  for (const Host& each : hosts_) {
    if (host == nullptr || host == &each)
      history_.outages.push_back({each.id, scheduler_.now(), end + (2 * liveness_) + 3s});
  }
}

void FaultInjector::wait_until_calm() {
  for (Host& host : hosts_) {
    if (host.state() != Host::State::kDown) host.node_process().trigger = nullptr;
  }
  scheduler_.sleep_until(calm_at_);
}

Host& FaultInjector::other_than(const Host& host) {
  return hosts_[(host.id + 1 + random_.below(hosts_.size() - 1)) % hosts_.size()];
}

}  // namespace tiffin::simulation
