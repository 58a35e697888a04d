// Lookup finds a batch of keys in the shared index, without a round trip. In a cluster, or with a
// node on the network, it asks the node for the locations of the rest.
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
    // A local value is referenced until the lookup is destroyed, and can be read once it is in
    // memory. A remote value's location and size are only hints.
    kHold,
  };

  Lookup(const Call& call, Mode mode) : call_(call), mode_(mode) {}
  Lookup(const Lookup&) = delete;
  Lookup& operator=(const Lookup&) = delete;
  ~Lookup() { release_all(); }

  // Sees all of an atomic put or none of it. An invalid key is a miss. The keys' bytes must outlive
  // the lookup.
  Status run(Keys keys);
  // Like run(), but a key is a miss unless the shared index has it and may serve it.
  Status run_here(Keys keys);

  const index::Found& operator[](std::size_t position) const { return found_[position]; }
  // Transfers the reference to the caller.
  index::Found take(std::size_t position) {
    index::Found& found = found_[position];
    return std::exchange(found, {.hash = found.hash, .fate = found.fate});
  }
  // For the counters: where a key was found, even if it has been released since.
  Fate origin(std::size_t position) const { return found_[position].fate; }
  // For the counters: why a key could not be read.
  Fate why_missed(std::size_t position) const;
  // Releases the reference, and makes the key a miss.
  void release(std::size_t position);
  // Checks whether a referenced value that was on disk is now in memory.
  bool has_arrived(std::size_t position) {
    index::Found& found = found_[position];
    found.offset = call_.connection().table().entry(found.slot).offset.get();
    return !found.is_on_disk();
  }
  std::span<const std::byte> bytes(std::size_t position) const {
    if (is_elsewhere(position)) return {away_[position].copy.get(), found_[position].size};
    return call_.connection().for_copying(found_[position].offset, found_[position].size);
  }
  // Reports a hit to the eviction policy.
  void report_use(std::size_t position) const {
    if (is_elsewhere(position) || has_reported_) return;
    call_.connection().reader().report_hit(found_[position].slot, found_[position].hash, {});
  }

  bool is_in_memory(std::size_t position) const {
    return found_[position] && !is_elsewhere(position) && !found_[position].is_on_disk();
  }
  bool is_elsewhere(std::size_t position) const { return found_[position].slot == kElsewhere; }
  // The rest is for remote values only.
  std::string_view key(std::size_t position) const { return away_[position].key; }
  std::vector<std::uint32_t>& holders(std::size_t position) { return away_[position].holders; }
  const std::string& node(std::uint32_t holder) const { return nodes_[holder]; }
  // Finds the keys again, this time checking with their replicas. Some may become misses.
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
    std::vector<std::uint32_t> holders;  // Indices into `nodes_`.
    std::shared_ptr<const std::byte> copy;
  };

  Status look_here(Keys keys);
  Status look_further(Keys keys);
  Status find(std::span<const std::size_t> positions, bool verify);
  Result<bool> attempt(Keys keys);
  Status probe(index::Domain domain, std::string_view key, std::uint32_t hash,
               index::ReaderTable* reader_table, index::Found& found) const;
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
  bool has_reported_ = false;      // All hits were reported at once, for a node with lookup leases.
  std::span<index::Found> found_;  // Points at one of the next two members.
  index::Found only_;              // Avoids an allocation for a single key.
  std::vector<index::Found> several_;
  std::vector<Away> away_;
  std::vector<std::string> nodes_;
};

}  // namespace tiffin::client
