#include "storage/disk/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <new>

#include "storage/disk/format.h"
#include "util/blocking.h"
#include "util/clock.h"
#include "util/shared_memory.h"

namespace tiffin::disk {
namespace {

class RealFile final : public File {
 public:
  explicit RealFile(Fd fd) : fd_(std::move(fd)) {}

  std::int64_t transfer(Direction direction, std::span<const iovec> memory,
                        std::uint64_t offset) override {
    const auto call = direction == Direction::kRead ? ::preadv : ::pwritev;
    const ssize_t transferred =
        call(fd_.get(), memory.data(), static_cast<int>(memory.size()), static_cast<off_t>(offset));
    return transferred >= 0 ? transferred : -errno;
  }

  bool sync() override { return ::fdatasync(fd_.get()) == 0; }

  // If fstat() fails, these two must not report the file as deleted or empty.
  bool is_deleted() override {
    struct stat found{};
    return ::fstat(fd_.get(), &found) == 0 && found.st_nlink == 0;
  }
  std::uint64_t size() override {
    refresh_size();
    return size_;
  }
  bool refresh_size() {
    struct stat found{};
    if (::fstat(fd_.get(), &found) != 0) return false;
    size_ = static_cast<std::uint64_t>(found.st_size);
    return true;
  }

  bool resize(std::uint64_t size) override {
    return ::ftruncate(fd_.get(), static_cast<off_t>(size)) == 0;
  }

  bool reserve(std::uint64_t bytes) override { return reserve_range(0, bytes); }
  bool reserve_range(std::uint64_t offset, std::uint64_t bytes) override {
    const bool ok = allocate(0, offset, bytes);
    if (ok) reserved_ = true;
    return ok;
  }

  std::uint64_t reservable_bytes() override {
    struct statvfs system{};
    struct stat found{};
    if (::fstat(fd_.get(), &found) != 0 || ::fstatvfs(fd_.get(), &system) != 0) return UINT64_MAX;
    return (static_cast<std::uint64_t>(found.st_blocks) * 512) +
           (system.f_bavail * system.f_frsize);
  }

  void punch_hole(std::uint64_t offset, std::uint64_t bytes) override { punch(offset, bytes); }

  // A hole's blocks go back to the file system, where another file can take them before they are
  // reserved again. So a hole is punched only if the file system has no other way.
  bool zero(std::uint64_t offset, std::uint64_t bytes) override {
    if (!reserved_) return punch(offset, bytes);
    if (allocate(FALLOC_FL_ZERO_RANGE, offset, bytes)) return true;
    if (errno != EOPNOTSUPP || !punch(offset, bytes)) return false;
    allocate(0, offset, bytes);
    return true;
  }

  bool is_direct() const override { return direct_; }
  int descriptor() const override { return fd_.get(); }

  // Some file systems reject O_DIRECT in fcntl(), and others only at the first I/O.
  void try_direct() {
    const int flags = ::fcntl(fd_.get(), F_GETFL);
    if (::fcntl(fd_.get(), F_SETFL, flags | O_DIRECT) != 0) return;
    const PageBuffer page(kPageBytes);
    direct_ = ::pread(fd_.get(), page.bytes().data(), kPageBytes, 0) >= 0 || errno != EINVAL;
    if (!direct_) ::fcntl(fd_.get(), F_SETFL, flags);
  }

  // A killed node's writes may still be in flight. They keep its file lock until they complete.
  bool wait_for_file_lock() {
    const Time until = Clock::now() + std::chrono::seconds(30);
    while (::flock(fd_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      if (Clock::now() > until) return false;
      sleep_for(std::chrono::milliseconds(2));
    }
    return true;
  }

 private:
  bool punch(std::uint64_t offset, std::uint64_t bytes) {
    return allocate(FALLOC_FL_PUNCH_HOLE, offset, bytes);
  }

  bool allocate(int mode, std::uint64_t offset, std::uint64_t bytes) {
    return ::fallocate(fd_.get(), FALLOC_FL_KEEP_SIZE | mode, static_cast<off_t>(offset),
                       static_cast<off_t>(bytes)) == 0;
  }

  Fd fd_;
  std::atomic<std::uint64_t> size_ = 0;
  bool direct_ = false;
  std::atomic<bool> reserved_ = false;
};

class RealFileSystem final : public FileSystem {
 public:
  Result<std::unique_ptr<File>> open(const std::string& path, OpenMode mode) override {
    const bool writing = mode != OpenMode::kExisting;
    if (!writing && ::access(path.c_str(), F_OK) != 0 && errno == ENOENT) return nullptr;
    TIFFIN_LET(fd, Fd::open(fmt::format("open '{}'", printable(path)), [&] {
                 return ::open(path.c_str(), O_CLOEXEC | (writing ? O_RDWR | O_CREAT : O_RDONLY),
                               0600);
               }));
    auto file = std::make_unique<RealFile>(std::move(fd));
    if (writing && !file->wait_for_file_lock()) {
      return fail(Code::kUnavailable, "'{}' is locked by another program; stop it",
                  printable(path));
    }
    if (!file->refresh_size()) return errno_error(fmt::format("examine '{}'", printable(path)));
    if (writing) sync_folder_of(path);
    if (mode == OpenMode::kDirect) file->try_direct();
    return file;
  }
};

}  // namespace

bool with_retries(const std::function<bool()>& attempt) {
  for (unsigned made = 1; !attempt(); ++made) {
    if (made == kIoAttempts) return false;
    sleep_for(kIoRetryPause);
  }
  return true;
}

Status make_folder(const std::string& folder) {
  std::error_code failure;
  std::vector<std::filesystem::path> absent;
  for (std::filesystem::path path = folder;
       path.has_relative_path() && !std::filesystem::exists(path, failure);
       path = path.parent_path()) {
    absent.push_back(path);
  }
  std::filesystem::create_directories(folder, failure);
  if (failure) {
    return invalid("cannot make the folder '{}': {}; choose one that you can write to",
                   printable(folder), failure.message());
  }
  for (const std::filesystem::path& path : absent) sync_folder_of(path);
  return {};
}

bool sync_folder_of(const std::string& path) {
  const std::string folder = std::filesystem::path(path).parent_path();
  const auto opened = Fd::open("", [&] { return ::open(folder.c_str(), O_RDONLY | O_CLOEXEC); });
  return opened.ok() && ::fsync(opened->get()) == 0;
}

std::span<iovec> skip_bytes(std::span<iovec> memory, std::size_t bytes) {
  for (; !memory.empty() && memory[0].iov_len <= bytes; memory = memory.subspan(1)) {
    bytes -= memory[0].iov_len;
  }
  if (!memory.empty()) {
    memory[0] = {static_cast<std::byte*>(memory[0].iov_base) + bytes, memory[0].iov_len - bytes};
  }
  return memory;
}

bool File::transfer_all(Direction direction, std::span<iovec> memory, std::uint64_t offset) {
  for (memory = skip_bytes(memory, 0); !memory.empty();) {
    const std::int64_t transferred = transfer(direction, memory, offset);
    if (transferred == -EINTR) continue;
    if (transferred <= 0) return false;
    memory = skip_bytes(memory, static_cast<std::size_t>(transferred));
    offset += static_cast<std::uint64_t>(transferred);
  }
  return true;
}

bool File::read(std::span<std::byte> bytes, std::uint64_t offset) {
  iovec memory{bytes.data(), bytes.size()};
  return transfer_all(Direction::kRead, {&memory, 1}, offset);
}

bool File::write(std::span<const std::byte> bytes, std::uint64_t offset) {
  iovec memory{const_cast<std::byte*>(bytes.data()), bytes.size()};
  return transfer_all(Direction::kWrite, {&memory, 1}, offset);
}

FileSystem& real_file_system() {
  static RealFileSystem files;
  return files;
}

PageBuffer::PageBuffer(std::size_t size) : size_(size) {
  if (size == 0) return;
  const std::size_t unit = size >= kHugePageBytes ? kHugePageBytes : kPageBytes;
  data_.reset(static_cast<std::byte*>(std::aligned_alloc(unit, round_up(size, unit))));
  if (!data_) throw std::bad_alloc();
  if (unit == kHugePageBytes) ::madvise(data_.get(), size, MADV_HUGEPAGE);
}

}  // namespace tiffin::disk
