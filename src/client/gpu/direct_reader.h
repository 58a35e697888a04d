// Reads files straight into a GPU's memory, with GPUDirect Storage. cuFile is loaded on first use.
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
  std::uint64_t offset;  // It and `bytes` are multiples of 4 KiB.
  std::uint64_t bytes;
  std::uint64_t buffer_offset;
};

// For one thread at a time.
class DirectReader {
 public:
  static constexpr std::uint64_t kBufferBytes = 64 * kMiB;

  // Fails if cuFile could only read through the host's memory, since the arena does that better.
  static Result<std::unique_ptr<DirectReader>> open(Device& device);
  struct Library;
  DirectReader(Device& device, const Library& library, Memory buffer)
      : device_(device), library_(library), buffer_(std::move(buffer)) {}
  DirectReader(const DirectReader&) = delete;
  DirectReader& operator=(const DirectReader&) = delete;
  ~DirectReader();

  Device& device() const { return device_; }
  // In the device's memory.
  std::byte* buffer() const { return buffer_.get(); }
  // Runs them side by side. Fails if cuFile reports an error for any. A short read is no failure,
  // and leaves the rest of its part of the buffer as it was.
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
