// Tests the small utilities, and how a node sizes itself to the available memory.
#include <fstream>
#include <latch>

#include "server/node/sizing.h"
#include "storage/memory/headroom.h"
#include "storage/store/store.h"
#include "support.h"
#include "util/errors.h"
#include "util/log.h"
#include "util/thread_pool.h"

namespace tiffin::test {
namespace {

TEST(Sizes, ParsesNumbersWithUnits) {
  EXPECT_EQ(must(parse_size("4096")), 4096);
  EXPECT_EQ(must(parse_size("4GiB")), 4 * kGiB);
  EXPECT_EQ(must(parse_size(" 1.5 g\r\n")), 1536 * kMiB);
  EXPECT_EQ(must(parse_size("512Mi")), 512 * kMiB);
  EXPECT_EQ(must(parse_size("2GB")), 2'000'000'000);
}

TEST(Sizes, RejectsMalformedText) {
  for (const char* text :
       {"", "GiB", "-1", "4 gigs", "1,5GiB", "nan", "inf", "1e3", "99999999PiB"}) {
    EXPECT_THAT(message_of(parse_size(text)), HasSubstr("is not a size")) << text;
  }
}

TEST(Printable, KeepsTextAndEscapesTheRest) {
  EXPECT_EQ(printable("caf\xc3\xa9 {}"), "caf\xc3\xa9 {}");
  EXPECT_EQ(printable("a\n\x1b[0m\\"), R"(a\x0a\x1b[0m\x5c)");
  EXPECT_EQ(printable("\xff\xc2\x9b\xed\xa0\x80\xe2\x82"), R"(\xff\xc2\x9b\xed\xa0\x80\xe2\x82)");
}

TEST(LogThrottle, AllowsOneMessageInEachInterval) {
  LogThrottle throttle(10s);
  EXPECT_TRUE(throttle.allow(Time()));
  EXPECT_FALSE(throttle.allow(Time(9s)));
  EXPECT_TRUE(throttle.allow(Time(10s)));
}

TEST(ThreadPool, StartsATaskAtOnceWhileEveryThreadHelpsOtherWork) {
  static auto* const pool = new ThreadPool;
  std::latch all_joined(3);
  std::atomic<bool> task_ran = false;
  const std::thread::id caller = std::this_thread::get_id();
  const auto work = [&] {
    all_joined.arrive_and_wait();
    if (std::this_thread::get_id() == caller) must(pool->run([&] { task_ran = true; }, 1s));
    EXPECT_TRUE(eventually([&] { return task_ran.load(); }));
  };
  pool->run_with_helpers(2, work, work);
}

class Headroom : public ::testing::Test {
 protected:
  Headroom() { write("/proc/meminfo", "MemTotal: 67108864 kB\nMemAvailable: 33554432 kB\n"); }

  void write(const std::string& path, const std::string& text) const {
    const std::filesystem::path file = root_.path() + path;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << text;
  }

  memory::Headroom measure() const { return memory::measure_headroom(root_.path()); }
  bool has_other_limit(pid_t pid) const {
    return memory::has_other_memory_limit(pid, root_.path());
  }

 private:
  TemporaryFolder root_;
};

TEST_F(Headroom, IsTheHostsWithoutACgroupLimit) {
  write("/proc/self/cgroup", "0::/pod\n");
  write("/sys/fs/cgroup/pod/memory.max", "max\n");
  EXPECT_EQ(measure().bytes, 32 * kGiB);
}

TEST_F(Headroom, AClientHasAnotherLimitOnlyInALimitedCgroupThatTheNodeIsNotIn) {
  write("/proc/self/cgroup", "0::/pod/node\n");
  write("/sys/fs/cgroup/pod/memory.max", "4294967296\n");
  write("/sys/fs/cgroup/pod/tool/memory.max", "max\n");
  write("/sys/fs/cgroup/other/memory.max", "4294967296\n");
  write("/proc/1/cgroup", "0::/pod/tool\n");
  write("/proc/2/cgroup", "0::/other/engine\n");
  EXPECT_FALSE(has_other_limit(1));
  EXPECT_TRUE(has_other_limit(2));
  EXPECT_TRUE(has_other_limit(0));
}

TEST_F(Headroom, IsThatOfTheTightestAncestorLessWhatCannotBeReclaimed) {
  write("/proc/self/cgroup", "0::/pod/engine\n");
  write("/sys/fs/cgroup/pod/engine/memory.max", "8589934592\n");
  write("/sys/fs/cgroup/pod/memory.max", "4294967296\n");
  write("/sys/fs/cgroup/pod/memory.current", "3221225472\n");
  write("/sys/fs/cgroup/pod/memory.stat", "anon 2147483648\ninactive_file 1073741824\n");
  EXPECT_EQ(measure().bytes, 2 * kGiB);

  const auto refused = node::choose_max_objects({.memory_bytes = 3 * kGiB}, measure());
  EXPECT_THAT(message_of(refused), HasSubstr("cgroup limit of 4 GiB"));
  EXPECT_THAT(message_of(refused), HasSubstr("pod/memory.max"));
  EXPECT_THAT(message_of(refused), HasSubstr("raise the container's memory limit"));
}

TEST_F(Headroom, FindsAVersion1LimitAtTheMountsRoot) {
  write("/proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n");
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "1073741824\n");
  EXPECT_EQ(measure().bytes, kGiB);
}

TEST(Sizing, AFullIndexFitsBesideTheArena) {
  const memory::Headroom headroom{1200 * kMiB, "", ""};
  const std::uint64_t objects = must(node::choose_max_objects({.memory_bytes = kGiB}, headroom));
  EXPECT_GT(objects, 100'000);
  EXPECT_LT(kGiB + (objects * store::kMaxMetadataBytesPerObject), headroom.bytes);
  EXPECT_THAT(message_of(node::choose_max_objects({.memory_bytes = kGiB, .max_objects = 1'000'000},
                                                  headroom)),
              HasSubstr("fewer objects"));
}

}  // namespace
}  // namespace tiffin::test
