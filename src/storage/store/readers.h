// Tracks the shared-memory reader tables of all connected clients.
#pragma once

#include <algorithm>
#include <vector>

#include "protocol/shm/reader_table.h"

namespace tiffin::store {

class Readers {
 public:
  void attach(index::ReaderTable& table) { tables_.push_back(&table); }

  // Drops a disconnected client's references, and keeps its counters.
  void detach(index::ReaderTable& table) {
    departed_ += table.collect_counts();
    std::erase(tables_, &table);
  }

  // A result of false stays valid only if the entry was locked or unlinked first.
  bool hold(index::Slot slot) const {
    return std::ranges::any_of(tables_, [&](auto* table) { return table->is_held(slot); });
  }

  index::Counts counts() const {
    index::Counts sum = departed_;
    for (auto* table : tables_) sum += table->collect_counts();
    return sum;
  }

  const std::vector<index::ReaderTable*>& tables() const { return tables_; }

 private:
  std::vector<index::ReaderTable*> tables_;
  index::Counts departed_;
};

}  // namespace tiffin::store
