// Checks that the cluster converges once the faults have stopped, and reads its final state.
#pragma once

#include "checker.h"
#include "recording_client.h"

namespace tiffin::simulation {

// Runs `body` with a connected host's client, and waits for it. Returns false if the node ended
// first.
bool run_on(Scheduler& scheduler, Host& host, const std::function<void(const Client&)>& body);

class Convergence {
 public:
  // Covers the longest back-off of replica repair, and one routine scan.
  static constexpr std::chrono::seconds kTimeout{100};

  Convergence(Scheduler& scheduler, std::deque<Host>& hosts, History& history)
      : scheduler_(scheduler), hosts_(hosts), history_(history) {}

  // Each waits up to kTimeout for its condition, and otherwise records a violation.
  // Every node serves, is healthy and has every other in its view.
  bool await_membership();
  // Every node returns the same for each key, and each hard pin has its replicas.
  bool await_agreement(std::span<const Key> keys, std::vector<FinalState>& states);
  // Every node accepts writes, and holds no lease or reservation.
  bool await_idle();

 private:
  // Returns what is wrong on a host, or an empty string.
  using Condition = std::function<std::string(Host&, const Client&)>;

  bool await(const Condition& condition);
  std::string read_all(Host& host, const Client& client, std::span<const Key> keys,
                       std::vector<FinalState>& states);
  std::string check_replicas(Host& host, const Client& client, std::span<const FinalState> states);

  Scheduler& scheduler_;
  std::deque<Host>& hosts_;
  History& history_;
};

}  // namespace tiffin::simulation
