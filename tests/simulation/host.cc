#include "host.h"

#include <unistd.h>

namespace tiffin::simulation {

Host::Boot::Boot(Infrastructure& shared, HostId id)
    : node(shared.scheduler, machine, fmt::format("node {}", id), &shared.network.interface_of(id)),
      clients(shared.scheduler, machine, fmt::format("client {}", id),
              &shared.network.interface_of(id)) {}

void Host::start_at(Time time) {
  shared_.scheduler.at(time, [this] {
    if (state_ == State::kDown) start();
  });
}

void Host::start() {
  Random& random = shared_.scheduler.random;
  Boot& boot = boots_.emplace_back(shared_, id);
  const auto drift_range = static_cast<std::size_t>((2 * options.max_drift_per_1024) + 1);
  boot.machine.clock_offset = random.between(-999h, 999h);
  boot.machine.drift_per_1024 =
      static_cast<std::int64_t>(random.below(drift_range)) - options.max_drift_per_1024;
  if (options.max_drift_per_1024 != 0) boot.machine.wall_clock_offset = random.between(-1h, 1h);
  state_ = State::kStarting;
  started_at_ = shared_.scheduler.now();
  boot.node.start_thread("main", [this, &boot] { run_node(boot); });
}

void Host::run_node(Boot& boot) {
  Scheduler& scheduler = shared_.scheduler;
  scheduler.trace("starts");
  const NodeOptions node_options = this->node_options();
  if (scheduler.now() < drive.scan_stalls_until) connect_early(boot, node_options.socket_path);
  const Result<Node> node = Node::start(node_options);
  if (!node.ok()) {
    start_failure = node.error().message;
    scheduler.trace("cannot start: {}", start_failure);
    // An operator who is not sure follows the manual.
    if (start_failure.find("--force-join") != std::string::npos) force_join_ = ForceJoin::kHide;
    return exit(false, {}, 500ms);
  }
  force_join_ = ForceJoin::kNever;
  boot.clients.start_thread("main", [this, &boot, address = node->address()] {
    while (!boot.client) {
      const Result<Client> client = Client::connect(address);
      if (client.ok() && !boot.client) boot.client = *client;
    }
    shared_.scheduler.trace("is connected");
    state_ = State::kServing;
    if (on_serving) on_serving();
  });
  while (!boot.stop_for) boot.stop_requested.wait(Time::max(), [] { return true; });
  const Status stopped = node->stop();
  scheduler.trace("has stopped{}", stopped.ok() ? "" : ": " + stopped.error().message);
  exit(stopped.ok(), {}, *boot.stop_for);
}

void Host::connect_early(Boot& boot, const std::string& address) {
  boot.clients.start_thread("early", [this, &boot, address] {
    while (!boot.client) {
      shared_.scheduler.sleep_for(100ms);
      const Result<Client> client = Client::connect(address);
      if (!client.ok() || boot.client) continue;
      boot.client = *client;
      shared_.scheduler.trace("is connected early");
      if (on_early_connection) on_early_connection();
    }
  });
}

NodeOptions Host::node_options() {
  static std::size_t sockets = 0;
  NodeOptions node{.memory_bytes = options.memory_bytes,
                   // The socket is real, so its name must differ between concurrent simulations.
                   .socket_path = fmt::format("@tiffin-simulation-{:07}-{}", ::getpid(), ++sockets),
                   .max_objects = 512,
                   .eviction = options.eviction};
  if (options.has_disk) node.disks = {{"/drive", 1 << 20, 0, DiskIo::kThreads}};
  node.disk_compression = options.compresses && boots_.size() % 3 != 0;
  node.file_system = &drive;
  node.network = {.listen = address_of(id),
                  .insecure = true,
                  .etcd = {.urls = {"simulated"}},
                  .host = fmt::format("host-{}", id),
                  .liveness = options.liveness,
                  .force_join = force_join_,
                  .membership_store = shared_.etcd.connect(id)};
  return node;
}

void Host::crash(Crash kind, Duration downtime) {
  if (state_ == State::kDown) return;
  const bool is_power_cut = kind == Crash::kPowerCut;
  shared_.scheduler.trace("FAULT: host {} {} for {} ms", id,
                          is_power_cut ? "loses power" : "is killed", downtime / 1ms);
  if (is_power_cut) drive.lose_power();
  exit(false, is_power_cut ? shared_.scheduler.now() + downtime : Time(), downtime);
}

void Host::stop(Duration downtime) {
  shared_.scheduler.trace("FAULT: host {} is told to stop", id);
  state_ = State::kStopping;
  boots_.back().stop_for = downtime;
  boots_.back().stopping_since = shared_.scheduler.now();
  boots_.back().stop_requested.notify_all();
}

void Host::spawn_client(std::function<void(const Client&)> body) {
  Boot& boot = boots_.back();
  boot.clients.start_thread("client",
                            [&boot, body = std::move(body)] { body(boot.client.value()); });
}

void Host::exit(bool is_clean, Time silent_until, Duration downtime) {
  boots_.back().node.kill();
  boots_.back().clients.kill();
  shared_.network.close_sockets(id, silent_until);
  state_ = State::kDown;
  if (on_exit) on_exit(is_clean);
  start_at(shared_.scheduler.now() + downtime);
}

}  // namespace tiffin::simulation
