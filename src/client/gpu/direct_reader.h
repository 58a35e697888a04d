// Reads files directly into GPU memory with GPUDirect Storage. cuFile is loaded on first use.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "client/gpu/device.h"
#include "util/fd.h"
#include "util/sizes.h"

namespace tiffin::gpu {

struct FileRead {
  const std::string* path;
  std::uint64_t offset;  // The offset and `bytes` are multiples of 4 KiB.
  std::uint64_t bytes;
  std::uint64_t buffer_offset;
};

// Not thread-safe.
class DirectReader {
 public:
  static constexpr std::uint64_t kBufferBytes = 64 * kMiB;

  // Fails if cuFile could only read through host memory, since the arena does that better.
  static Result<std::unique_ptr<DirectReader>> open(Device& device);
  struct Library;
  DirectReader(Device& device, const Library& library, Memory buffer)
      : device_(device), library_(library), buffer_(std::move(buffer)) {}
  DirectReader(const DirectReader&) = delete;
  DirectReader& operator=(const DirectReader&) = delete;
  ~DirectReader();

  Device& device() const { return device_; }
  // The buffer is in device memory.
  std::byte* buffer() const { return buffer_.get(); }
  // Runs the reads in parallel, and fails if cuFile reports an error for any. A short read is not
  // an error, and leaves the rest of its part of the buffer unchanged.
  Status read(std::span<const FileRead> reads);

 private:
  struct File {
    Fd descriptor;
    void* handle;
  };

  Status open_file(const std::string& path);

  Device& device_;
  const Library& library_;
  Memory buffer_;
  std::map<std::string, File> files_;
};

}  // namespace tiffin::gpu
