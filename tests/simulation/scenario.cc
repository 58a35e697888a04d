#include "scenario.h"

#include "convergence.h"
#include "faults.h"
#include "util/log.h"
#include "workload.h"

namespace tiffin::simulation {
namespace {

class Scenario {
 public:
  explicit Scenario(std::uint64_t seed) : shared_(seed, host_count_of(seed)) {
    constexpr std::array<std::size_t, 4> kPreemptionOdds{SIZE_MAX, 30, 10, 3};
    scheduler_.preemption_odds = random_.pick(kPreemptionOdds);
    scheduler_.max_preemption = random_.one_in(4) ? 3ms : 200us;
    shared_.network.max_delay = random_.one_in(4) ? 5ms : 200us;
    const std::size_t disk_odds = 1 + random_.below(3);
    HostOptions options{.memory_bytes = std::uint64_t{64 << 10} << random_.below(3),
                        .liveness = random_.one_in(4) ? 3s : 2s,
                        .eviction = random_.one_in(16) ? Eviction::kAdaptive : Eviction::kLru,
                        // The manual allows rates that are within 20% of each other.
                        .max_drift_per_1024 = random_.one_in(2) ? 92 : 0};
    const bool has_disks = !random_.one_in(5);
    while (hosts_.size() < host_count_of(seed)) {
      options.has_disk = has_disks && (disk_odds < 3 || random_.one_in(2));
      options.compresses = (seed + hosts_.size()) % 3 == 0;
      Host& host = hosts_.emplace_back(shared_, hosts_.size(), options);
      host.drive.max_latency = random_.one_in(4) ? 20ms : 500us;
    }
  }

  Report run(bool is_verbose, std::vector<std::string>& violations) {
    scheduler_.is_verbose = is_verbose;
    const LogSink sink(LogLevel::kDebug, [this](LogLevel /*level*/, std::string_view message) {
      if (message.starts_with("no removal notice")) detect_split_by_partition(message);
      scheduler_.trace("log: {}", message);
    });
    Report report;
    scheduler_.run([&] { report.coverage = simulate(); });
    violations = history_.violations;
    report.fingerprint = scheduler_.fingerprint();
    report.simulated_seconds = static_cast<std::uint64_t>(seconds_of(scheduler_.now()));
    report.splits = history_.split_at != Time::max() ? 1 : 0;
    report.operations = history_.operations.size();
    for (const Host& host : hosts_) report.node_starts += host.boot();
    return report;
  }

 private:
  static std::size_t host_count_of(std::uint64_t seed) {
    constexpr std::array<std::size_t, 8> kCounts{2, 3, 3, 3, 3, 4, 4, 5};
    return kCounts.at(seed % kCounts.size());
  }

  Coverage simulate() {
    const Time end = scheduler_.now() + random_.between(4s, 14s);
    Workload workload(scheduler_);
    for (Host& host : hosts_) {
      scheduler_.trace("host {} has {} KiB and {} disk; liveness {} s", host.id,
                       host.options.memory_bytes >> 10U, host.options.has_disk ? "a" : "no",
                       host.options.liveness.count());
      start(host, workload, end);
    }
    FaultInjector faults(shared_, hosts_, history_);
    faults.run(end);
    scheduler_.trace("the faults have stopped");
    restart_after_disk_errors(faults);

    Convergence convergence(scheduler_, hosts_, history_);
    if (!convergence.await_membership()) return {};
    while (running_clients_ > 0) scheduler_.sleep_for(100ms);
    if (!convergence.await_membership()) return {};
    const Time calm_at = scheduler_.now();
    std::vector<FinalState> states;
    if (!convergence.await_agreement(workload.keys(), states) || !convergence.await_idle())
      return {};
    Coverage coverage = check(history_, states, calm_at);
    coverage.hits += workload.loaded_blocks();
    return coverage;
  }

  // The last host sometimes joins late.
  void start(Host& host, Workload& workload, Time end) {
    const bool joins_late = host.id == hosts_.size() - 1 && random_.one_in(3);
    host.start_at(scheduler_.now() +
                  random_.between(0ms, joins_late ? end - scheduler_.now() : 50ms));
    const auto clients = std::make_shared<std::size_t>(0);
    const auto outage = std::make_shared<Outage*>(nullptr);
    const auto spawn_client = [this, &host, clients](std::function<void(RecordingClient&)> body) {
      ++*clients;
      ++running_clients_;
      host.spawn_client([this, &host, clients, body = std::move(body)](const Client& client) {
        RecordingClient recording(scheduler_, history_, host, client);
        body(recording);
        --*clients;
        --running_clients_;
      });
    };
    host.on_early_connection = [&host, &workload, spawn_client] {
      spawn_client([&](RecordingClient& client) { workload.run_during_start(client, host); });
    };
    host.on_serving = [this, &host, &workload, end, spawn_client, outage] {
      detect_split_by_data_loss(host);
      if (*outage != nullptr) std::exchange(*outage, nullptr)->end = scheduler_.now() + 5s;
      for (std::size_t count = 1 + random_.below(2); count > 0; --count)
        spawn_client([&workload, end](RecordingClient& client) { workload.run(client, end); });
    };
    host.on_exit = [this, &host, clients, outage](bool is_clean) {
      running_clients_ -= std::exchange(*clients, 0);
      history_.departures.push_back(
          {std::min(host.stopping_since(), scheduler_.now()), scheduler_.now(), is_clean});
      if (*outage == nullptr)
        *outage = &history_.outages.emplace_back(Outage{host.id, scheduler_.now(), Time::max()});
    };
  }

  // A running node that etcd has removed got no notice, and none of its peers is left in etcd.
  void detect_split_by_partition(std::string_view message) {
    for (const Host& host : hosts_) {
      if (message.ends_with(address_of(host.id)) && host.state() >= Host::State::kServing &&
          !shared_.etcd.has_member_known_to(host.id))
        history_.split_at = std::min(history_.split_at, scheduler_.now());
    }
  }

  // A node has started on an etcd that has lost its data, before the running nodes have noticed.
  void detect_split_by_data_loss(const Host& started) {
    for (const Host& host : hosts_) {
      if (&host != &started && host.state() != Host::State::kDown &&
          host.started_at() < history_.etcd_lost_data_at &&
          shared_.etcd.registered_at(host.id) < history_.etcd_lost_data_at)
        history_.split_at = std::min(history_.split_at, history_.etcd_lost_data_at);
    }
  }

  // A node stops using a drive that has failed until it is restarted.
  void restart_after_disk_errors(const FaultInjector& faults) {
    for (Host& host : hosts_) {
      if (faults.has_had_disk_errors(host) && host.state() == Host::State::kServing) host.stop(1ms);
    }
  }

  Infrastructure shared_;
  Scheduler& scheduler_ = shared_.scheduler;
  Random& random_ = scheduler_.random;
  std::deque<Host> hosts_;
  History history_;
  std::size_t running_clients_ = 0;
};

}  // namespace

Report run_scenario(std::uint64_t seed, bool is_verbose, std::vector<std::string>& violations) {
  static auto* const scenario = new Scenario(seed);  // Never destroyed; see Scheduler.
  return scenario->run(is_verbose, violations);
}

}  // namespace tiffin::simulation
