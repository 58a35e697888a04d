// The hash table of a directory node's location records, keyed by digest and replica node.
//
// Every put waits for two directory nodes, so a record fills one cache line and can be prefetched.
// The table is sharded, so that growing or sweeping it never blocks for long.
#pragma once

#include <vector>

#include "server/cluster/common/messages.h"

namespace tiffin::cluster {

class RecordTable {
 public:
  static constexpr std::size_t kShards = 1024;

  struct alignas(64) Record : DirectoryLookupReply::Record {
    Digest digest;
    bool named = false;
  };

  std::size_t size() const { return size_; }

  void prefetch(const Digest& digest) const {
    const std::vector<Record>& cells = shards_[digest.high % kShards].cells;
    if (!cells.empty()) __builtin_prefetch(&cells[digest.low & (cells.size() - 1)]);
  }

  // `record.replica_node` must not be 0.
  void insert(const Record& record);

  // Visits each record of one key, and erases those for which `visit` returns true.
  template <class Visit>
  void filter(const Digest& digest, Visit visit) {
    Shard& shard = shards_[digest.high % kShards];
    if (shard.size == 0) return;
    const std::size_t mask = shard.cells.size() - 1;
    for (std::size_t i = digest.low & mask; shard.cells[i].replica_node != 0;) {
      if (shard.cells[i].digest == digest && visit(std::as_const(shard.cells[i]))) {
        erase(shard, i);
      } else {
        i = (i + 1) & mask;
      }
    }
  }

  // The same for all records of one shard. `visit` may see a record twice.
  template <class Visit>
  void filter_shard(std::size_t number, Visit visit) {
    Shard& shard = shards_[number];
    for (std::size_t i = 0; i < shard.cells.size(); ++i) {
      while (shard.cells[i].replica_node != 0 && visit(std::as_const(shard.cells[i])))
        erase(shard, i);
    }
    if (shard.size == 0) shard = {};
  }

 private:
  // Uses linear probing over a power-of-two number of cells. A free cell has `replica_node` 0.
  struct Shard {
    std::vector<Record> cells;
    std::size_t size = 0;
  };

  void erase(Shard& shard, std::size_t gap);

  std::vector<Shard> shards_{kShards};
  std::size_t size_ = 0;
};

}  // namespace tiffin::cluster
