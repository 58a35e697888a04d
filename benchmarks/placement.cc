// Simulates the placement of location records on 1,000 nodes: how even it is, how many records
// move when a node joins, and how long it takes to find a key's directory nodes.
#include "server/cluster/common/placement.h"

#include <algorithm>
#include <string>

#include "util/clock.h"

namespace tiffin::cluster {
namespace {

constexpr std::size_t kNodes = 1000;
constexpr std::size_t kKeys = 10'000'000;

// Returns whether the records are spread evenly, and a join moves about one node's share.
bool simulate() {
  std::vector<std::string> addresses;
  for (std::size_t node = 0; node <= kNodes; ++node) {
    addresses.push_back(fmt::format("10.0.{}.{}:7420", node / 256, node % 256));
  }
  const std::vector<std::string_view> names(addresses.begin(), addresses.end());
  const Placement before({names.data(), kNodes});

  // The keys have 16 bytes, as block keys do.
  const auto digest = [](std::size_t number) {
    const std::array<std::size_t, 2> key{number, 0};
    return digest_of({"simulation", KeyKind::kBlock},
                     {reinterpret_cast<const char*>(key.data()), sizeof key});
  };
  std::vector<std::size_t> records(kNodes);
  const Time start = Clock::now();
  for (std::size_t key = 0; key < kKeys; ++key) {
    for (const NodeIndex node_index : before.directory_nodes(digest(key))) ++records[node_index];
  }
  const std::chrono::duration<double> elapsed = Clock::now() - start;

  const Placement after(names, &before);
  double moved = 0;
  for (std::size_t key = 0; key < kKeys; ++key) {
    const Digest one = digest(key);
    for (const NodeIndex node_index : after.directory_nodes(one))
      moved += std::ranges::count(before.directory_nodes(one), node_index) == 0 ? 1 : 0;
  }
  const double mean = 2.0 * kKeys / kNodes;
  const double busiest = static_cast<double>(std::ranges::max(records)) / mean;
  fmt::print("records on the busiest node: {:.2f} times the mean\n", busiest);
  fmt::print("records that a join moves: {:.2f} times one node's share\n", moved / mean);
  fmt::print("from a key to its directory nodes: {:.0f} ns\n", elapsed.count() / kKeys * 1e9);
  return busiest < 1.1 && moved > 0.8 * mean && moved < 1.2 * mean;
}

}  // namespace
}  // namespace tiffin::cluster

// NOLINTNEXTLINE(bugprone-exception-escape)
int main() { return tiffin::cluster::simulate() ? 0 : 1; }
