// An in-memory file system that simulates power loss, I/O errors and stalls.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "storage/disk/file.h"
#include "support.h"

namespace tiffin::test {

class SimulatedDisk final : public disk::FileSystem {
 public:
  static constexpr unsigned kAlways = UINT32_MAX;

  // Returns what a power loss would leave now: all synced data and, of each later write, nothing,
  // everything or a random subset of its sectors. This disk is not affected.
  std::unique_ptr<SimulatedDisk> lose_power(Random& random) {
    const std::scoped_lock lock(mutex_);
    return after_power_loss(random);
  }

  // From now on, before each write and sync, snapshots what a kill and a power loss would leave.
  void record_crashes(std::uint64_t seed) {
    const std::scoped_lock lock(mutex_);
    crash_random_.emplace(seed);
  }
  std::vector<std::unique_ptr<SimulatedDisk>> take_crashes() {
    const std::scoped_lock lock(mutex_);
    record_crash_point();
    crash_random_.reset();
    return std::exchange(crashes_, {});
  }

  // Makes the next `times` transfers in this direction fail with `error` on files whose path has
  // this suffix. If `at` is set, only transfers that cover that offset fail. Error 0 clears it.
  void fail(disk::Direction direction, const std::string& suffix, int error,
            unsigned times = kAlways, std::optional<std::uint64_t> at = std::nullopt) {
    const std::scoped_lock lock(mutex_);
    failures_[{direction, suffix}] = {error, error != 0 ? times : 0, at};
  }

  // Makes the next payload read return a wrong byte.
  void misread_once() { misreads_ = true; }

  // As in Linux, the data of a failed sync stays readable but never becomes durable.
  void fail_syncs(const std::string& suffix, unsigned times) {
    const std::scoped_lock lock(mutex_);
    failing_syncs_[suffix] = times;
  }

  // These read a file and change it durably, bypassing the simulated faults.
  std::string bytes_of(const std::string& path) {
    const std::scoped_lock lock(mutex_);
    return files_[path].current;
  }
  void overwrite(const std::string& path, std::size_t offset, const std::string& bytes) {
    const std::scoped_lock lock(mutex_);
    patch(files_[path].current, offset, bytes);
    patch(files_[path].durable, offset, bytes);
  }

  // Payload I/O in this direction waits while it is stalled.
  void stall(disk::Direction direction, bool stalled) {
    const std::scoped_lock lock(mutex_);
    stalled_[direction] = stalled;
    resumed_.notify_all();
  }

  // Reads of the records beyond a header wait while they are stalled, and so does a node's start.
  void stall_scans(bool stalled) {
    const std::scoped_lock lock(mutex_);
    stalls_scans_ = stalled;
    resumed_.notify_all();
  }
  unsigned waiting_scans() const { return waiting_scans_; }

  std::uint64_t payload_bytes_read() const { return payload_bytes_read_; }

  Result<std::unique_ptr<disk::File>> open(const std::string& path, disk::OpenMode mode) override {
    const std::scoped_lock lock(mutex_);
    if (mode == disk::OpenMode::kExisting && !files_.contains(path)) return nullptr;
    return std::make_unique<File>(*this, path, files_[path]);
  }

 private:
  struct Contents {
    std::string current;
    std::string durable;
    std::vector<std::pair<std::uint64_t, std::string>> unsynced;
  };

  struct Failure {
    int error = 0;
    unsigned times = 0;
    std::optional<std::uint64_t> at;
  };

  std::unique_ptr<SimulatedDisk> after_power_loss(Random& random) {
    constexpr std::size_t kSector = 512;
    auto after = std::make_unique<SimulatedDisk>();
    for (const auto& [path, contents] : files_) {
      std::string bytes = contents.durable;
      for (const auto& [offset, written] : contents.unsynced) {
        const std::size_t outcome = random.below(3);
        for (std::size_t at = 0; at < written.size() && outcome > 0;) {
          const std::size_t size =
              std::min(written.size() - at, kSector - ((offset + at) % kSector));
          if (outcome == 1 || random.one_in(2)) patch(bytes, offset + at, written.substr(at, size));
          at += size;
        }
      }
      after->files_[path] = {bytes, bytes, {}};
    }
    return after;
  }

  void record_crash_point() {
    if (!crash_random_) return;
    crashes_.emplace_back(std::make_unique<SimulatedDisk>())->files_ = files_;
    crashes_.push_back(after_power_loss(*crash_random_));
  }

  static void patch(std::string& bytes, std::size_t offset, const std::string& with) {
    bytes.resize(std::max(bytes.size(), offset + with.size()));
    bytes.replace(offset, with.size(), with);
  }

  class File final : public disk::File {
   public:
    File(SimulatedDisk& disk, std::string path, Contents& contents)
        : disk_(disk), path_(std::move(path)), contents_(contents) {}

    std::int64_t transfer(disk::Direction direction, std::span<const iovec> memory,
                          std::uint64_t offset) override {
      const bool payload = path_.ends_with("payloads");
      std::unique_lock lock(disk_.mutex_);
      disk_.resumed_.wait(lock, [&] { return !payload || !disk_.stalled_[direction]; });
      if (!payload && direction == disk::Direction::kRead && offset > 0) {
        ++disk_.waiting_scans_;
        disk_.resumed_.wait(lock, [&] { return !disk_.stalls_scans_; });
        --disk_.waiting_scans_;
      }
      for (auto& [what, failure] : disk_.failures_) {
        const std::uint64_t at = failure.at.value_or(offset);
        if (failure.times == 0 || what.first != direction || !path_.ends_with(what.second) ||
            at < offset || at >= offset + memory[0].iov_len) {
          continue;
        }
        --failure.times;
        return -failure.error;
      }
      // Transfer one iovec at a time, so that callers must handle short transfers.
      auto* const bytes = static_cast<char*>(memory[0].iov_base);
      if (direction == disk::Direction::kWrite) {
        disk_.record_crash_point();
        const auto& write =
            contents_.unsynced.emplace_back(offset, std::string(bytes, memory[0].iov_len));
        patch(contents_.current, offset, write.second);
        return static_cast<std::int64_t>(memory[0].iov_len);
      }
      const std::size_t read = offset < contents_.current.size()
                                   ? contents_.current.copy(bytes, memory[0].iov_len, offset)
                                   : 0;
      if (payload && read > 0 && disk_.misreads_.exchange(false)) ++bytes[0];
      disk_.payload_bytes_read_ += payload ? read : 0;
      return static_cast<std::int64_t>(read);
    }

    bool sync() override {
      std::this_thread::sleep_for(200us);  // Exposes a reply that precedes the sync.
      const std::scoped_lock lock(disk_.mutex_);
      disk_.record_crash_point();
      for (auto& [suffix, times] : disk_.failing_syncs_) {
        if (times == 0 || !path_.ends_with(suffix)) continue;
        --times;
        contents_.unsynced.clear();
        return false;
      }
      for (const auto& [offset, written] : std::exchange(contents_.unsynced, {})) {
        patch(contents_.durable, offset, written);
      }
      contents_.durable.resize(contents_.current.size());
      return true;
    }

    std::uint64_t size() override {
      const std::scoped_lock lock(disk_.mutex_);
      return contents_.current.size();
    }

    bool resize(std::uint64_t size) override {
      const std::scoped_lock lock(disk_.mutex_);
      contents_.current.resize(size);
      contents_.durable.resize(std::min<std::size_t>(size, contents_.durable.size()));
      return true;
    }

    bool is_deleted() override { return false; }
    bool reserve(std::uint64_t /*bytes*/) override { return true; }
    void punch_hole(std::uint64_t offset, std::uint64_t bytes) override {
      if (offset + bytes <= size()) write(std::string(bytes, '\0'), offset);
    }
    bool zero(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) override { return false; }
    bool is_direct() const override { return false; }
    int descriptor() const override { return -1; }

   private:
    SimulatedDisk& disk_;
    std::string path_;
    Contents& contents_;
  };

  std::mutex mutex_;
  std::condition_variable resumed_;
  std::map<std::string, Contents> files_;
  std::map<std::pair<disk::Direction, std::string>, Failure> failures_;
  std::map<std::string, unsigned> failing_syncs_;
  std::optional<Random> crash_random_;
  std::vector<std::unique_ptr<SimulatedDisk>> crashes_;
  std::map<disk::Direction, bool> stalled_;
  bool stalls_scans_ = false;
  std::atomic<unsigned> waiting_scans_ = 0;
  std::atomic<bool> misreads_ = false;
  std::atomic<std::uint64_t> payload_bytes_read_ = 0;
};

}  // namespace tiffin::test
