// The GPU paths, with the CUDA module's own source running on a fake runtime.
#include <dlfcn.h>

#include "disk_rig.h"
#include "documents_rig.h"
#include "fake_cuda/controls.h"
#include "gpu/device.h"
#include "kernels/hash.h"
#include "toy_engine.h"

namespace tiffin::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

FakeCuda& load_fake() {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs yet.
  ::setenv("TIFFIN_CUDA_MODULE", TIFFIN_FAKE_CUDA, 1);
  ::setenv("TIFFIN_CUFILE_LIBRARY", TIFFIN_FAKE_CUDA, 1);
  // NOLINTEND(concurrency-mt-unsafe)
  void* const module = ::dlopen(TIFFIN_FAKE_CUDA, RTLD_NOW);
  return *reinterpret_cast<decltype(&tiffin_fake_cuda)>(::dlsym(module, "tiffin_fake_cuda"))();
}

// Three layers of pages of 8 KiB, each in two runs.
struct GpuCache {
  static constexpr std::size_t kPages = 8;
  static constexpr std::size_t kRunBytes = 4 * kKiB;
  static constexpr std::size_t kLayerBytes = 2 * kPages * kRunBytes;

  static kv::Layout layout() {
    return must(kv::Layout::create("toy", "", {{"kv", {0, 1, 2}, "uint8", 4, {2, kRunBytes}}}));
  }

  explicit GpuCache(std::string bytes = std::string(3 * kLayerBytes, '-'))
      : memory(std::move(bytes)), pages(must(kv::Pages::create(layout(), {describe()}))) {}

  kv::GroupPages describe() {
    kv::GroupPages group;
    for (std::size_t layer = 0; layer < 3; ++layer) {
      group.tensors.push_back({reinterpret_cast<std::byte*>(&memory[layer * kLayerBytes]),
                               1,
                               {{kPages, kRunBytes}, {2, kPages * kRunBytes}, {kRunBytes, 1}},
                               true,
                               kSoundGpu});
    }
    return group;
  }

  std::string memory;
  kv::Pages pages;
};

class GpuPath : public ::testing::Test {
 protected:
  GpuPath() { fake.launches = fake.batches = fake.file_bytes = 0; }
  ~GpuPath() override {
    fake.busy_stream = fake.refuses_files = 0;
    fake.launches_allowed = UINT64_MAX;
  }

  // All its blocks are then on disk only.
  Client save_to_disk(DiskRig& rig) const {
    must(kv::save(rig.client(), prompt, source.pages, all));
    rig.restart();
    return must(Client::connect(rig->node.address(), {.timeout = 60s, .gpu_direct = true}));
  }

  FakeCuda& fake = load_fake();
  Gpu gpu = must(Gpu::open(kSoundGpu));
  kv::Prompt prompt = must(kv::Prompt::create(GpuCache::layout(), count_from(0, 32)));
  kv::Transfer all{{count_from(0, 8)}};
  GpuCache source{pattern(3 * GpuCache::kLayerBytes, 1)};
  GpuCache target;
};

TEST_F(GpuPath, ADeviceThatFailsItsCheckIsRefusedWithTheReason) {
  EXPECT_THAT(message_of(Gpu::open(kLossyGpu)), HasSubstr("changed bytes in a test"));
  EXPECT_THAT(message_of(Gpu::open(kAbsentGpu)), HasSubstr("invalid device ordinal"));
  EXPECT_EQ(fake.pinned_bytes, 0);
}

TEST_F(GpuPath, ARequestTakesOneLaunchEachWayAndTheArenaIsPinnedOnce) {
  {
    const Rig rig;
    EXPECT_EQ(must(kv::save(rig.client, prompt, source.pages, all)), 32);
    EXPECT_EQ(must(kv::load(rig.client, prompt, target.pages, all)), 32);
    EXPECT_EQ(target.memory, source.memory);
    EXPECT_EQ(fake.launches, 2);
    EXPECT_GE(fake.pinned_bytes, kMiB);
    EXPECT_LE(fake.pinned_bytes, 2 * kMiB);
  }
  EXPECT_EQ(fake.pinned_bytes, 0);
  must(target.pages.copy(0, 1, 7));
  EXPECT_EQ(target.memory.substr(7 * GpuCache::kRunBytes, 4096), source.memory.substr(4096, 4096));
}

TEST_F(GpuPath, TheKernelCopiesAnyShapeAsTheCpuDoes) {
  Random random(1);
  const std::string from = pattern(kMiB, 2);
  for (unsigned round = 0; round < 300; ++round) {
    const std::size_t unit = std::size_t{1} << random.below(5);
    const std::size_t run = unit * (1 + random.below(random.one_in(10) ? 3000 : 40));
    const std::size_t runs = 1 + random.below(8);
    const auto stride =
        static_cast<std::ptrdiff_t>(run + (unit * random.below(3))) * (random.one_in(4) ? -1 : 1);
    const std::size_t start = (kMiB / 2) + (unit * random.below(9));
    std::array<std::string, 2> results{std::string(kMiB, '-'), std::string(kMiB, '-')};
    std::array<kernels::CopyPlan, 2> plans;
    for (std::size_t at = 0; at < 2; ++at) {
      const Target piece{reinterpret_cast<std::byte*>(&results[at][start]), run, runs, stride};
      plans[at].scatter(std::as_bytes(std::span(from)), {&piece, 1});
    }
    plans[0].run_here();
    must(gpu.device().run(plans[1], gpu::Method::kKernel));
    ASSERT_TRUE(results[0] == results[1]) << round;
  }
}

TEST_F(GpuPath, ItsChecksumIsTheDisksAtEveryLength) {
  const std::string bytes = pattern(5000, 3);
  std::vector<std::span<const std::byte>> values;
  for (std::size_t size = 241; size <= bytes.size(); ++size)
    values.push_back(std::as_bytes(std::span(bytes)).first(size));
  const std::vector<std::uint64_t> sums = must(gpu.device().checksums(values));
  for (std::size_t at = 0; at < values.size(); ++at)
    ASSERT_EQ(sums[at], kernels::hash(values[at], 0)) << values[at].size();
}

TEST_F(GpuPath, LargeValuesTakeTheCopyEnginesOrElseTheKernel) {
  const Rig rig;
  const std::string value = pattern(600 * kKiB, 4);
  const CallOptions call{.timeout = {}, .stop = {}, .gpu = gpu};
  std::string back(value.size(), '-');
  must(rig.client.put("key", source_of(value), {}, call));
  EXPECT_EQ(std::pair(fake.batches.load(), fake.launches.load()), std::pair(1UL, 0UL));
  fake.refuses_batches = 1;
  must(rig.client.get_into("key", target_of(back), call));
  fake.refuses_batches = 0;
  EXPECT_EQ(std::pair(fake.batches.load(), fake.launches.load()), std::pair(1UL, 1UL));
  EXPECT_TRUE(back == value);
}

TEST_F(GpuPath, ASaveWaitsForTheStepThatWritesItsBlocks) {
  const Rig rig;
  fake.busy_stream = 7;
  const Gpu after_step = must(gpu.after(7));
  const auto save = [&](CallOptions call) {
    call.gpu = after_step;
    return kv::save(rig.client, prompt, target.pages, all, {}, call);
  };
  EXPECT_THAT(message_of(save({20ms, {}})), HasSubstr("the GPU's earlier work"));
  auto job = must(rig.client.submit(save));
  EXPECT_FALSE(job.wait_for(20ms));
  std::ranges::copy(source.memory, target.memory.begin());
  fake.busy_stream = 0;
  EXPECT_EQ(must(job.take()), 32);
  const GpuCache fresh;
  must(kv::load(rig.client, prompt, fresh.pages, all));
  EXPECT_EQ(fresh.memory, source.memory);
}

TEST_F(GpuPath, TheFirstLayerCanBeUsedWhileAnAssuredLoadGoesOn) {
  const Rig rig;
  must(kv::save(rig.client, prompt, source.pages, all));
  const std::vector<kv::Move> moves = must(kv::plan_load(prompt, all));
  const kv::LayerProgress progress;
  fake.launches_allowed = fake.launches + 1;
  auto job = must(rig.client.submit([&](const CallOptions& call) {
    return kv::load_blocks(rig.client, target.pages, moves, {.by_layer = progress}, call);
  }));
  ASSERT_TRUE(eventually([&] { return progress.is_assured(); }));
  must(progress.wait_for(0));
  EXPECT_EQ(target.memory, source.memory.substr(0, GpuCache::kLayerBytes) +
                               std::string(2 * GpuCache::kLayerBytes, '-'));
  must(rig.client.invalidate());
  fake.launches_allowed = UINT64_MAX;
  must(progress.wait_for(2));
  EXPECT_EQ(target.memory, source.memory);
  EXPECT_THAT(must(job.take()).done, Each(true));

  const kv::LayerProgress missing;
  EXPECT_THAT(must(kv::load_blocks(rig.client, target.pages, moves, {.by_layer = missing})).done,
              Each(false));
  EXPECT_FALSE(missing.is_assured());
}

TEST_F(GpuPath, ADirectLoadPassesTheArenaBy) {
  DiskRig rig(16 * kMiB, DiskIo::kAuto, 2);
  const Client direct = save_to_disk(rig);
  const kv::LeasedPrefix leased = must(kv::lease(direct, prompt, 1h));
  EXPECT_EQ(must(kv::load(direct, prompt, target.pages, all, leased.lease.id())), 32);
  EXPECT_EQ(target.memory, source.memory);
  EXPECT_EQ(fake.file_bytes, source.memory.size());
  EXPECT_EQ(rig->stat("disk_read_bytes"), 0);
  must(direct.gpu_direct_status());
}

TEST_F(GpuPath, ADirectLoadFallsBackToTheArena) {
  DiskRig rig(16 * kMiB);
  const Client direct = save_to_disk(rig);
  fake.refuses_files = 1;
  EXPECT_EQ(must(kv::load(direct, prompt, target.pages, all)), 32);
  EXPECT_EQ(target.memory, source.memory);
  EXPECT_EQ(rig->stat("promotions"), 8);
  EXPECT_THAT(message_of(direct.gpu_direct_status()), HasSubstr("refuses their file system"));
}

TEST_F(GpuPath, ADamagedBlockNeverReachesItsPage) {
  DiskRig rig(16 * kMiB);
  const Client direct = save_to_disk(rig);
  std::fstream file(rig.file("payloads"), std::ios::in | std::ios::out | std::ios::binary);
  std::string start(kMiB, '\0');
  file.read(start.data(), kMiB);
  file.seekp(static_cast<std::streamoff>(
                 start.find(source.memory.substr(2 * GpuCache::kRunBytes, 64))))
      .put('!')
      .flush();
  const kv::Moved moved =
      must(kv::load_blocks(direct, target.pages, must(kv::plan_load(prompt, all))));
  EXPECT_THAT(moved.done, ElementsAre(true, true, false, true, true, true, true, true));
  EXPECT_EQ(target.memory.substr(2 * GpuCache::kRunBytes, 4096), std::string(4096, '-'));
  EXPECT_EQ(rig->stat("disk_errors"), 1);
}

TEST_F(GpuPath, KeysAreTurnedToTheBitsThatTheCpuGives) {
  const Rig rig(64 * kMiB);
  for (std::uint64_t seed = 4; seed < 18; ++seed) {
    const MovedDocument moved(rig.client, seed);
    const std::uint64_t launches = fake.launches;
    EXPECT_TRUE(moved.load(rig.client, kSoundGpu).memory == moved.load(rig.client).memory) << seed;
    EXPECT_GT(fake.launches, launches);
  }
}

}  // namespace
}  // namespace tiffin::test
