// Tells clients which nodes have their keys, and fetches a copy of the blocks that they keep
// reading.
#pragma once

#include "server/cluster/lots.h"
#include "server/cluster/site.h"
#include "server/cluster/survey.h"

namespace tiffin::cluster {

class Finder {
 public:
  explicit Finder(const Site& site);

  Status start() {
    return chore_.start("tiffin-borrow", [this] { return borrow(); });
  }
  void stop() { chore_.stop(); }

  // A copy here is of use only to a client that `shares_memory` with this node.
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
  std::mutex mutex_;  // Guards the next three.
  // The blocks that were lately read from elsewhere. Each overwrites whichever had its place.
  std::vector<std::uint64_t> read_once_ = std::vector<std::uint64_t>(kRememberedReads);
  std::map<std::uint64_t, Lots> wanted_;  // By holder.
  std::size_t wanted_count_ = 0;
  Chore chore_;
};

}  // namespace tiffin::cluster
