// Makes the changes to a drive's records, in order and on a thread of its own, and syncs the drive.
//
// If a change that takes something back cannot be made durable, it destroys the records: the only
// other outcome would be a removed value that returns.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/fd.h"
#include "disk/file.h"

namespace tiffin::disk {

enum class Health : std::uint8_t {
  kSound,
  kAbandoned,  // Its records are gone, so nothing on it outlives this run.
  kUnsafe,     // They could not even be destroyed.
};

class Scribe {
 public:
  Scribe(File& records, File& payloads, const Bell& done)
      : records_(records), payloads_(payloads), done_(done) {}
  Scribe(const Scribe&) = delete;
  Scribe& operator=(const Scribe&) = delete;
  ~Scribe();
  Status start();

  // For the node's thread. Changes collect until send().
  void write(std::uint64_t offset, std::string_view bytes);
  void erase(std::uint64_t offset, std::size_t bytes);
  // With a ticket above 0, also syncs. synced() then reaches it, and the bell rings.
  void send(std::uint64_t ticket = 0);
  bool has_unsynced_changes() const { return unsynced_; }

  // While it is idle: the records' file has been resized on purpose.
  void accept_size();

  std::uint64_t synced() const { return synced_; }
  Health health() const { return health_; }
  // Writes and syncs that failed. Each may have cost objects their durability.
  std::uint64_t errors() const { return errors_; }
  std::uint64_t written_bytes() const { return written_bytes_; }

 private:
  struct Change {
    std::uint64_t offset;
    std::string bytes;
    bool erases;
  };

  void add(std::uint64_t offset, std::string_view bytes, bool erases);
  void run();
  void apply(const std::vector<Change>& changes, bool sync);
  void abandon();

  File& records_;
  File& payloads_;
  const Bell& done_;
  std::vector<Change> collected_;
  bool unsynced_ = false;

  std::mutex mutex_;  // Guards the next three.
  std::vector<Change> sent_;
  std::uint64_t wanted_ticket_ = 0;
  bool stopping_ = false;
  std::condition_variable changed_;

  std::vector<std::uint64_t> dirty_pages_;  // The thread's own.
  std::atomic<std::uint64_t> written_end_ = 0;
  std::atomic<std::uint64_t> synced_ = 0;
  std::atomic<Health> health_ = Health::kSound;
  std::atomic<std::uint64_t> errors_ = 0;
  std::atomic<std::uint64_t> written_bytes_ = 0;
  std::thread thread_;
};

}  // namespace tiffin::disk
