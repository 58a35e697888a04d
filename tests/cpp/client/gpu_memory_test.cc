// Tests how a GPU accesses host memory: through the arena's registration, or the staging ring.
#include "client/gpu/transfer.h"
#include "fake_gpu.h"
#include "test_cluster.h"

namespace tiffin::test {
namespace {

class GpuHostMemory : public FakeGpuTest {
 protected:
  // This many blocks of 24 KiB fill several windows, batches and staging buffers.
  static constexpr std::size_t kManyBlocks = 1100;
  static constexpr std::size_t kManyTokens = 4 * kManyBlocks;

  // Returns how many tokens were saved, after checking that they load correctly.
  static std::uint64_t save_and_load_many(const Client& client, std::uint32_t seed,
                                          int ordinal = kSoundGpu) {
    const std::size_t bytes = kManyBlocks * GpuCache::kRunBytes * 6;
    const GpuCache from(pattern(bytes, seed), ordinal);
    const GpuCache to(std::string(bytes, '-'), ordinal);
    const auto tokens = must(kv::Prompt::create(GpuCache::layout(), count_from(seed, kManyTokens)));
    const kv::Transfer tables{{count_from(0, kManyBlocks)}};
    const std::uint64_t saved = must(kv::save(client, tokens, from.pages, tables));
    const std::uint64_t loaded = must(kv::load(client, tokens, to.pages, tables));
    EXPECT_EQ(loaded, saved);
    for (std::size_t at = 0; at < bytes; at += bytes / 6)
      EXPECT_EQ(to.memory.compare(at, loaded * kKiB, from.memory, at, loaded * kKiB), 0);
    return saved;
  }

  // The odd run length makes every cut fall inside a run.
  void expect_round_trip(const Client& client, const std::string& key, std::size_t runs) const {
    constexpr std::size_t kRunBytes = 10'007;
    const GpuBytes value(pattern(runs * kRunBytes, runs));
    GpuBytes back(std::string(2 * value.text.size(), '-'));
    must(client.put(key, source_of(value.text), {}, on_gpu));
    EXPECT_TRUE(get(client, key) == value.text);
    must(client.get_into(key, {target_of(back.text).data, kRunBytes, runs, 2 * kRunBytes}, on_gpu));
    for (std::size_t run = 0; run < runs; ++run) {
      ASSERT_TRUE(back.text.substr(2 * run * kRunBytes, 2 * kRunBytes) ==
                  value.text.substr(run * kRunBytes, kRunBytes) + std::string(kRunBytes, '-'));
    }
  }

  static Client over_tcp(const TestNode& test_node, unsigned streams = 0) {
    return must(
        Client::connect(test_node.node.network_address(), {.timeout = 60s, .streams = streams}));
  }
};

TEST_F(GpuHostMemory, TheFakeRefusesWhatADriverWould) {
  const gpu::Context& context = gpu.device().context();
  std::string host(8 * kKiB, '-');
  const std::span halves(target_of(host).data, host.size());
  const gpu::Memory on_device = must(context.allocate(host.size()));
  const auto copy = [&](gpu::Method method) {
    const kernels::Copy whole{on_device.get(), halves.data(), halves.size(), 1, 0, 0};
    gpu::Transfer transfer(gpu.device(), gpu::Direction::kToDevice, {.method = method});
    return transfer.start({&whole, 1}, {halves.data()}).ok() && transfer.finish().ok();
  };
  EXPECT_FALSE(copy(gpu::Method::kEngines));
  EXPECT_FALSE(copy(gpu::Method::kKernel));
  fake.max_registration_bytes = 4 * kKiB;
  EXPECT_FALSE(context.register_host(halves).ok());
  const gpu::Memory first = must(context.register_host(halves.first(4 * kKiB)));
  const gpu::Memory second = must(context.register_host(halves.last(4 * kKiB)));
  EXPECT_FALSE(copy(gpu::Method::kEngines));
  EXPECT_TRUE(copy(gpu::Method::kKernel));

  gpu::Driver* driver = nullptr;
  must(context.run("start", [&](gpu::Driver& used) { return driver = &used, gpu::DriverError(); }));
  fake.capturing_stream = 7;
  std::size_t free_bytes = 0;
  EXPECT_NE(driver->free_memory(&free_bytes), nullptr);
  EXPECT_GE(fake.violations.exchange(0), 5);
}

TEST_F(GpuHostMemory, TheArenaIsRegisteredInPartsThatNoCopyCrosses) {
  const ScopedVariable parts("TIFFIN_GPU_REGISTRATION_SIZE", "2MiB");
  fake.max_registration_bytes = gpu::StagingRing::kBufferBytes;
  const TestNode test_node(63 * kMiB);
  register_arena(test_node.client);
  expect_round_trip(test_node.client, "key", 700);
  EXPECT_EQ(save_and_load_many(test_node.client, 1), kManyTokens);
  EXPECT_EQ(must(test_node.client.gpu_stats()).staged_bytes, 0);
  EXPECT_EQ(fake.allocations, 0);
}

TEST_F(GpuHostMemory, NoCallWaitsForARegistration) {
  fake.quick_registration_bytes = gpu::StagingRing::kBufferBytes;
  const TestNode test_node(64 * kMiB);
  expect_round_trip(test_node.client, "key", 700);
  reset_counts();
  EXPECT_EQ(save_and_load_many(test_node.client, 1), kManyTokens);
  EXPECT_EQ(fake.allocations, 0);
  EXPECT_EQ(must(test_node.client.gpu_stats()).registered_bytes, 0);
  EXPECT_GT(must(test_node.client.gpu_stats()).staged_bytes, 60 * kMiB);
  fake.quick_registration_bytes = UINT64_MAX;
  register_arena(test_node.client);
}

TEST_F(GpuHostMemory, AfterARejectedRegistrationTheRestIsStaged) {
  // Only the arena's last part, of 8 MiB, is small enough, and a put gets it registered first.
  fake.max_registration_bytes = 8 * kMiB;
  fake.free_bytes = 0;
  const TestNode test_node(40 * kMiB);
  put(test_node.client, "filler", std::string(32 * kMiB, 'f'));
  expect_round_trip(test_node.client, "high", 1);
  EXPECT_TRUE(
      eventually([&] { return !must(test_node.client.gpu_stats()).registration_failure.empty(); }));
  EXPECT_THAT(must(test_node.client.gpu_stats()).registration_failure, HasSubstr("page tables"));

  fake.free_bytes = kGiB;
  EXPECT_TRUE(eventually([&] {
    return must(test_node.client.gpu_stats()).registration_failure.find("cannot register 32") !=
           std::string::npos;
  }));
  EXPECT_EQ(must(test_node.client.gpu_stats()).registered_bytes, 8 * kMiB);
  must(test_node.client.remove("filler"));
  must(test_node.client.remove("high"));
  expect_round_trip(test_node.client, "across", 3600);
  EXPECT_EQ(fake.violations.exchange(0), 1);
}

TEST_F(GpuHostMemory, PageTablesAreMeasuredAndStayWithinTheirLimit) {
  // The fake's tables take 4 KiB for each part, and the next part is estimated at 2 MiB.
  const ScopedVariable parts("TIFFIN_GPU_REGISTRATION_SIZE", "2MiB");
  const ScopedVariable limit("TIFFIN_GPU_PAGE_TABLE_SIZE", "2056KiB");
  const TestNode test_node(16 * kMiB);
  must(test_node.client.exists("any", on_gpu));
  ASSERT_TRUE(
      eventually([&] { return !must(test_node.client.gpu_stats()).registration_failure.empty(); }));
  const GpuStats stats = must(test_node.client.gpu_stats());
  EXPECT_THAT(stats.registration_failure, HasSubstr("raise TIFFIN_GPU_PAGE_TABLE_SIZE"));
  EXPECT_EQ(stats.registered_bytes, 6 * kMiB);
  EXPECT_EQ(stats.page_table_bytes, 12 * kKiB);
  expect_round_trip(test_node.client, "across", 1000);
}

TEST_F(GpuHostMemory, AClientsWholeLifecycleIsSafeDuringAGraphCapture) {
  fake.capturing_stream = 7;
  {
    const TestNode test_node(8 * kMiB);
    register_arena(test_node.client);
    on_gpu.gpu = must(gpu.after(8));
    expect_round_trip(test_node.client, "key", 10);
    EXPECT_THAT(message_of(gpu.after(7)), HasSubstr("being captured"));
  }
  EXPECT_TRUE(eventually([&] { return fake.pinned_bytes == pinned_at_start; }));
}

TEST_F(GpuHostMemory, ADeadNodesArenaIsUnregisteredWithNoFurtherCall) {
  auto test_node = std::make_unique<TestNode>(8 * kMiB);
  const Client idle = test_node->connect();
  register_arena(idle);
  EXPECT_GT(fake.pinned_bytes, pinned_at_start + (8 * kMiB));
  test_node.reset();
  EXPECT_TRUE(eventually([&] { return fake.pinned_bytes == pinned_at_start; }));
}

TEST_F(GpuHostMemory, AStoreThatIsTooSmallKeepsAsLongAPrefixAsFromTheHost) {
  const TestNode for_host(25 * kMiB);
  const TestNode for_gpu(25 * kMiB);
  const std::uint64_t from_host = save_and_load_many(for_host.client, 1, kHost);
  EXPECT_LT(from_host, kManyTokens);
  EXPECT_EQ(save_and_load_many(for_gpu.client, 1), from_host);
}

TEST_F(GpuHostMemory, APutThatWaitsForSpaceNeverWaitsForItsOwnReservation) {
  const TestNode test_node(12 * kMiB);
  const GpuBytes value(pattern(9 * kMiB, 1));
  const Source whole = source_of(value.text);
  const PutItem items[] = {{"a", {&whole, 1}}, {"b", {&whole, 1}}};
  for (const Result<bool>& stored : must(test_node.client.put_many(items, {}, on_gpu)))
    EXPECT_TRUE(must(stored));
  EXPECT_TRUE(get(test_node.client, "b") == value.text);
}

TEST_F(GpuHostMemory, OneClientServesSeveralGpus) {
  const GpuCache other(std::string(3 * GpuCache::kLayerBytes, '-'), kOtherGpu);
  pinned_at_start = fake.pinned_bytes;
  const TestNode test_node;
  must(kv::save(test_node.client, prompt, source.pages, all));
  must(kv::load(test_node.client, prompt, other.pages, all));
  EXPECT_EQ(other.memory, source.memory);
}

TEST_F(GpuHostMemory, ANodeOnTheNetworkIsReachedThroughTheRingAlone) {
  const TestNode test_node({.memory_bytes = 96 * kMiB, .network = {.listen = "127.0.0.1:0"}});
  const Client remote = over_tcp(test_node, 3);
  expect_round_trip(remote, "small", 1);
  reset_counts();
  expect_round_trip(remote, "larger than a buffer", 1000);
  EXPECT_EQ(save_and_load_many(remote, 1), kManyTokens);
  for (std::uint64_t seed = 4; seed < 10; ++seed) expect_rotation_matches_cpu(remote, seed);
  EXPECT_EQ(fake.allocations, 0);
}

TEST_F(GpuHostMemory, MoreCallersThanTheRingHasBuffersAllFinish) {
  fake.free_bytes = 0;
  const TestNode test_node({.memory_bytes = 128 * kMiB, .network = {.listen = "127.0.0.1:0"}});
  for (const Client& client : {test_node.client, over_tcp(test_node)}) {
    must(client.invalidate());
    std::vector<std::jthread> threads;
    for (std::size_t number = 0; number < gpu::StagingRing::kBuffers + 4; ++number) {
      threads.emplace_back(
          [&, number] { expect_round_trip(client, std::to_string(number), 420 + number); });
    }
  }
}

TEST_F(GpuHostMemory, AGpusFailureOnTheNetworkIsNeitherAMissNorTheNodesFault) {
  const TestNode test_node({.memory_bytes = kMiB, .network = {.listen = "127.0.0.1:0"}});
  const Client remote = over_tcp(test_node);
  must(kv::save(test_node.client, prompt, source.pages, all));
  fake.refuses_launches = 1;
  EXPECT_THAT(message_of(kv::load(remote, prompt, target.pages, all)), HasSubstr("GPU 0 cannot"));
  fake.refuses_launches = 0;
  EXPECT_EQ(must(kv::load(remote, prompt, target.pages, all)), 32);
  EXPECT_EQ(target.memory, source.memory);
}

TEST_F(GpuHostMemory, ABadSettingIsRefusedByName) {
  const TestNode test_node;
  for (const auto& [name, value] : {std::pair("TIFFIN_GPU_COPY", "fast"),
                                    {"TIFFIN_GPU_KERNEL_BLOCKS", "0"},
                                    {"TIFFIN_GPU_REGISTRATION_SIZE", "3MiB"},
                                    {"TIFFIN_GPU_PAGE_TABLE_SIZE", "plenty"}}) {
    const ScopedVariable setting(name, value);
    EXPECT_THAT(message_of(test_node.client.exists("key", on_gpu)), HasSubstr(name));
  }
}

}  // namespace
}  // namespace tiffin::test
