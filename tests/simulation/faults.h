// Injects random faults, and records in the history which hosts each may have taken away.
#pragma once

#include "history.h"
#include "host.h"

namespace tiffin::simulation {

class FaultInjector {
 public:
  // Each seed uses its own subset of the faults, so that no kind always hides another.
  FaultInjector(Infrastructure& shared, std::deque<Host>& hosts, History& history);

  // Injects faults until `end`, and returns when the last is over.
  void run(Time end);
  // Whether the host's drive has failed, after which an operator restarts the node.
  bool has_had_disk_errors(const Host& host) const { return disk_errors_[host.id]; }

 private:
  using Fault = void (FaultInjector::*)(Host&);

  void kill(Host& host) { crash(host, Host::Crash::kKill); }
  void cut_power(Host& host) { crash(host, Host::Crash::kPowerCut); }
  void cut_all_power(Host& host);
  void restart_slowly(Host& host);
  void stop(Host& host);
  void drain(Host& host);
  void pause(Host& host);
  void cut_link(Host& host);
  void isolate(Host& host);
  void reject_connections(Host& host);
  void delay_links(Host& host);
  void break_connections(Host& host);
  void step_wall_clock(Host& host);
  void cut_from_etcd(Host& host);
  void slow_etcd(Host& host);
  void stop_etcd(Host& host);
  void fill_etcd(Host& host);
  void wipe_etcd(Host& host);
  void restore_etcd(Host& host);
  void roll_back_etcd(Host& host);
  void fill_disk(Host& host);
  void fail_disk(Host& host);
  void stall_disk(Host& host);

  void crash(Host& host, Host::Crash kind);
  // Runs `fault` now, or at one of the node's next steps.
  void at_some_step(Host& host, std::function<void()> fault);
  Duration some_duration();
  // Starts a fault of some duration that may take `host` away, or all hosts if it is null. Returns
  // the fault's end.
  Time begin(std::string_view name, const Host* host);
  void add_outage(const Host* host, Time end);
  void wait_until_calm();
  Host& other_than(const Host& host);

  Infrastructure& shared_;
  Scheduler& scheduler_;
  Random& random_;
  std::deque<Host>& hosts_;
  History& history_;
  const Duration liveness_;
  std::vector<Fault> faults_;
  std::vector<bool> disk_errors_;
  std::vector<SimulatedEtcd::State> backups_;
  Time calm_at_;
};

}  // namespace tiffin::simulation
