#include "base/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace tiffin {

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
  const std::size_t lead = round_up(address, kHugePageBytes) - address;
  Mapping mapping;
  mapping.data_ = static_cast<std::byte*>(padded) + lead;
  mapping.size_ = size;
  if (lead > 0) ::munmap(padded, lead);
  ::munmap(mapping.data_ + paged_size, kHugePageBytes - lead);

  const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  if (::mmap(mapping.data_, size, protection, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    return errno_error("map shared memory");
  }
  // An engine's core dump should not hold, or wait for, the whole cache.
  ::madvise(mapping.data_, size, MADV_DONTDUMP);
  return mapping;
}

Result<SharedMemory> SharedMemory::create(const char* name, std::size_t size, Access others) {
  TIFFIN_LET(file, Fd::open("create shared memory",
                            [&] { return ::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING); }));
  if (::ftruncate(file.get(), static_cast<off_t>(size)) != 0) {
    return errno_error(fmt::format("size shared memory to {}", format_size(size)));
  }
  TIFFIN_LET(mapping, Mapping::map(file, Access::kReadWrite));
  const int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL |
                    (others == Access::kRead ? F_SEAL_FUTURE_WRITE : 0);
  if (::fcntl(file.get(), F_ADD_SEALS, seals) != 0) {
    return errno_error("seal shared memory (it needs Linux 5.1 or later)");
  }
  return SharedMemory{std::move(file), std::move(mapping)};
}

}  // namespace tiffin
