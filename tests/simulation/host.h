// A simulated host. It runs the production Node in one process, and the production Client in
// another, and restarts the node as a service manager would.
#pragma once

#include <optional>

#include "disk.h"
#include "etcd.h"
#include "tiffin/client.h"

namespace tiffin::simulation {

// What all hosts share.
struct Infrastructure {
  Infrastructure(std::uint64_t seed, std::size_t hosts)
      : scheduler(seed), network(scheduler, hosts), etcd(scheduler, hosts) {}

  Scheduler scheduler;
  SimulatedNetwork network;
  SimulatedEtcd etcd;
};

struct HostOptions {
  bool has_disk = false;
  bool compresses = false;  // Except in every third boot, which must still read what is on disk.
  std::uint64_t memory_bytes = 64 << 10;
  std::chrono::seconds liveness{2};
  Eviction eviction = Eviction::kLru;  // The default policy takes far longer to start.
  // Clocks run up to this much faster or slower than etcd's.
  std::int64_t max_drift_per_1024 = 0;
};

class Host {
 public:
  enum class State : std::uint8_t { kDown, kStarting, kServing, kStopping };
  enum class Crash : std::uint8_t { kKill, kPowerCut };

  Host(Infrastructure& infrastructure, HostId id, const HostOptions& options)
      : id(id), options(options), drive(infrastructure.scheduler), shared_(infrastructure) {}

  State state() const { return state_; }
  // If the scan of the drive stalls, a client connects while the node is still starting.
  bool is_connected() const { return state_ != State::kDown && boots_.back().client; }
  // Whether the node has started and is yet to register in etcd.
  bool is_about_to_join() const {
    return state_ == State::kStarting && shared_.etcd.registered_at(id) < started_at_;
  }
  // Counts the starts, so it identifies one run of the node.
  std::size_t boot() const { return boots_.size(); }
  Time started_at() const { return started_at_; }
  Time stopping_since() const { return boots_.back().stopping_since; }
  // These require a state other than kDown.
  Process& node_process() { return boots_.back().node; }
  Machine& machine() { return boots_.back().machine; }

  // The node starts at `time`, unless it is running by then.
  void start_at(Time time);
  // These two do nothing if the node is down. It starts again after `downtime`.
  void crash(Crash kind, Duration downtime);
  // Like SIGTERM. The node must be serving.
  void stop(Duration downtime);
  // Runs `body` on a new thread of the client's process, which dies with the node. A client must be
  // connected.
  void spawn_client(std::function<void(const Client&)> body);

  const HostId id;
  const HostOptions options;
  SimulatedDrive drive;
  std::function<void()> on_early_connection;
  std::function<void()> on_serving;
  // Called when the node's process ends. `is_clean` is false if it may have lost hard pins.
  std::function<void(bool is_clean)> on_exit;
  std::string start_failure;  // Why the last start failed.

 private:
  struct Boot {
    Boot(Infrastructure& shared, HostId id);

    Machine machine;
    Process node;
    Process clients;
    std::optional<Client> client;
    std::optional<Duration> stop_for;
    Time stopping_since = Time::max();
    WaitQueue stop_requested;
  };

  void start();
  void run_node(Boot& boot);
  void connect_early(Boot& boot, const std::string& address);
  NodeOptions node_options();
  void exit(bool is_clean, Time silent_until, Duration downtime);

  Infrastructure& shared_;
  State state_ = State::kDown;
  Time started_at_;
  std::deque<Boot> boots_;
  ForceJoin force_join_ = ForceJoin::kNever;
};

}  // namespace tiffin::simulation
