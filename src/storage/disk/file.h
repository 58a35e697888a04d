// The disk tier's interface to the file system. Tests replace it to simulate faults and power loss.
#pragma once

#include <sys/uio.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::disk {

enum class Direction : std::uint8_t { kRead, kWrite };

// Thread-safe.
class File {
 public:
  virtual ~File() = default;

  // Returns the bytes transferred, which may be fewer than requested, or -errno.
  virtual std::int64_t transfer(Direction direction, std::span<const iovec> memory,
                                std::uint64_t offset) = 0;
  // After a failure, data written since the last successful sync may never reach the drive, even if
  // a later sync succeeds.
  virtual bool sync() = 0;
  virtual bool is_deleted() = 0;
  virtual std::uint64_t size() = 0;
  virtual bool resize(std::uint64_t size) = 0;
  // These preallocate the first `bytes` of the file, or a range, without changing its size. A
  // failure keeps what was allocated.
  virtual bool reserve(std::uint64_t bytes) = 0;
  virtual bool reserve_range(std::uint64_t offset, std::uint64_t bytes) {
    return reserve(offset + bytes);
  }
  // The space that the file has, plus the space that is free in its file system.
  virtual std::uint64_t reservable_bytes() { return UINT64_MAX; }
  virtual void punch_hole(std::uint64_t offset, std::uint64_t bytes) = 0;
  // Makes whole pages read as zeros without writing them, and keeps their space reserved. Returns
  // false if the file system does not support that.
  virtual bool zero(std::uint64_t offset, std::uint64_t bytes) = 0;
  virtual bool is_direct() const = 0;
  // Returns the descriptor for io_uring, or -1 if there is none.
  virtual int descriptor() const = 0;

  bool transfer_all(Direction direction, std::span<iovec> memory, std::uint64_t offset);
  bool read(std::span<std::byte> bytes, std::uint64_t offset);
  bool write(std::span<const std::byte> bytes, std::uint64_t offset);
  bool write(std::string_view bytes, std::uint64_t offset) {
    return write(std::as_bytes(std::span(bytes)), offset);
  }
};

// The total number of attempts at an I/O that fails, and the pause between them.
inline constexpr unsigned kIoAttempts = 3;
inline constexpr std::chrono::milliseconds kIoRetryPause{20};

// Calls `attempt` up to kIoAttempts times until it returns true. Sleeps between calls.
bool with_retries(const std::function<bool()>& attempt);

// Creates the folder and its missing parents durably.
Status make_folder(const std::string& folder);
bool sync_folder_of(const std::string& path);

// Drops the first `bytes` from `memory` in place, and returns the remainder.
std::span<iovec> skip_bytes(std::span<iovec> memory, std::size_t bytes);

enum class OpenMode : std::uint8_t {
  kExisting,  // Read-only. open() returns null if the file does not exist.
  kBuffered,
  kDirect,  // O_DIRECT, or buffered if the file system does not support it.
};

class FileSystem {
 public:
  virtual ~FileSystem() = default;
  virtual Result<std::unique_ptr<File>> open(const std::string& path, OpenMode mode) = 0;
  // False if the paths are not the host's. Their folders are then not made, locked or remembered.
  virtual bool has_host_folders() const { return true; }
};

FileSystem& real_file_system();

// Uninitialised memory that is aligned for O_DIRECT.
class PageBuffer {
 public:
  PageBuffer() = default;
  explicit PageBuffer(std::size_t size);
  std::span<std::byte> bytes() const { return {data_.get(), size_}; }

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };
  std::unique_ptr<std::byte, Free> data_;
  std::size_t size_ = 0;
};

}  // namespace tiffin::disk
