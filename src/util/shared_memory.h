// Anonymous files (memfd) that processes share by descriptor, and their mappings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "util/fd.h"
#include "util/sizes.h"

namespace tiffin {

inline constexpr std::uint64_t kHugePageBytes = 2 * kMiB;

enum class Access : std::uint8_t { kRead, kReadWrite };

// A whole file, mapped shared and aligned for huge pages.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  static Result<Mapping> map(const Fd& file, Access access);

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

  template <class T>
  T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

struct SharedMemory {
  // Pages take no memory until they are touched. The size is sealed, so no peer can cause a SIGBUS.
  // `peer_access` limits what later mappings may do.
  static Result<SharedMemory> create(const char* name, std::size_t size, Access peer_access);

  Fd file;
  Mapping mapping;
};

// Allocates the pages of `range`, as huge pages where the host allows, and enters them into this
// process's page tables. Returns true if all of the range is on huge pages.
//
// The range must lie in a writable Mapping and start at a multiple of kHugePageBytes. No byte is
// stored, so other threads and processes may use the range, or fault it in, at the same time. The
// time taken is proportional to the size of the range.
bool fault_in(std::span<std::byte> range);
// Whether any process has allocated the last page of `range`, which must start at a page.
bool is_faulted_in(std::span<std::byte> range);

}  // namespace tiffin
