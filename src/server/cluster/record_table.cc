#include "server/cluster/record_table.h"

#include <algorithm>

namespace tiffin::cluster {

void RecordTable::insert(const Record& record) {
  constexpr std::size_t kFewestCells = 8;
  Shard& shard = shards_[record.digest.high % kShards];
  const auto place = [&](const Record& one) {
    const std::size_t mask = shard.cells.size() - 1;
    std::size_t at = one.digest.low & mask;
    while (shard.cells[at].holder != 0) at = (at + 1) & mask;
    shard.cells[at] = one;
  };
  if (4 * (shard.size + 1) > 3 * shard.cells.size()) {
    const std::size_t cells = std::max(kFewestCells, 2 * shard.cells.size());
    for (const Record& old : std::exchange(shard.cells, std::vector<Record>(cells))) {
      if (old.holder != 0) place(old);
    }
  }
  place(record);
  ++shard.size;
  ++size_;
}

// Backward-shift deletion: a later record fills the gap unless that puts it before its hash
// position.
void RecordTable::erase(Shard& shard, std::size_t gap) {
  const std::size_t mask = shard.cells.size() - 1;
  for (std::size_t at = (gap + 1) & mask; shard.cells[at].holder != 0; at = (at + 1) & mask) {
    if (((at - shard.cells[at].digest.low) & mask) < ((at - gap) & mask)) continue;
    shard.cells[std::exchange(gap, at)] = shard.cells[at];
  }
  shard.cells[gap].holder = 0;
  --shard.size;
  --size_;
}

}  // namespace tiffin::cluster
