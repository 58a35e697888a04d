#include "server/cluster/directory/record_table.h"

#include <algorithm>

namespace tiffin::cluster {

void RecordTable::insert(const Record& record) {
  constexpr std::size_t kMinCells = 8;
  Shard& shard = shards_[record.digest.high % kShards];
  const auto place = [&](const Record& inserted) {
    const std::size_t mask = shard.cells.size() - 1;
    std::size_t i = inserted.digest.low & mask;
    while (shard.cells[i].replica_node != 0) i = (i + 1) & mask;
    shard.cells[i] = inserted;
  };
  if (4 * (shard.size + 1) > 3 * shard.cells.size()) {
    const std::size_t cells = std::max(kMinCells, 2 * shard.cells.size());
    for (const Record& old : std::exchange(shard.cells, std::vector<Record>(cells))) {
      if (old.replica_node != 0) place(old);
    }
  }
  place(record);
  ++shard.size;
  ++size_;
}

// Backward-shift deletion: a later record fills the gap unless it would precede its hash position.
void RecordTable::erase(Shard& shard, std::size_t gap) {
  const std::size_t mask = shard.cells.size() - 1;
  for (std::size_t i = (gap + 1) & mask; shard.cells[i].replica_node != 0; i = (i + 1) & mask) {
    if (((i - shard.cells[i].digest.low) & mask) < ((i - gap) & mask)) continue;
    shard.cells[std::exchange(gap, i)] = shard.cells[i];
  }
  shard.cells[gap].replica_node = 0;
  --shard.size;
  --size_;
}

}  // namespace tiffin::cluster
