// Tests the CPU's copy and hash kernels, and the conversion of strided tensors to regions.
#include <atomic>
#include <mutex>
#include <set>

#include "support.h"
#include "util/kernels/copy.h"
#include "util/kernels/hash.h"
#include "util/kernels/non_temporal.h"
#include "util/kernels/strided.h"

namespace tiffin::test {
namespace {

constexpr auto kAlwaysContinue = [] { return true; };

std::byte* bytes_of(std::string& text) { return reinterpret_cast<std::byte*>(text.data()); }

class EachInstructionSet : public ::testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override { ASSERT_TRUE(kernels::use_instruction_set(GetParam())); }
  void TearDown() override { kernels::use_instruction_set(kernels::instruction_sets().front()); }
};

TEST_P(EachInstructionSet, CopiesAtEveryAlignmentWithoutOverrun) {
  std::string source = pattern(2048, 1);
  for (std::size_t shift = 0; shift < 64; ++shift) {
    for (const std::size_t size : {0UL, 1UL, 63UL, 64UL, 65UL, 255UL, 256UL, 700UL, 1024UL}) {
      std::string target(2048, '-');
      const std::size_t from = shift * 7 % 64;
      const std::string expected = std::string(target).replace(shift, size, source, from, size);
      const kernels::Copy copy{bytes_of(target) + shift, bytes_of(source) + from, size, 1, 0, 0};
      ASSERT_EQ(kernels::copy_non_temporal({&copy, 1}), 1);
      kernels::fence_non_temporal();
      ASSERT_EQ(target, expected) << "shift " << shift << ", size " << size;
    }
  }
}

TEST_P(EachInstructionSet, CopiesPagesOfOneShapeInTurns) {
  constexpr std::size_t kPages = 11;
  constexpr std::size_t kPageBytes = 8 * kKiB;
  std::string source = pattern(kPages * kPageBytes, 1);
  for (const std::size_t shift : {0UL, 16UL}) {
    for (const auto& [run, runs] : {std::pair(256UL, 3UL), {576, 4}, {600, 2}, {4160, 1}}) {
      std::string target((kPages + 1) * kPageBytes, '-');
      std::string expected = target;
      const std::size_t start = (-reinterpret_cast<std::uintptr_t>(target.data()) % 64) + shift;
      kernels::CopyPlan plan;
      for (std::size_t page = 0; page < kPages; ++page) {
        const std::size_t to = start + (page * 7 % kPages * kPageBytes);
        const Target rows{bytes_of(target) + to, run, runs, 1024};
        plan.scatter({bytes_of(source) + (page * kPageBytes), rows.size()}, {&rows, 1});
        for (std::size_t row = 0; row < runs; ++row)
          expected.replace(to + (row * 1024), run, source, (page * kPageBytes) + (row * run), run);
      }
      ASSERT_TRUE(plan.run(1, kAlwaysContinue));
      ASSERT_TRUE(target == expected) << "shift " << shift << ", runs of " << run;
    }
  }
}

TEST_P(EachInstructionSet, GathersAndScattersStridedPiecesOnSeveralThreads) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    std::string memory = pattern(8 * kMiB, seed);
    std::string restored(memory.size(), '-');
    std::string expected_restored = restored;
    std::string expected_joined;
    std::vector<Source> sources;
    std::vector<Target> targets;
    for (std::size_t at = random.below(64); at < 6 * kMiB;) {
      const std::size_t run = 1 + random.below(std::size_t{1} << random.below(20));
      const std::size_t stride = run + random.below(100);
      const std::size_t runs = 1 + random.below(1 + (kMiB / stride));
      sources.push_back({bytes_of(memory) + at, run, runs, static_cast<std::ptrdiff_t>(stride)});
      targets.push_back({bytes_of(restored) + at, run, runs, static_cast<std::ptrdiff_t>(stride)});
      for (std::size_t done = 0; done < runs; ++done, at += stride) {
        expected_joined.append(memory, at, run);
        expected_restored.replace(at, run, memory, at, run);
      }
    }
    std::string joined(expected_joined.size(), '-');
    kernels::CopyPlan gather;
    gather.gather(bytes_of(joined), sources);
    ASSERT_TRUE(gather.run(4, kAlwaysContinue));
    ASSERT_TRUE(joined == expected_joined) << "seed " << seed;

    kernels::CopyPlan scatter;
    scatter.scatter({bytes_of(joined), joined.size()}, targets);
    ASSERT_TRUE(scatter.run(4, kAlwaysContinue));
    ASSERT_TRUE(restored == expected_restored) << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, EachInstructionSet,
                         ::testing::ValuesIn(kernels::instruction_sets()),
                         [](const auto& each) { return std::string(each.param); });

TEST(Kernels, DispatchChoosesTheWidestVectors) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) {
    EXPECT_TRUE(kernels::instruction_set().starts_with("avx512"));
  } else if (__builtin_cpu_supports("avx2")) {
    EXPECT_EQ(kernels::instruction_set(), "avx2");
  }
#elif defined(__aarch64__)
  EXPECT_EQ(kernels::instruction_set(), "neon");
#endif
  EXPECT_EQ(kernels::instruction_sets().back(), "scalar");
}

// The checksums are stored on disk, so their values must never change.
TEST(Kernels, TheHashIsXxh3WhetherWholeOrInPieces) {
  const std::string text(5000, 'x');
  const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
  EXPECT_EQ(kernels::hash(bytes, 0), 0x8d8567cbc9ee3d90U);
  EXPECT_EQ(kernels::hash(bytes, 7), 0x2f0ac8b060217e69U);
  kernels::RunningHash running;
  running.add(bytes.first(1234));
  running.add(bytes.subspan(1234));
  EXPECT_EQ(running.value(), kernels::hash(bytes, 0));
}

TEST(Kernels, AScatterEndsInsideARun) {
  std::string source = "abcdefg";
  std::string target(12, '-');
  const Target rows{bytes_of(target), 3, 3, 4};
  kernels::CopyPlan plan;
  plan.scatter({bytes_of(source), source.size()}, {&rows, 1});
  plan.run_on_caller();
  EXPECT_EQ(target, "abc-def-g---");
}

TEST(Kernels, ALargePlanUsesHelpersAndStopsWhenAsked) {
  std::string source(32 * kMiB, 'x');
  std::string target(source.size(), '-');
  const Source whole = source_of(source);
  kernels::CopyPlan plan;
  plan.gather(bytes_of(target), {&whole, 1});

  std::mutex mutex;
  std::set<std::thread::id> threads;
  const auto seen = [&] {
    const std::scoped_lock lock(mutex);
    threads.insert(std::this_thread::get_id());
    return threads.size() == 3;
  };
  std::atomic<int> slices = 0;
  EXPECT_FALSE(plan.run(3, [&] { return eventually(seen) && ++slices < 8; }));
  EXPECT_EQ(threads.size(), 3);
  EXPECT_NE(target.find('x'), std::string::npos);
  EXPECT_EQ(target.back(), '-');
}

TEST(StridedShape, ListsTheElementsInRowMajorOrder) {
  std::string memory = pattern(64 * kKiB, 0);
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    Random random(seed);
    const std::size_t element = std::size_t{1} << random.below(3);
    std::vector<Axis> axes(random.below(5));
    auto dense = static_cast<std::ptrdiff_t>(element);
    for (std::size_t axis = axes.size(); axis-- > 0;) {
      axes[axis] = {1 + random.below(4),
                    random.one_in(2) ? dense : static_cast<std::ptrdiff_t>(random.below(80)) - 40};
      dense = axes[axis].stride * static_cast<std::ptrdiff_t>(axes[axis].length);
    }
    std::string expected;
    const std::function<void(std::size_t, std::ptrdiff_t)> walk = [&](auto axis, auto at) {
      if (axis == axes.size()) expected.append(memory, static_cast<std::size_t>(at), element);
      for (std::size_t step = 0; axis < axes.size() && step < axes[axis].length; ++step) {
        walk(axis + 1, at + (static_cast<std::ptrdiff_t>(step) * axes[axis].stride));
      }
    };
    walk(0, 32 * kKiB);

    std::vector<Source> regions;
    kernels::StridedShape(axes, element)
        .append_regions<const std::byte>(bytes_of(memory) + (32 * kKiB), regions);
    std::string joined(expected.size(), '-');
    kernels::CopyPlan plan;
    plan.gather(bytes_of(joined), regions);
    plan.run_on_caller();
    ASSERT_EQ(joined, expected) << "seed " << seed;
  }
}

TEST(StridedShape, DistinguishesBroadcastsFromTransposes) {
  EXPECT_TRUE(kernels::may_overlap(std::vector<Axis>{{3, 0}, {4, 4}}, 4));
  EXPECT_TRUE(kernels::may_overlap(std::vector<Axis>{{3, 8}, {4, 4}}, 4));
  EXPECT_FALSE(kernels::may_overlap(std::vector<Axis>{{4, 4}, {1, 0}, {3, -16}}, 4));
}

}  // namespace
}  // namespace tiffin::test
