// Tracks the shared-memory reader tables of all connected clients.
#pragma once

#include <algorithm>
#include <vector>

#include "protocol/shm/reader_table.h"

namespace tiffin::store {

class Readers {
 public:
  void attach(shm::ReaderTable& table) { tables_.push_back(&table); }

  // Drops a disconnected client's references, and keeps its counters.
  void detach(shm::ReaderTable& table) {
    detached_counts_ += table.collect_counts();
    std::erase(tables_, &table);
  }

  // A result of false stays valid only if the entry was locked or unlinked first.
  bool is_referenced(shm::Slot slot) const {
    return std::ranges::any_of(tables_, [&](auto* table) { return table->is_referenced(slot); });
  }

  shm::Counts counts() const {
    shm::Counts sum = detached_counts_;
    for (auto* table : tables_) sum += table->collect_counts();
    return sum;
  }

  const std::vector<shm::ReaderTable*>& tables() const { return tables_; }

 private:
  std::vector<shm::ReaderTable*> tables_;
  shm::Counts detached_counts_;
};

}  // namespace tiffin::store
