// Which pages the transfers in flight are using, so that none is reused under them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "tiffin/result.h"

namespace tiffin::kv {

enum class JobId : std::uint64_t {};

inline constexpr std::size_t kMaxTrackedJobs = std::size_t{1} << 20;
inline constexpr std::uint32_t kMaxRanks = 1U << 16;

// It only keeps the books: the jobs may run in other processes. For one thread at a time.
class JobTracker {
 public:
  using Owner = std::uint64_t;  // Such as a request.
  using Page = std::uint64_t;   // Any number that tells the engine's pages apart.

  enum class Access : std::uint8_t {
    kRead,   // A save. Any number may share a page.
    kWrite,  // A load. It has its pages to itself.
  };

  struct Ended {
    Owner owner = 0;
    std::vector<Page> pages;  // Each once, in ascending order.
    bool ok = true;           // On every rank.
    bool abandoned = false;
  };

  // A page may be named several times, as by groups in lockstep; it is held once. The job lasts
  // until each of `ranks` has finished it. Fails if another job's access conflicts.
  Result<JobId> start(Owner owner, Access access, std::span<const Page> pages,
                      std::uint32_t ranks = 1);
  // Gives the job at its last rank's report, and nothing before or after that. Repeated reports
  // count once.
  Result<std::optional<Ended>> finish(JobId id, std::uint32_t rank = 0, bool ok = true);
  // For a preemption or an abort: marks the owner's jobs, and returns them. Their pages stay held
  // until they are finished.
  std::vector<JobId> abandon(Owner owner);

  // What must end before these pages are written or freed. Each job once, the oldest first.
  std::vector<JobId> jobs_using(std::span<const Page> pages) const;
  std::vector<JobId> jobs_of(Owner owner) const;
  std::size_t jobs() const { return jobs_.size(); }
  std::size_t held_pages() const { return jobs_of_page_.size(); }

 private:
  struct Entry {
    Ended outcome;
    Access access = Access::kRead;
    std::vector<bool> finished;  // For each rank.
  };

  std::unordered_map<JobId, Entry> jobs_;
  std::unordered_map<Page, std::vector<JobId>> jobs_of_page_;
  std::unordered_map<Owner, std::vector<JobId>> jobs_of_owner_;
  std::uint64_t started_ = 0;
};

}  // namespace tiffin::kv
