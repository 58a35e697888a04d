// Reads files straight into a GPU's memory, with GPUDirect Storage. cuFile is loaded on first use.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "base/fd.h"
#include "base/sizes.h"
#include "gpu/device.h"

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

  static Result<std::unique_ptr<DirectReader>> open(Device& device);
  struct Library;
  DirectReader(Device& device, const Library& library, Held buffer)
      : device_(device), library_(library), buffer_(std::move(buffer)) {}
  DirectReader(const DirectReader&) = delete;
  DirectReader& operator=(const DirectReader&) = delete;
  ~DirectReader();

  Device& device() const { return device_; }
  // In the device's memory.
  std::byte* buffer() const { return buffer_.get(); }
  // Runs them side by side. One that fails leaves its part of the buffer as it was, or half filled.
  Status read(std::span<const FileRead> reads);

 private:
  struct File {
    Fd descriptor;
    void* handle;
  };

  Status open_file(const std::string& path);

  Device& device_;
  const Library& library_;
  Held buffer_;
  std::map<std::string, File> files_;
};

}  // namespace tiffin::gpu
