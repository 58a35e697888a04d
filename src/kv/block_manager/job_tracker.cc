#include "tiffin/job_tracker.h"

#include <algorithm>

#include "util/errors.h"

namespace tiffin::kv {
namespace {

template <class T>
void sort_and_deduplicate(std::vector<T>& items) {
  std::ranges::sort(items);
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

void remove_from_index(std::unordered_map<std::uint64_t, std::vector<JobId>>& index,
                       std::uint64_t key, JobId id) {
  const auto entry = index.find(key);
  std::erase(entry->second, id);
  if (entry->second.empty()) index.erase(entry);
}

}  // namespace

Result<JobId> JobTracker::start(Owner owner, Access access, std::span<const Page> pages,
                                std::uint32_t ranks) {
  if (ranks == 0 || ranks > kMaxRanks) {
    return invalid("the job has {} ranks; give 1 to {}", ranks, kMaxRanks);
  }
  if (jobs_.size() >= kMaxTrackedJobs) {
    return fail(Code::kUnavailable, "{} jobs are in flight; finish some first", kMaxTrackedJobs);
  }
  for (const JobId other : jobs_using(pages)) {
    if (access == Access::kWrite || jobs_.at(other).access == Access::kWrite) {
      return invalid(
          "job {} is using one of these pages, and one of the two writes; finish it first",
          static_cast<std::uint64_t>(other));
    }
  }
  const JobId id{++started_};
  Entry& entry = jobs_[id];
  entry.outcome.owner = owner;
  entry.outcome.pages.assign(pages.begin(), pages.end());
  entry.access = access;
  entry.finished.resize(ranks);
  sort_and_deduplicate(entry.outcome.pages);
  for (const Page page : entry.outcome.pages) jobs_of_page_[page].push_back(id);
  jobs_of_owner_[owner].push_back(id);
  return id;
}

Result<std::optional<JobTracker::Ended>> JobTracker::finish(JobId id, std::uint32_t rank, bool ok) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return std::nullopt;
  Entry& entry = found->second;
  if (rank >= entry.finished.size()) {
    return invalid("the job has ranks 0 to {}, and no rank {}", entry.finished.size() - 1, rank);
  }
  entry.finished[rank] = true;
  entry.outcome.ok = entry.outcome.ok && ok;
  if (std::ranges::count(entry.finished, false) > 0) return std::nullopt;

  for (const Page page : entry.outcome.pages) remove_from_index(jobs_of_page_, page, id);
  remove_from_index(jobs_of_owner_, entry.outcome.owner, id);
  return std::move(jobs_.extract(found).mapped().outcome);
}

std::vector<JobId> JobTracker::abandon(Owner owner) {
  std::vector<JobId> ids = jobs_of(owner);
  for (const JobId id : ids) jobs_.at(id).outcome.abandoned = true;
  return ids;
}

std::vector<JobId> JobTracker::jobs_using(std::span<const Page> pages) const {
  std::vector<JobId> ids;
  for (const Page page : pages) {
    const auto users = jobs_of_page_.find(page);
    if (users != jobs_of_page_.end()) {
      ids.insert(ids.end(), users->second.begin(), users->second.end());
    }
  }
  sort_and_deduplicate(ids);
  return ids;
}

std::vector<JobId> JobTracker::jobs_of(Owner owner) const {
  const auto owned = jobs_of_owner_.find(owner);
  return owned != jobs_of_owner_.end() ? owned->second : std::vector<JobId>();
}

}  // namespace tiffin::kv
