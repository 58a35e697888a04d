#include "util/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace tiffin {
namespace {

// MADV_COLLAPSE, from Linux 6.1; older C libraries lack the name.
constexpr int kMadvCollapse = 25;

// A read also allocates a page of shared memory. The byte is not used, so a race with a writer
// is harmless.
[[gnu::no_sanitize_thread]] void read_each_page(std::span<std::byte> range) {
  const auto page_bytes = static_cast<std::size_t>(::getpagesize());
  const volatile std::byte* const bytes = range.data();
  for (std::size_t offset = 0; offset < range.size(); offset += page_bytes) {
    [[maybe_unused]] const std::byte unused = bytes[offset];
  }
}

void populate(std::span<std::byte> range) {
  // EINVAL means a kernel before 5.14. After any other error, a read could raise SIGBUS.
  if (::madvise(range.data(), range.size(), MADV_POPULATE_WRITE) != 0 && errno == EINVAL) {
    read_each_page(range);
  }
}

bool collapse(std::span<std::byte> huge_page) {
  // A range must have one page before it can be collapsed. The kernel puts the huge page on the
  // NUMA node of that page, so the file's memory policy applies to it.
  populate(huge_page.first(1));
  // EAGAIN usually means that another process is collapsing the same page. Giving up would fill the
  // range with small pages for good.
  constexpr unsigned kAttempts = 4;
  for (unsigned attempt = 0; attempt < kAttempts; ++attempt) {
    if (::madvise(huge_page.data(), huge_page.size(), kMadvCollapse) == 0) return true;
    if (errno != EAGAIN) break;
  }
  return false;
}

}  // namespace

Mapping::~Mapping() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

Result<Mapping> Mapping::map(const Fd& file, Access access) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) return errno_error("measure shared memory");
  const auto size = static_cast<std::size_t>(status.st_size);
  const std::size_t paged_size = round_up(size, static_cast<std::size_t>(::getpagesize()));

  void* const padded = ::mmap(nullptr, paged_size + kHugePageBytes, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (padded == MAP_FAILED) {
    return errno_error(fmt::format("reserve {} of address space", format_size(size)));
  }
  const auto address = reinterpret_cast<std::uintptr_t>(padded);
  const std::size_t leading_bytes = round_up(address, kHugePageBytes) - address;
  Mapping mapping;
  mapping.data_ = static_cast<std::byte*>(padded) + leading_bytes;
  mapping.size_ = size;
  if (leading_bytes > 0) ::munmap(padded, leading_bytes);
  ::munmap(mapping.data_ + paged_size, kHugePageBytes - leading_bytes);

  const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  if (::mmap(mapping.data_, size, protection, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    return errno_error("map shared memory");
  }
  // An engine's core dump should not hold, or wait for, the whole cache.
  ::madvise(mapping.data_, size, MADV_DONTDUMP);
  return mapping;
}

Result<SharedMemory> SharedMemory::create(const char* name, std::size_t size, Access peer_access) {
  TIFFIN_LET(file, Fd::open("create shared memory",
                            [&] { return ::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING); }));
  if (::ftruncate(file.get(), static_cast<off_t>(size)) != 0) {
    return errno_error(fmt::format("size shared memory to {}", format_size(size)));
  }
  TIFFIN_LET(mapping, Mapping::map(file, Access::kReadWrite));
  const int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL |
                    (peer_access == Access::kRead ? F_SEAL_FUTURE_WRITE : 0);
  if (::fcntl(file.get(), F_ADD_SEALS, seals) != 0) {
    return errno_error("seal shared memory (it needs Linux 5.1 or later)");
  }
  return SharedMemory{std::move(file), std::move(mapping)};
}

bool is_faulted_in(std::span<std::byte> range) {
  const auto page_bytes = static_cast<std::size_t>(::getpagesize());
  unsigned char residency = 0;
  std::byte* const last_page = range.data() + ((range.size() - 1) / page_bytes * page_bytes);
  return ::mincore(last_page, 1, &residency) != 0 || (residency & 1U) != 0;
}

bool fault_in(std::span<std::byte> range) {
  bool all_huge = true;
  for (std::size_t offset = 0; offset < range.size(); offset += kHugePageBytes) {
    const auto part =
        range.subspan(offset, std::min<std::size_t>(kHugePageBytes, range.size() - offset));
    if (part.size() == kHugePageBytes && collapse(part)) continue;
    populate(part);
    all_huge = false;
  }
  return all_huge;
}

}  // namespace tiffin
