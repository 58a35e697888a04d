// Lookup finds a batch of keys in the shared index, without a round trip. In a cluster, or with a
// node on the network, it asks the node for the locations of the rest.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/call.h"
#include "protocol/shm/reader.h"

namespace tiffin::client {

// Returns the result that a node on the network has reported, if it agrees with `is_found`.
LookupResult checked_result(std::optional<unsigned> reported, bool is_found);

// Appends the addresses that `nodes` lacks, and returns the index of each of `added` in `nodes`.
std::vector<std::uint32_t> merge_nodes(std::span<const std::string> added,
                                       std::vector<std::string>& nodes);
// The same, for a reply's list of nodes, which starts with the session's node.
std::vector<std::uint32_t> merge_reply_nodes(const Session& session, std::vector<std::string> added,
                                             std::vector<std::string>& nodes);

class Lookup {
 public:
  enum class Mode : std::uint8_t {
    kPeek,
    // A local value is referenced until the lookup is destroyed, and can be read once it is in
    // memory. A remote value's location and size are only hints.
    kReference,
  };

  Lookup(const Call& call, Mode mode) : call_(call), mode_(mode) {}
  Lookup(const Lookup&) = delete;
  Lookup& operator=(const Lookup&) = delete;
  ~Lookup() { release_all(); }

  // Sees all of an atomic put or none of it. An invalid key is a miss. The keys' bytes must outlive
  // the lookup.
  Status run(Keys keys);
  // Like run(), but a key is a miss unless the shared index has it and may serve it.
  Status run_local(Keys keys);
  // Returns the number by which set_hint() refers to each of these addresses.
  std::vector<std::uint32_t> add_nodes(std::span<const std::string> addresses) {
    return merge_nodes(addresses, nodes_);
  }
  // Makes a miss of run_local() a remote value, on a node that had it earlier. It may have moved
  // since then, and may have other replicas, so a read that fails there looks the key up.
  void set_hint(std::size_t key_index, std::string_view key, std::uint32_t node,
                std::uint64_t size);
  // For the counters: what a node on the network has reported for the key.
  void set_result(std::size_t key_index, LookupResult result) { found_[key_index].result = result; }

  const shm::FoundEntry& operator[](std::size_t key_index) const { return found_[key_index]; }
  shm::FoundEntry take_reference(std::size_t key_index) {
    shm::FoundEntry& found = found_[key_index];
    return std::exchange(found, {.hash = found.hash, .result = found.result});
  }
  // For the counters: where a key was found, even if it has been released since.
  LookupResult hit_source(std::size_t key_index) const { return found_[key_index].result; }
  // For the counters: why a key could not be read.
  LookupResult miss_reason(std::size_t key_index) const;
  // Releases the reference, and makes the key a miss.
  void release(std::size_t key_index);
  // Checks whether a referenced value that was on disk is now in memory.
  bool poll_in_memory(std::size_t key_index) {
    shm::FoundEntry& found = found_[key_index];
    found.offset = call_.session().table().entry(found.slot).offset.get();
    return !found.is_on_disk();
  }
  std::span<const std::byte> bytes(std::size_t key_index) const {
    if (is_remote(key_index)) return {remote_[key_index].copy.get(), found_[key_index].size};
    return call_.session().readable_bytes(found_[key_index].offset, found_[key_index].size);
  }
  // Reports a hit to the eviction policy.
  void report_use(std::size_t key_index) const {
    if (is_remote(key_index) || has_reported_) return;
    call_.session().reader().report_hit(found_[key_index].slot, found_[key_index].hash, {});
  }

  bool is_in_memory(std::size_t key_index) const {
    return found_[key_index] && !is_remote(key_index) && !found_[key_index].is_on_disk();
  }
  bool is_remote(std::size_t key_index) const { return found_[key_index].slot == kRemoteSlot; }
  // The rest is for remote values only.
  std::string_view key(std::size_t key_index) const { return remote_[key_index].key; }
  std::vector<std::uint32_t>& replicas(std::size_t key_index) {
    return remote_[key_index].replicas;
  }
  bool is_hint(std::size_t key_index) const { return remote_[key_index].is_hint; }
  const std::string& node(std::uint32_t replica) const { return nodes_[replica]; }
  // Finds the keys again, this time checking with their replicas. Some may become misses.
  Status refresh_locations(std::span<const std::size_t> key_indices) {
    return find(key_indices, true);
  }
  // Looks for other replicas of values that were on the local disk, turned out to be lost, and have
  // been released. Each becomes remote or stays a miss. Does nothing outside a cluster, or for a
  // call with a GPU, for which fetch() cannot stage remote values.
  Status find_elsewhere(std::span<const std::size_t> key_indices);
  void set_remote_copy(std::size_t key_index, std::shared_ptr<const std::byte> copy,
                       std::uint64_t size) {
    remote_[key_index].copy = std::move(copy);
    found_[key_index].size = size;
  }
  const std::shared_ptr<const std::byte>& copy(std::size_t key_index) const {
    return remote_[key_index].copy;
  }

 private:
  static constexpr shm::Slot kRemoteSlot = UINT32_MAX;

  struct RemoteEntry {
    std::string_view key;
    std::vector<std::uint32_t> replicas;  // Indices into `nodes_`.
    std::shared_ptr<const std::byte> copy;
    bool is_hint = false;
    std::uint64_t size_on_disk = 0;  // For a value that was found on the local disk.
  };

  Status await_restore() const;
  Status lookup_local(Keys keys);
  Status lookup_remote(Keys keys);
  Status find(std::span<const std::size_t> key_indices, bool verify);
  Result<bool> try_lookup_local(Keys keys);
  Status probe(shm::Domain domain, std::string_view key, std::uint32_t hash,
               shm::ReaderTable* reader_table, shm::FoundEntry& found) const;
  Status back_off(unsigned retries) const;
  void release_all();
  void reset_results(std::size_t keys) {
    single_ = {};
    if (keys != 1) batch_.assign(keys, {});
    found_ = keys == 1 ? std::span(&single_, 1) : std::span(batch_);
  }

  const Call& call_;
  Mode mode_;
  bool is_trusted_ = false;    // Whether the shared index may serve these keys.
  bool has_reported_ = false;  // All hits were reported at once, for a node with lookup leases.
  std::span<shm::FoundEntry> found_;  // Points at one of the next two members.
  shm::FoundEntry single_;            // Avoids an allocation for a single key.
  std::vector<shm::FoundEntry> batch_;
  std::vector<RemoteEntry> remote_;
  std::vector<std::string> nodes_;
};

}  // namespace tiffin::client
