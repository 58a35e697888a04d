// Locator finds the nodes that have a client's keys. It also replicates hot blocks to this node:
// those that local clients read twice from other nodes.
#pragma once

#include "server/cluster/lots.h"
#include "server/cluster/site.h"
#include "server/cluster/survey.h"

namespace tiffin::cluster {

class Finder {
 public:
  explicit Finder(const Site& site);

  Status start() {
    return chore_.start("tiffin-hot-copy", [this] { return borrow(); });
  }
  void stop() { chore_.stop(); }

  // Hot blocks are tracked only if the client `shares_memory` with this node, as no other would
  // gain.
  Result<wire::Whereabouts> find(const wire::Find& request, bool shares_memory, const Time& until);
  std::uint64_t borrowed() const { return borrowed_; }

 private:
  static constexpr std::size_t kRememberedReads = std::size_t{1} << 18U;
  static constexpr std::size_t kMaxWanted = 16384;

  void note_reads(const View& view, const wire::Keys& keys, std::span<const Digest> digests,
                  const Survey& survey);
  Time borrow();
  Result<wire::Number> lend(const Share& request) const;

  Site site_;
  std::atomic<std::uint64_t> borrowed_ = 0;
  std::mutex mutex_;  // Guards the next three members.
  // A direct-mapped cache of the blocks that were recently read from another node.
  std::vector<std::uint64_t> read_once_ = std::vector<std::uint64_t>(kRememberedReads);
  std::map<std::uint64_t, Lots> wanted_;  // By source incarnation.
  std::size_t wanted_count_ = 0;
  Chore chore_;
};

}  // namespace tiffin::cluster
