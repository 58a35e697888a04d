#include "message_costs.h"

#include "convergence.h"

namespace tiffin::simulation {
namespace {

class CostMeter {
 public:
  explicit CostMeter(std::size_t nodes) : shared_(1, nodes) {
    while (hosts_.size() < nodes)
      hosts_.emplace_back(shared_, hosts_.size(), HostOptions{.liveness = 5s});
  }

  bool run() {
    scheduler_.run([this] { measure_all(); });
    return is_ok_;
  }

 private:
  static constexpr std::size_t kKeysPerNode = 64;

  void measure_all() {
    const std::size_t nodes = hosts_.size();
    for (Host& host : hosts_) {
      if (host.id + 1 < nodes) host.start_at(scheduler_.now());
    }
    await_members(nodes - 1);
    for (Host& host : hosts_) {
      if (host.id + 1 < nodes) put(host, keys_of(host.id, kKeysPerNode));
    }
    fmt::print(
        "| {} nodes | messages | new connections | etcd requests | full reads of etcd | ms |\n",
        nodes);
    fmt::print("| --- | --- | --- | --- | --- | --- |\n");
    measure("a join", [&] {
      hosts_.back().start_at(scheduler_.now());
      await_members(nodes);
    });
    measure("an idle second", [&] { scheduler_.sleep_for(1s); });
    measure("a put of 1 block", [&] { put(hosts_[0], keys_of(nodes, 1)); });
    measure("a put of 64 blocks", [&] { put(hosts_[0], keys_of(nodes + 1, kKeysPerNode)); });
    measure("a get of 1 remote block", [&] { get(hosts_[0], keys_of(1, 1), true); });
    measure("a get of 64 remote blocks", [&] { get(hosts_[0], keys_of(2, kKeysPerNode), true); });
    measure("a get of 1 absent block", [&] { get(hosts_[0], keys_of(nodes + 2, 1), false); });
    measure("a death", [&] {
      hosts_[1].crash(Host::Crash::kPowerCut, 1h);
      await_members(nodes - 1);
    });
    get(hosts_[0], keys_of(3, kKeysPerNode), true);
  }

  void measure(std::string_view name, const std::function<void()>& action) {
    scheduler_.sleep_for(1s);
    const SimulatedNetwork& network = shared_.network;
    const SimulatedEtcd& etcd = shared_.etcd;
    const std::array before{network.messages, network.connections, etcd.requests, etcd.full_reads};
    const Time start = scheduler_.now();
    action();
    fmt::print("| {} | {} | {} | {} | {} | {:.1f} |\n", name, network.messages - before[0],
               network.connections - before[1], etcd.requests - before[2],
               etcd.full_reads - before[3], (scheduler_.now() - start) / 1.0ms);
  }

  // Waits until that many nodes are healthy, and have each other in their views.
  void await_members(std::size_t count) {
    const auto has_settled = [&](Host& host) {
      Result<Stats> stats = Error{Code::kUnavailable, "the host is not serving"};
      run_on(scheduler_, host, [&](const Client& client) { stats = client.stats(); });
      return stats.ok() && std::get<std::string>(stats->at("cluster_health")) == "ok" &&
             std::get<std::uint64_t>(stats->at("cluster_nodes")) == count;
    };
    const Time deadline = scheduler_.now() + 60s;
    while (is_ok_ && std::cmp_less(std::ranges::count_if(hosts_, has_settled), count)) {
      scheduler_.sleep_for(100ms);
      is_ok_ = scheduler_.now() < deadline;
    }
  }

  static std::vector<Key> keys_of(std::size_t group, std::size_t count) {
    std::vector<Key> keys;
    while (keys.size() < count)
      keys.push_back({"", KeyKind::kBlock, fmt::format("{}-{}", group, keys.size())});
    return keys;
  }

  void put(Host& host, std::span<const Key> keys) {
    bool is_stored = false;
    run_on(scheduler_, host, [&](const Client& client) {
      is_stored = RecordingClient(scheduler_, history_, host, client).put(keys, {}, 64);
    });
    is_ok_ = is_ok_ && is_stored;
  }

  void get(Host& host, std::span<const Key> keys, bool must_hit) {
    std::vector<const Operation*> reads;
    run_on(scheduler_, host, [&](const Client& client) {
      reads = RecordingClient(scheduler_, history_, host, client).get(keys);
    });
    const auto expected = must_hit ? Operation::Outcome::kYes : Operation::Outcome::kNo;
    is_ok_ = is_ok_ && std::ranges::count(reads, expected, &Operation::outcome) == std::ssize(keys);
  }

  Infrastructure shared_;
  Scheduler& scheduler_ = shared_.scheduler;
  std::deque<Host> hosts_;
  History history_;
  bool is_ok_ = true;
};

}  // namespace

bool print_message_costs(std::size_t nodes) {
  static auto* const meter = new CostMeter(nodes);  // Never destroyed; see Scheduler.
  return meter->run();
}

}  // namespace tiffin::simulation
