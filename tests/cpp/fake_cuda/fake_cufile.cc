// Implements a fake cuFile, which reads with pread.
#include <unistd.h>

#include <cerrno>

#include "controls.h"

namespace {

struct Outcome {
  int error;
  int cuda_error;
};
struct Description {
  int type;
  alignas(8) int descriptor;
};
struct Properties {
  unsigned driver_version[2];
  std::size_t sizes[2];
  unsigned status_flags;
};

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming): they are cuFile's.
extern "C" {

// As if another library of the process had opened it first.
Outcome cuFileDriverOpen() { return {5026, 0}; }

Outcome cuFileDriverGetProperties(Properties* properties) {
  constexpr unsigned kNvme = 1U << 4U;
  properties->status_flags = tiffin_fake_cuda()->is_in_compatibility_mode != 0 ? 0 : kNvme;
  return {};
}

Outcome cuFileBufRegister(const void* /*buffer*/, std::size_t /*bytes*/, int /*flags*/) {
  return {};
}
Outcome cuFileBufDeregister(const void* /*buffer*/) { return {}; }
void cuFileHandleDeregister(void* handle) { delete static_cast<int*>(handle); }

Outcome cuFileHandleRegister(void** handle, Description* description) {
  if (tiffin_fake_cuda()->refuses_files != 0 || description->type != 1) return {5008, 0};
  *handle = new int(description->descriptor);
  return {};
}

ssize_t cuFileRead(void* handle, void* buffer, std::size_t bytes, off_t offset,
                   off_t buffer_offset) {
  if (tiffin_fake_cuda()->fails_file_reads != 0) return errno = EIO, -1;
  tiffin_fake_cuda()->file_bytes += bytes;
  return ::pread(*static_cast<int*>(handle), static_cast<char*>(buffer) + buffer_offset, bytes,
                 offset);
}
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
