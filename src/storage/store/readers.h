// Tracks the shared-memory reader tables of all connected clients, and sums the counts of all
// clients.
#pragma once

#include <algorithm>
#include <vector>

#include "protocol/shm/reader_table.h"
#include "storage/store/namespace_reads.h"

namespace tiffin::store {

class Readers {
 public:
  void attach(shm::ReaderTable& table) { tables_.push_back(&table); }

  // Drops a disconnected client's references, and keeps its counters.
  void detach(shm::ReaderTable& table) {
    collect(table);
    std::erase(tables_, &table);
  }

  // A result of false stays valid only if the entry was locked or unlinked first.
  bool is_referenced(shm::Slot slot) const {
    return std::ranges::any_of(tables_, [&](auto* table) { return table->is_referenced(slot); });
  }

  // These count what a client has not written to a reader table.
  void count(std::string_view ns, shm::LookupResult result, const shm::ReadAmount& amount) {
    counts_.reads[result] += amount;
    by_namespace_.of(ns).reads[result] += amount;
  }
  void count(std::string_view ns, const shm::NamespaceCounts& counts) {
    counts_.reads += counts.reads;
    by_namespace_.of(ns) += counts;
  }
  void count(const shm::FinishedCall& call) {
    counts_.add(call, [](std::uint64_t& counter, std::uint64_t amount) {
      counter = shm::saturating_add(counter, amount);
    });
  }

  // Adds what the clients have counted since the last call to the two sums below.
  void collect_all() {
    for (shm::ReaderTable* const table : tables_) collect(*table);
  }
  const shm::Counts& counts() const { return counts_; }
  const NamespaceReads& by_namespace() const { return by_namespace_; }

  const std::vector<shm::ReaderTable*>& tables() const { return tables_; }

 private:
  void collect(shm::ReaderTable& table) {
    counts_ += table.take_counts();
    table.take_namespace_counts(
        [this](std::string_view ns, const shm::NamespaceCounts& counts) { count(ns, counts); });
  }

  std::vector<shm::ReaderTable*> tables_;
  shm::Counts counts_;
  NamespaceReads by_namespace_;
};

}  // namespace tiffin::store
