// Finds a batch of keys in the shared index, without the node. In a cluster, or without a shared
// index, it asks the node where the rest are.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "client/call.h"
#include "protocol/shm/reader.h"

namespace tiffin::client {

class Lookup {
 public:
  enum class Mode : std::uint8_t {
    kPeek,
    // What is found here stays, and can be read once it is in memory, until this is destroyed. What
    // is found elsewhere is only likely to be there, and to have that size.
    kHold,
  };

  Lookup(const Call& call, Mode mode) : call_(call), mode_(mode) {}
  Lookup(const Lookup&) = delete;
  Lookup& operator=(const Lookup&) = delete;
  ~Lookup() { release_all(); }

  // Sees all of an atomic put or none of it. A key that breaks the rules is absent. The keys' bytes
  // must outlive this.
  Status run(Keys keys);
  // The same, but what is not in the shared index, or cannot be trusted there, is absent.
  Status run_here(Keys keys);

  const index::Found& operator[](std::size_t position) const { return found_[position]; }
  // The caller now owns the hold.
  index::Found take(std::size_t position) {
    index::Found& found = found_[position];
    return std::exchange(found, {.hash = found.hash, .fate = found.fate});
  }
  // For the counts: where a key was found, even if it has been released since.
  Fate origin(std::size_t position) const { return found_[position].fate; }
  // Likewise, why a key could not be read.
  Fate why_missed(std::size_t position) const;
  // Ends the hold, and makes the key absent.
  void release(std::size_t position);
  // Looks again at a held value that was on disk.
  bool has_arrived(std::size_t position) {
    index::Found& found = found_[position];
    found.offset = call_.connection().table().entry(found.slot).offset.get();
    return !found.is_on_disk();
  }
  std::span<const std::byte> bytes(std::size_t position) const {
    if (is_elsewhere(position)) return {away_[position].copy.get(), found_[position].size};
    return call_.connection().for_copying(found_[position].offset, found_[position].size);
  }
  // Tells the eviction policy.
  void report_use(std::size_t position) const {
    if (is_elsewhere(position) || has_reported_) return;
    call_.connection().reader().report_hit(found_[position].slot, found_[position].hash, {});
  }

  bool is_in_memory(std::size_t position) const {
    return found_[position] && !is_elsewhere(position) && !found_[position].is_on_disk();
  }
  bool is_elsewhere(std::size_t position) const { return found_[position].slot == kElsewhere; }
  // The rest is for positions that are elsewhere.
  std::string_view key(std::size_t position) const { return away_[position].key; }
  std::vector<std::uint32_t>& holders(std::size_t position) { return away_[position].holders; }
  const std::string& node(std::uint32_t holder) const { return nodes_[holder]; }
  // Asks their holders too this time. Some may become absent.
  Status look_again(std::span<const std::size_t> positions) { return find(positions, true); }
  void arrive(std::size_t position, std::shared_ptr<const std::byte> copy, std::uint64_t size) {
    away_[position].copy = std::move(copy);
    found_[position].size = size;
  }
  const std::shared_ptr<const std::byte>& copy(std::size_t position) const {
    return away_[position].copy;
  }

 private:
  static constexpr index::Slot kElsewhere = UINT32_MAX;

  struct Away {
    std::string_view key;
    std::vector<std::uint32_t> holders;  // Positions in `nodes_`.
    std::shared_ptr<const std::byte> copy;
  };

  Status look_here(Keys keys);
  Status look_further(Keys keys);
  Status find(std::span<const std::size_t> positions, bool verify);
  Result<bool> attempt(Keys keys);
  Status probe(index::Domain domain, std::string_view key, std::uint32_t hash,
               index::ReaderTable* holder, index::Found& found) const;
  Status pause(unsigned retries) const;
  void release_all();
  void start_with(std::size_t keys) {
    only_ = {};
    if (keys != 1) several_.assign(keys, {});
    found_ = keys == 1 ? std::span(&only_, 1) : std::span(several_);
  }

  const Call& call_;
  Mode mode_;
  bool is_trusted_ = false;
  bool has_reported_ = false;      // All that was found, for a node with lookup leases.
  std::span<index::Found> found_;  // One of the next two.
  index::Found only_;              // Saves a call with one key an allocation.
  std::vector<index::Found> several_;
  std::vector<Away> away_;
  std::vector<std::string> nodes_;
};

}  // namespace tiffin::client
