// Tracks the pages that transfers in flight are using, so that an engine does not reuse them early.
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

// Records jobs but does not run them, so they may run in other processes. Not thread-safe. No call
// blocks or keeps a reference to its arguments.
class JobTracker {
 public:
  using Owner = std::uint64_t;  // Identifies whoever a job is for, such as a request.
  using Page = std::uint64_t;   // Any number that uniquely identifies a page of the engine.

  enum class Access : std::uint8_t {
    kRead,   // A save. Any number of saves may share a page.
    kWrite,  // A load, which needs exclusive access to its pages.
  };

  // The result of a job that all ranks have finished.
  struct Ended {
    Owner owner = 0;
    std::vector<Page> pages;  // Distinct, in ascending order.
    bool ok = true;           // Whether the job succeeded on every rank.
    bool abandoned = false;
  };

  // Records a job, which uses `pages` until all of its `ranks` have finished it. A page may be
  // listed several times, as happens for groups that share page numbers, and counts once. Fails
  // with kInvalidArgument if another job uses one of the pages and either job writes, and with
  // kUnavailable if kMaxTrackedJobs are in flight.
  Result<JobId> start(Owner owner, Access access, std::span<const Page> pages,
                      std::uint32_t ranks = 1);
  // Records that `rank` has finished the job. Returns the result when the last rank reports, and
  // nullopt before and after that. Repeated reports count once. Fails with kInvalidArgument if the
  // job has no such rank.
  Result<std::optional<Ended>> finish(JobId id, std::uint32_t rank = 0, bool ok = true);
  // Marks the owner's jobs as abandoned, after a preemption or an abort, and returns them. Their
  // pages stay in use until the jobs are finished.
  std::vector<JobId> abandon(Owner owner);

  // Returns the jobs that must end before these pages are written or freed, oldest first.
  std::vector<JobId> jobs_using(std::span<const Page> pages) const;
  std::vector<JobId> jobs_of(Owner owner) const;
  std::size_t jobs() const { return jobs_.size(); }
  std::size_t held_pages() const { return jobs_of_page_.size(); }

 private:
  struct Entry {
    Ended outcome;
    Access access = Access::kRead;
    std::vector<bool> finished;  // Indexed by rank.
  };

  std::unordered_map<JobId, Entry> jobs_;
  std::unordered_map<Page, std::vector<JobId>> jobs_of_page_;
  std::unordered_map<Owner, std::vector<JobId>> jobs_of_owner_;
  std::uint64_t started_ = 0;
};

}  // namespace tiffin::kv
