// Tests how JobTracker shares and releases pages.
#include "tiffin/job_tracker.h"

#include "support.h"

namespace tiffin::test {
namespace {

using kv::JobTracker;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Pages = std::vector<JobTracker::Page>;

constexpr auto kRead = JobTracker::Access::kRead;
constexpr auto kWrite = JobTracker::Access::kWrite;

TEST(JobTracker, APageListedTwiceIsCountedAndReleasedOnce) {
  JobTracker tracker;
  const kv::JobId job = must(tracker.start(1, kRead, Pages{5, 6, 5, 6}));
  EXPECT_EQ(tracker.held_pages(), 2);
  EXPECT_THAT(tracker.jobs_using(Pages{5, 6, 5}), ElementsAre(job));
  EXPECT_THAT(must(tracker.finish(job)).value().pages, ElementsAre(5, 6));
  EXPECT_FALSE(must(tracker.finish(job)));
  EXPECT_EQ(tracker.held_pages() + tracker.jobs(), 0);
}

TEST(JobTracker, SavesSharePagesAndLoadsAreExclusive) {
  JobTracker tracker;
  const kv::JobId first = must(tracker.start(1, kRead, Pages{1, 2}));
  const kv::JobId second = must(tracker.start(2, kRead, Pages{2, 3}));
  must(tracker.finish(first));
  EXPECT_THAT(message_of(tracker.start(3, kWrite, Pages{1, 2})), HasSubstr("job 2 is using"));
  EXPECT_THAT(tracker.jobs_using(Pages{1}), IsEmpty());
  must(tracker.finish(second));
  must(tracker.start(3, kWrite, Pages{1, 2}));
  EXPECT_THAT(message_of(tracker.start(4, kRead, Pages{2})), HasSubstr("job 3 is using"));
}

TEST(JobTracker, AnAbandonedJobHoldsItsPagesUntilEveryRankHasEnded) {
  JobTracker tracker;
  const kv::JobId job = must(tracker.start(7, kWrite, Pages{1}, 2));
  EXPECT_THAT(tracker.abandon(7), ElementsAre(job));
  EXPECT_FALSE(must(tracker.finish(job, 1, false)));
  EXPECT_FALSE(must(tracker.finish(job, 1)));
  EXPECT_THAT(message_of(tracker.finish(job, 2)), HasSubstr("no rank 2"));
  EXPECT_THAT(tracker.jobs_using(Pages{1}), ElementsAre(job));
  const JobTracker::Ended ended = must(tracker.finish(job, 0)).value();
  EXPECT_EQ(std::tuple(ended.owner, ended.ok, ended.abandoned), std::tuple(7, false, true));
  EXPECT_THAT(tracker.jobs_of(7), IsEmpty());
}

}  // namespace
}  // namespace tiffin::test
