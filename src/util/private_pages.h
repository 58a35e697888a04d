// Zeroed private memory that comes straight from the kernel. Unlike memory from malloc, it is
// certain to go back to the kernel when it is released.
#pragma once

#include <cstddef>
#include <utility>

namespace tiffin {

class PrivatePages {
 public:
  PrivatePages() = default;
  // Pages take no memory until they are written. Throws std::bad_alloc, as `new` does.
  explicit PrivatePages(std::size_t bytes);
  PrivatePages(PrivatePages&& other) noexcept { *this = std::move(other); }
  PrivatePages& operator=(PrivatePages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~PrivatePages() { shrink_by(size_); }

  void* data() const { return data_; }
  std::size_t size() const { return size_; }

  // Allocates all pages at once, which is faster than a fault for each.
  void populate() const;
  // Frees the pages. They stay mapped, and read as zeros.
  void release() const;
  // Unmaps at least `bytes` from the end, or all that is left.
  void shrink_by(std::size_t bytes);

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace tiffin
