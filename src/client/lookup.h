// Finds a batch of keys in the shared index, without the node.
#pragma once

#include <cstdint>
#include <vector>

#include "client/call.h"
#include "index/reader.h"

namespace tiffin::client {

class Lookup {
 public:
  enum class Mode : std::uint8_t {
    kPeek,
    kHold,  // What is found stays, and can be read once it is in memory, until this is destroyed.
  };

  Lookup(const Call& call, Mode mode) : call_(call), mode_(mode) {}
  Lookup(const Lookup&) = delete;
  Lookup& operator=(const Lookup&) = delete;
  ~Lookup() { release_all(); }

  // Sees all of an atomic put or none of it. A key that breaks the rules is absent.
  Status run(Keys keys);

  const index::Found& operator[](std::size_t position) const { return found_[position]; }
  // The caller now owns the hold.
  index::Found take(std::size_t position) { return std::exchange(found_[position], {}); }
  // Ends the hold, and makes the key absent.
  void release(std::size_t position) { call_.connection().reader().release(take(position).slot); }
  // Looks again at a held value that was on disk.
  bool has_arrived(std::size_t position) {
    index::Found& found = found_[position];
    found.offset = call_.connection().table().entry(found.slot).offset.get();
    return !found.is_on_disk();
  }
  std::span<const std::byte> bytes(std::size_t position) const {
    return call_.connection().for_copying(found_[position].offset, found_[position].size);
  }
  // Tells the eviction policy.
  void report_use(std::size_t position) const {
    call_.connection().reader().report_hit(found_[position].slot, found_[position].hash);
  }

 private:
  Result<bool> attempt(Keys keys);
  Status probe(index::Domain domain, std::string_view key, std::uint32_t hash,
               index::ReaderTable* holder, index::Found& found) const;
  Status pause(unsigned retries) const;
  void release_all();

  const Call& call_;
  Mode mode_;
  std::vector<index::Found> found_;
};

}  // namespace tiffin::client
