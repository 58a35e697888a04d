// The disk tier's one seam to the operating system, so that tests can lose power.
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

// For any number of threads.
class File {
 public:
  virtual ~File() = default;

  // The bytes moved, which may be fewer than asked, or -errno.
  virtual std::int64_t transfer(Direction direction, std::span<const iovec> memory,
                                std::uint64_t offset) = 0;
  // After a failure, what was written since the last success may never reach the drive, whatever
  // later calls say.
  virtual bool sync() = 0;
  virtual bool is_deleted() = 0;
  virtual std::uint64_t size() = 0;
  virtual bool resize(std::uint64_t size) = 0;
  // Takes the first `bytes` of space from the file system, without changing the size.
  virtual bool reserve(std::uint64_t bytes) = 0;
  virtual void punch_hole(std::uint64_t offset, std::uint64_t bytes) = 0;
  // Makes whole pages read as zeros without writing them, and keeps their space reserved. False if
  // the file system cannot.
  virtual bool zero(std::uint64_t offset, std::uint64_t bytes) = 0;
  virtual bool is_direct() const = 0;
  // For io_uring; -1 if there is none.
  virtual int descriptor() const = 0;

  bool transfer_all(Direction direction, std::span<iovec> memory, std::uint64_t offset);
  bool read(std::span<std::byte> bytes, std::uint64_t offset);
  bool write(std::span<const std::byte> bytes, std::uint64_t offset);
  bool write(std::string_view bytes, std::uint64_t offset) {
    return write(std::as_bytes(std::span(bytes)), offset);
  }
};

// I/O that fails is tried this often in all, with this pause between.
inline constexpr unsigned kIoAttempts = 3;
inline constexpr std::chrono::milliseconds kIoRetryPause{20};

// For threads that may block. True as soon as `attempt` is.
bool with_retries(const std::function<bool()>& attempt);

// Makes the folder and those above it, so that they outlast a loss of power.
Status make_folder(const std::string& folder);
bool sync_folder_of(const std::string& path);

// What is left of `memory` after its first `bytes`.
std::span<iovec> skip_bytes(std::span<iovec> memory, std::size_t bytes);

enum class OpenMode : std::uint8_t {
  kExisting,  // Read only. A file that is absent gives null.
  kBuffered,
  kDirect,  // Buffered where the file system refuses.
};

class FileSystem {
 public:
  virtual ~FileSystem() = default;
  virtual Result<std::unique_ptr<File>> open(const std::string& path, OpenMode mode) = 0;
};

FileSystem& real_file_system();

// Memory that O_DIRECT accepts. It starts with whatever it held before.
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
