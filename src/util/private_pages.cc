#include "util/private_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "util/sizes.h"

namespace tiffin {
namespace {

std::size_t in_whole_pages(std::size_t bytes) {
  return round_up(bytes, static_cast<std::size_t>(::getpagesize()));
}

}  // namespace

PrivatePages::PrivatePages(std::size_t bytes) : size_(in_whole_pages(bytes)) {
  void* const mapped =
      ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(mapped);
}

void PrivatePages::populate() const { ::madvise(data_, size_, MADV_POPULATE_WRITE); }

void PrivatePages::release() const { ::madvise(data_, size_, MADV_DONTNEED); }

void PrivatePages::shrink_by(std::size_t bytes) {
  bytes = std::min(in_whole_pages(bytes), size_);
  size_ -= bytes;
  if (bytes > 0) ::munmap(data_ + size_, bytes);
}

}  // namespace tiffin
