#include "server/cluster/simulation.h"

#include <algorithm>
#include <string>

#include "server/cluster/placement.h"
#include "util/clock.h"

namespace tiffin::cluster {

Simulated simulate_placement(std::size_t nodes, std::size_t keys) {
  std::vector<std::string> addresses;
  for (std::size_t node = 0; node <= nodes; ++node) {
    addresses.push_back(fmt::format("10.0.{}.{}:7420", node / 256, node % 256));
  }
  const std::vector<std::string_view> names(addresses.begin(), addresses.end());
  const Placement before({names.data(), nodes});
  const Placement after(names, &before);

  // As long as a block's.
  const auto digest = [](std::size_t number) {
    const std::array<std::size_t, 2> key{number, 0};
    return digest_of({"simulation", KeyKind::kBlock},
                     {reinterpret_cast<const char*>(key.data()), sizeof key});
  };
  std::vector<std::size_t> records(nodes);
  const Time start = Clock::now();
  for (std::size_t key = 0; key < keys; ++key) {
    for (const Seat home : before.homes(digest(key))) ++records[home];
  }
  const std::chrono::duration<double> elapsed = Clock::now() - start;

  double moved = 0;
  for (std::size_t key = 0; key < keys; ++key) {
    const Digest one = digest(key);
    for (const Seat home : after.homes(one))
      moved += std::ranges::count(before.homes(one), home) == 0 ? 1 : 0;
  }
  const double total = 2 * static_cast<double>(keys);
  return {static_cast<double>(std::ranges::max(records) * nodes) / total, moved / total,
          elapsed.count() / static_cast<double>(keys)};
}

}  // namespace tiffin::cluster
