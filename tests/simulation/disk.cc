#include "disk.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace tiffin::simulation {

class SimulatedDrive::File final : public disk::File {
 public:
  File(SimulatedDrive& drive, Contents& contents)
      : drive_(drive), scheduler_(drive.scheduler_), contents_(contents) {}

  // Transfers one iovec at a time, so that callers must handle short transfers.
  std::int64_t transfer(disk::Direction direction, std::span<const iovec> memory,
                        std::uint64_t offset) override {
    if (direction == disk::Direction::kRead && offset > 0 &&
        scheduler_.now() < drive_.scan_stalls_until)
      scheduler_.sleep_until(drive_.scan_stalls_until);
    if (!perform_io()) return -EIO;
    auto* const bytes = static_cast<char*>(memory[0].iov_base);
    std::uint64_t size = memory[0].iov_len;
    if (direction == disk::Direction::kWrite) {
      if (scheduler_.now() < drive_.is_full_until) return -ENOSPC;
      for_each_part(offset, size, [&](std::uint64_t page, std::size_t at, std::size_t length) {
        std::memcpy(&modify(page)[at], bytes + ((page * kPageSize) + at - offset), length);
      });
      contents_.size = std::max(contents_.size, offset + size);
      return static_cast<std::int64_t>(size);
    }
    size = std::min(size, contents_.size - std::min(contents_.size, offset));
    std::memset(bytes, 0, size);
    for_each_part(offset, size, [&](std::uint64_t page, std::size_t at, std::size_t length) {
      if (const auto stored = contents_.current.find(page); stored != contents_.current.end())
        std::memcpy(bytes + ((page * kPageSize) + at - offset), &stored->second[at], length);
    });
    return static_cast<std::int64_t>(size);
  }

  bool sync() override {
    const bool has_synced = perform_io();
    if (has_synced) {
      contents_.durable_size = contents_.size;
    } else {
      contents_.abandoned.merge(contents_.dirty);
    }
    contents_.dirty.clear();
    // The process may also die after the sync, before it learns the result.
    SimulatedThread::current().process().step();
    return has_synced;
  }

  std::uint64_t size() override { return contents_.size; }

  bool resize(std::uint64_t size) override {
    if (size < contents_.size) punch_hole(size, contents_.size - size);
    contents_.size = size;
    return true;
  }

  void punch_hole(std::uint64_t offset, std::uint64_t bytes) override {
    for_each_part(offset, bytes, [&](std::uint64_t page, std::size_t at, std::size_t length) {
      if (contents_.current.contains(page)) std::memset(&modify(page)[at], 0, length);
    });
  }

  bool zero(std::uint64_t offset, std::uint64_t bytes) override {
    if (!perform_io()) return false;
    punch_hole(offset, bytes);
    return true;
  }

  bool is_deleted() override { return false; }
  bool reserve(std::uint64_t /*bytes*/) override {
    return scheduler_.now() >= drive_.is_full_until;
  }
  bool is_direct() const override { return false; }
  int descriptor() const override { return -1; }

 private:
  // Waits for the drive, and returns whether the operation succeeds.
  bool perform_io() {
    SimulatedThread::current().process().step();
    scheduler_.sleep_until(std::max(scheduler_.now(), drive_.stalls_until) +
                           scheduler_.random.between(10us, drive_.max_latency));
    return scheduler_.now() >= drive_.fails_until || !scheduler_.random.one_in(drive_.failure_odds);
  }

  Page& modify(std::uint64_t page) {
    Page& current = contents_.current[page];
    contents_.dirty.insert(contents_.abandoned.extract(page));
    contents_.dirty.try_emplace(page, current);
    return current;
  }

  // Calls visit(page, offset in the page, length) for each page of the range.
  template <class Visit>
  static void for_each_part(std::uint64_t offset, std::uint64_t bytes, Visit visit) {
    for (const std::uint64_t end = offset + bytes; offset < end;) {
      const std::size_t length = std::min(end - offset, kPageSize - (offset % kPageSize));
      visit(offset / kPageSize, offset % kPageSize, length);
      offset += length;
    }
  }

  SimulatedDrive& drive_;
  Scheduler& scheduler_;
  Contents& contents_;
};

Result<std::unique_ptr<disk::File>> SimulatedDrive::open(const std::string& path,
                                                         disk::OpenMode mode) {
  if (mode == disk::OpenMode::kExisting && !files_.contains(path)) return nullptr;
  return std::make_unique<File>(*this, files_[path]);
}

void SimulatedDrive::lose_power() {
  constexpr std::size_t kSectorSize = 512;
  Random& random = scheduler_.random;
  const bool loses_all = random.one_in(3);
  for (auto& [path, contents] : files_) {
    for (const auto& [page, durable] : std::exchange(contents.abandoned, {}))
      contents.current[page] = durable;
    for (const auto& [page, durable] : std::exchange(contents.dirty, {})) {
      const bool is_torn = !loses_all && random.one_in(3);
      const bool is_lost = loses_all || random.one_in(2);
      for (std::size_t at = 0; at < kPageSize; at += kSectorSize) {
        if (is_torn ? random.one_in(2) : is_lost)
          std::memcpy(&contents.current[page][at], &durable[at], kSectorSize);
      }
    }
    if (loses_all) contents.size = std::min(contents.size, contents.durable_size);
    contents.durable_size = contents.size;
  }
}

}  // namespace tiffin::simulation
