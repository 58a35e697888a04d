#include "convergence.h"

#include <algorithm>

namespace tiffin::simulation {

bool run_on(Scheduler& scheduler, Host& host, const std::function<void(const Client&)>& body) {
  if (!host.is_connected() || host.state() == Host::State::kStopping) return false;
  bool has_returned = false;
  SimulatedThread& caller = SimulatedThread::current();
  const std::size_t boot = host.boot();
  host.spawn_client([&](const Client& client) {
    body(client);
    has_returned = true;
    caller.unpark();
  });
  while (!has_returned && host.state() != Host::State::kDown && host.boot() == boot)
    caller.park_until(scheduler.now() + 100ms);
  return has_returned;
}

bool Convergence::await(const Condition& condition) {
  const Time deadline = scheduler_.now() + kTimeout;
  for (Duration pause = 200ms;; pause = pause * 3 / 2) {
    std::string problem;
    for (auto host = hosts_.begin(); host != hosts_.end() && problem.empty(); ++host) {
      if (!run_on(scheduler_, *host,
                  [&](const Client& client) { problem = condition(*host, client); }))
        problem = "it is not serving; " + host->start_failure;
      if (!problem.empty()) problem = fmt::format("host {}: {}", host->id, problem);
    }
    if (problem.empty()) return true;
    scheduler_.trace("not converged: {}", problem);
    if (scheduler_.now() > deadline)
      return history_.violate("the cluster does not converge", problem), false;
    scheduler_.sleep_for(pause);
  }
}

bool Convergence::await_membership() {
  return await([&](Host& /*host*/, const Client& client) -> std::string {
    const Result<Stats> stats = client.stats();
    if (!stats.ok()) return stats.error().message;
    const auto& health = std::get<std::string>(stats->at("cluster_health"));
    const std::uint64_t members = std::get<std::uint64_t>(stats->at("cluster_nodes"));
    if (health == "ok" && members == hosts_.size()) return {};
    return fmt::format("it is '{}', with {} members", health, members);
  });
}

bool Convergence::await_agreement(std::span<const Key> keys, std::vector<FinalState>& states) {
  return await([&](Host& host, const Client& client) -> std::string {
    std::vector<FinalState> own;
    if (std::string problem = read_all(host, client, keys, own); !problem.empty()) return problem;
    if (host.id == 0) {
      states = std::move(own);
      return check_replicas(host, client, states);
    }
    for (std::size_t i = 0; i < keys.size(); ++i) {
      // Reading can evict a value that is no hard pin.
      const auto is_evictable = [&](const FinalState& state) {
        return !state.served || !history_.operations[*state.served].is_hard_pin ||
               state.key.namespace_name == "contended";
      };
      const bool may_be_evicted =
          !(own[i].served && states[i].served) && is_evictable(own[i]) && is_evictable(states[i]);
      if (own[i].served != states[i].served && !may_be_evicted)
        return fmt::format("it disagrees with host 0 on {}", keys[i].text());
      states[i].hidden_sizes.insert(states[i].hidden_sizes.end(), own[i].hidden_sizes.begin(),
                                    own[i].hidden_sizes.end());
    }
    return {};
  });
}

std::string Convergence::read_all(Host& host, const Client& client, std::span<const Key> keys,
                                  std::vector<FinalState>& states) {
  constexpr std::size_t kMaxBatch = 16;
  RecordingClient recording(scheduler_, history_, host, client);
  while (!keys.empty()) {
    std::size_t count = 1;
    while (count < std::min(keys.size(), kMaxBatch) &&
           keys[count].namespace_name == keys[0].namespace_name)
      ++count;
    for (const Operation* const read : recording.get(keys.first(count))) {
      if (!read->has_returned()) return "a read fails: " + read->text();
      states.push_back({read->key});
      if (read->outcome == Operation::Outcome::kYes) states.back().served = read->value;
    }
    keys = keys.subspan(count);
  }
  const Result<std::vector<HiddenObject>> hidden = client.hidden();
  if (!hidden.ok()) return hidden.error().message;
  for (const HiddenObject& object : *hidden) {
    const auto state =
        std::ranges::find(states, Key{object.space, object.kind, object.key}, &FinalState::key);
    if (state != states.end()) state->hidden_sizes.push_back(object.size);
  }
  return {};
}

// A node that is full of hard pins cannot take a replica, so this needs space on every node.
std::string Convergence::check_replicas(Host& host, const Client& client,
                                        std::span<const FinalState> states) {
  const Result<std::vector<NodeInfo>> nodes = client.nodes();
  if (!nodes.ok()) return nodes.error().message;
  const auto is_half_full = [](const NodeInfo& node) {
    return node.memory_used_bytes > node.memory_capacity_bytes / 2 && node.disk_capacity_bytes == 0;
  };
  if (std::ranges::any_of(*nodes, is_half_full)) return {};
  const Client pins = RecordingClient(scheduler_, history_, host, client).client_for({"pins"});
  std::vector<std::string_view> names;
  std::vector<const Operation*> puts;
  for (const FinalState& state : states) {
    if (state.key.namespace_name != "pins" || !state.served) continue;
    names.emplace_back(state.key.name);
    puts.push_back(&history_.operations[*state.served]);
  }
  const Batch<std::vector<CopyInfo>> copies = pins.locate_many(names);
  if (!copies.ok()) return copies.error().message;
  for (std::size_t i = 0; i < puts.size(); ++i) {
    const std::size_t count = (*copies)[i].ok() ? (*copies)[i]->size() : 0;
    if (count < std::min<std::size_t>(puts[i]->replicas, hosts_.size()))
      return fmt::format("{} has {} replicas", puts[i]->text(), count);
  }
  return {};
}

bool Convergence::await_idle() {
  return await([&](Host& host, const Client& client) -> std::string {
    const std::string key = fmt::format("probe-{}", host.id);
    const Result<bool> put =
        client.put(key, source_of(key), {.overwrite = true, .wait_for_room = false});
    if (!put.ok() && put.error().code != Code::kStoreFull) return put.error().message;
    if (const Result<bool> removed = client.remove(key); !removed.ok())
      return removed.error().message;
    const Result<Stats> stats = client.stats();
    if (!stats.ok()) return stats.error().message;
    for (const char* const name : {"leases", "reserved_bytes", "waiting_calls"}) {
      if (const std::uint64_t value = std::get<std::uint64_t>(stats->at(name)); value != 0)
        return fmt::format("{} is {}", name, value);
    }
    return {};
  });
}

}  // namespace tiffin::simulation
