// Tests saving and loading KV on a GPU, with the real CUDA module running on a fake runtime.
#include "client/gpu/transfer.h"
#include "fake_gpu.h"
#include "test_disk_node.h"
#include "util/kernels/copy.h"
#include "util/kernels/hash.h"
#include "util/log.h"

namespace tiffin::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class GpuPath : public FakeGpuTest {
 protected:
  // Afterwards, all the blocks are on disk only.
  Client save_to_disk(TestDiskNode& test_node) const {
    must(kv::save(test_node.client(), prompt, source.pages, all));
    test_node.restart();
    return must(Client::connect(test_node->node.address(), {.timeout = 60s, .gpu_direct = true}));
  }

  void expect_fallback_to_arena(std::string_view reason) {
    TestDiskNode test_node(16 * kMiB);
    const Client direct = save_to_disk(test_node);
    std::atomic<int> warnings = 0;
    const LogSink sink(LogLevel::kWarning, [&](LogLevel /*level*/, std::string_view message) {
      warnings += message.find(reason) != std::string_view::npos;
    });
    EXPECT_EQ(must(kv::load(direct, prompt, target.pages, all)), 32);
    EXPECT_EQ(warnings, 1);
    EXPECT_EQ(target.memory, source.memory);
    EXPECT_EQ(test_node->stat("promotions"), 8);
    EXPECT_THAT(message_of(direct.gpu_direct_status()), HasSubstr(reason));

    // A match reads ahead again.
    const std::vector<kv::Digest> keys = prompt.keys(0, 0);
    must(direct.with_kind(KeyKind::kBlock).demote(Names{{keys[0].data(), keys[0].size()}}));
    must(kv::match(direct, prompt));
    EXPECT_TRUE(eventually([&] { return test_node->stat("promotions") == 9; }));
  }
};

TEST_F(GpuPath, ADeviceThatFailsItsCheckIsRefusedWithTheReason) {
  EXPECT_THAT(message_of(Gpu::open(kLossyGpu)), HasSubstr("changed bytes in a test"));
  EXPECT_THAT(message_of(Gpu::open(kAbsentGpu)), HasSubstr("invalid device ordinal"));
}

TEST_F(GpuPath, ARequestTakesOneLaunchAndOneCopyOfItsBytesEachWay) {
  const TestNode test_node;
  register_arena(test_node.client);
  EXPECT_EQ(must(kv::save(test_node.client, prompt, source.pages, all)), 32);
  EXPECT_EQ(must(kv::load(test_node.client, prompt, target.pages, all)), 32);
  EXPECT_EQ(target.memory, source.memory);
  EXPECT_EQ(fake.launches, 2);
  EXPECT_EQ(fake.engine_copies, 3);  // The third is the list for the load's kernel.
  EXPECT_LE(fake.most_blocks, gpu::Settings().kernel_blocks);
  must(target.pages.copy(0, 1, 7));
  EXPECT_EQ(target.memory.substr(7 * GpuCache::kRunBytes, 4096), source.memory.substr(4096, 4096));
}

TEST_F(GpuPath, EachMethodCopiesAnyShapesAsTheCpuDoes) {
  using gpu::Direction;
  constexpr std::size_t kSide = 6 * kMiB;
  const gpu::Memory pinned = must(gpu.device().context().allocate_pinned(2 * kSide));
  const std::span sent(pinned.get(), kSide);
  std::ranges::copy(std::as_bytes(std::span<const char>(pattern(kSide, 2))), sent.begin());
  Random random(1);
  for (unsigned round = 0; round < 45; ++round) {
    const gpu::Settings settings{.method = static_cast<gpu::Method>(round % 3),
                                 .batch_bytes = kMiB};
    std::string expected(kSide, '-');
    GpuBytes on_gpu(expected);
    std::array<kernels::CopyPlan, 3> plans;  // On the CPU, to the GPU, and back.
    std::vector<std::pair<std::size_t, std::size_t>> ranges;
    for (std::size_t at = 0, read = 0; at + kMiB <= kSide; at += kMiB) {
      const std::size_t unit = std::size_t{1} << random.below(5);
      const std::size_t run = unit * (1 + random.below(random.one_in(2) ? 3000 : 40));
      const std::size_t runs = round % 2 == 0 ? 1 : 1 + random.below(8);
      const auto stride =
          static_cast<std::ptrdiff_t>(run + (unit * random.below(3))) * (random.one_in(4) ? -1 : 1);
      const std::size_t start = at + (kMiB / 2) + (unit * random.below(9));
      read += random.one_in(2) ? random.below(100) : 0;
      const Target on_cpu{target_of(expected).data + start, run, runs, stride};
      const Target on_device{target_of(on_gpu.text).data + start, run, runs, stride};
      const Source back{on_device.data, run, runs, stride};
      plans[0].scatter(sent.subspan(read), {&on_cpu, 1});
      plans[1].scatter(sent.subspan(read), {&on_device, 1});
      plans[2].gather(pinned.get() + kSide + read, {&back, 1});
      ranges.emplace_back(std::exchange(read, read + back.size()), back.size());
    }
    plans[0].run_on_caller();
    std::memset(pinned.get() + kSide, 0, kSide);
    for (const Direction direction : {Direction::kToDevice, Direction::kToHost}) {
      gpu::Transfer transfer(gpu.device(), direction, settings);
      must(transfer.start(plans[direction == Direction::kToHost ? 2 : 1].copies(), {pinned.get()}));
      must(transfer.finish());
    }
    ASSERT_TRUE(on_gpu.text == expected) << round;
    for (const auto& [start, bytes] : ranges)
      ASSERT_EQ(std::memcmp(&sent[start], pinned.get() + kSide + start, bytes), 0) << round;
  }
}

// The fake runs a batch only when something waits for it, so one that lost its slots is wrong.
TEST_F(GpuPath, BatchesOfAnySizesShareTheQueuesMemory) {
  constexpr std::size_t kBytes = 96 * kMiB;
  const gpu::Memory pinned = must(gpu.device().context().allocate_pinned(kBytes));
  const std::string sent = pattern(kBytes, 5);
  std::memcpy(pinned.get(), sent.data(), kBytes);
  GpuBytes on_gpu(std::string(kBytes, '-'));
  gpu::Transfer transfer(gpu.device(), gpu::Direction::kToDevice,
                         {.method = gpu::Method::kBuffered, .kernel_blocks = 1});
  std::size_t done = 0;
  const auto start = [&](std::size_t copies, std::size_t copy_bytes) {
    kernels::CopyPlan plan;
    for (; copies > 0 && done + copy_bytes <= kBytes; --copies, done += copy_bytes)
      plan.copy({&target_of(on_gpu.text).data[done], copy_bytes},
                {pinned.get() + done, copy_bytes});
    must(transfer.start(plan.copies(), {pinned.get()}));
  };
  for (int batch = 0; batch < 16; ++batch) start(1, kKiB);
  EXPECT_EQ(on_gpu.text.substr(0, done), std::string(done, '-')) << "none has been waited for";

  // Some batches take several slots for their bytes, and others for their lists.
  for (Random random(2); done + (64 * kKiB) <= kBytes;) {
    start(1 + random.below(250), 64 * kKiB);
    start(1 + random.below(10'000), 16);
  }
  must(transfer.finish());
  EXPECT_EQ(on_gpu.text.compare(0, done, sent, 0, done), 0);
}

TEST_F(GpuPath, TheGpusChecksumMatchesTheCpusAtEveryLength) {
  const GpuBytes on_gpu(pattern(5000, 3));
  const std::string& bytes = on_gpu.text;
  std::vector<std::span<const std::byte>> values;
  for (std::size_t size = 241; size <= bytes.size(); ++size)
    values.push_back(std::as_bytes(std::span(bytes)).first(size));
  const std::vector<std::uint64_t> checksums = must(gpu.device().checksums(values));
  for (std::size_t at = 0; at < values.size(); ++at)
    ASSERT_EQ(checksums[at], kernels::hash(values[at], 0)) << values[at].size();
}

TEST_F(GpuPath, ALargeValueIsOneCopyOnTheEngines) {
  const TestNode test_node;
  register_arena(test_node.client);
  const GpuBytes value(pattern(600 * kKiB, 4));
  GpuBytes back(std::string(value.text.size(), '-'));
  must(test_node.client.put("key", source_of(value.text), {}, on_gpu));
  must(test_node.client.get_into("key", target_of(back.text), on_gpu));
  EXPECT_EQ(fake.engine_copies, 2);
  EXPECT_EQ(fake.launches, 0);
  EXPECT_TRUE(back.text == value.text);
}

TEST_F(GpuPath, ADriverWithoutBatchesGetsSingleCopies) {
  const TestNode test_node;
  fake.refuses_batches = 1;
  must(kv::save(test_node.client, prompt, source.pages, all));
  must(kv::load(test_node.client, prompt, target.pages, all));
  EXPECT_EQ(target.memory, source.memory);
}

TEST_F(GpuPath, ASaveThatFailsStoresNothing) {
  const TestNode test_node;
  register_arena(test_node.client);
  fake.refuses_launches = 1;
  EXPECT_EQ(code_of(kv::save(test_node.client, prompt, source.pages, all)), Code::kUnavailable);
  EXPECT_EQ(test_node.stat("memory_used_bytes"), 0);
  fake.refuses_launches = 0;
  EXPECT_EQ(must(kv::save(test_node.client, prompt, source.pages, all)), 32);
}

TEST_F(GpuPath, ASaveWaitsForTheStepThatWritesItsBlocks) {
  const TestNode test_node;
  fake.busy_stream = 7;
  const Gpu after_step = must(gpu.after(7));
  const auto save = [&](CallOptions call) {
    call.gpu = after_step;
    return kv::save(test_node.client, prompt, target.pages, all, {}, call);
  };
  EXPECT_THAT(message_of(save({20ms, {}})), HasSubstr("the GPU's earlier work"));
  auto job = must(test_node.client.submit(save));
  EXPECT_FALSE(job.wait_for(20ms));
  std::ranges::copy(source.memory, target.memory.begin());
  fake.busy_stream = 0;
  EXPECT_EQ(must(job.take()), 32);
  const GpuCache fresh;
  must(kv::load(test_node.client, prompt, fresh.pages, all));
  EXPECT_EQ(fresh.memory, source.memory);
}

TEST_F(GpuPath, TheFirstLayerCanBeUsedWhileAnAssuredLoadContinues) {
  const TestNode test_node;
  register_arena(test_node.client);
  must(kv::save(test_node.client, prompt, source.pages, all));
  const std::vector<kv::Move> moves = must(kv::plan_load(prompt, all));
  const kv::LayerProgress progress;
  fake.launches_allowed = fake.launches + 1;
  auto job = must(test_node.client.submit([&](const CallOptions& call) {
    return kv::load_blocks(test_node.client, target.pages, moves, {.by_layer = progress}, call);
  }));
  ASSERT_TRUE(eventually([&] { return progress.is_assured(); }));
  must(progress.wait_for(0));
  EXPECT_EQ(target.memory, source.memory.substr(0, GpuCache::kLayerBytes) +
                               std::string(2 * GpuCache::kLayerBytes, '-'));
  must(test_node.client.invalidate());
  fake.launches_allowed = UINT64_MAX;
  must(progress.wait_for(2));
  EXPECT_EQ(target.memory, source.memory);
  EXPECT_THAT(must(job.take()).done, Each(true));

  const kv::LayerProgress missing;
  EXPECT_THAT(
      must(kv::load_blocks(test_node.client, target.pages, moves, {.by_layer = missing})).done,
      Each(false));
  EXPECT_FALSE(missing.is_assured());
}

TEST_F(GpuPath, ADirectLoadBypassesTheArena) {
  TestDiskNode test_node(16 * kMiB, DiskIo::kAuto, 2);
  const Client direct = save_to_disk(test_node);
  const kv::LeasedPrefix leased = must(kv::lease(direct, prompt, 1h));
  EXPECT_EQ(must(kv::load(direct, prompt, target.pages, all, leased.lease.id())), 32);
  EXPECT_EQ(target.memory, source.memory);
  EXPECT_EQ(fake.file_bytes, source.memory.size());
  EXPECT_EQ(test_node->stat("disk_read_bytes"), 0);
  must(direct.gpu_direct_status());
}

TEST_F(GpuPath, DirectLoadsFallBackIfCuFileRefusesTheFiles) {
  fake.refuses_files = 1;
  expect_fallback_to_arena("cuFile refuses the file");
}

TEST_F(GpuPath, DirectLoadsFallBackInCompatibilityMode) {
  fake.is_in_compatibility_mode = 1;
  expect_fallback_to_arena("compatibility mode");
  EXPECT_EQ(fake.file_bytes, 0);
}

TEST_F(GpuPath, DirectLoadsFallBackIfAReadFails) {
  fake.fails_file_reads = 1;
  expect_fallback_to_arena("read failed with error 5");
}

TEST_F(GpuPath, ACorruptBlockNeverReachesItsPage) {
  TestDiskNode test_node(16 * kMiB);
  const Client direct = save_to_disk(test_node);
  std::fstream file(test_node.file("payloads"), std::ios::in | std::ios::out | std::ios::binary);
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
  EXPECT_EQ(test_node->stat("disk_errors"), 1);
}

TEST_F(GpuPath, RopeIsBitIdenticalToTheCpus) {
  const TestNode test_node(64 * kMiB);
  for (std::uint64_t seed = 4; seed < 18; ++seed)
    expect_rotation_matches_cpu(test_node.client, seed);
  EXPECT_GT(fake.launches, 0);
}

TEST(GpuTopology, TheNumaNodeComesFromThePciAddress) {
  const TemporaryFolder devices;
  for (const auto& [address, node] : {std::pair("0000:3b:00.0", 1), {"0000:3c:00.0", -1}}) {
    std::filesystem::create_directory(devices.path() + "/" + address);
    std::ofstream(devices.path() + "/" + address + "/numa_node") << node << "\n";
  }
  EXPECT_EQ(gpu::numa_node_of("0000:3B:00.0", devices.path()), 1);
  EXPECT_EQ(gpu::numa_node_of("0000:3C:00.0", devices.path()), std::nullopt);
  EXPECT_EQ(gpu::numa_node_of("0000:3D:00.0", devices.path()), std::nullopt);
}

}  // namespace
}  // namespace tiffin::test
