// The fixture for tests on the fake CUDA runtime, and host memory that the fake treats as a GPU's.
#pragma once

#include <dlfcn.h>

#include <fstream>

#include "document_fixtures.h"
#include "fake_cuda/controls.h"
#include "toy_engine.h"

namespace tiffin::test {

template <class Function>
Function* fake_function(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(::dlopen(TIFFIN_FAKE_CUDA, RTLD_NOW), name));
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment meanwhile.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) { ::setenv(name, value, 1); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { ::unsetenv(name_); }

 private:
  const char* name_;
};
// NOLINTEND(concurrency-mt-unsafe)

// While this object exists, the fake treats the memory as a GPU's.
class DeviceRange {
 public:
  explicit DeviceRange(Source memory) : start_(reinterpret_cast<std::uintptr_t>(memory.data)) {
    declare(memory.size());
  }
  DeviceRange(const DeviceRange&) = delete;
  DeviceRange& operator=(const DeviceRange&) = delete;
  ~DeviceRange() { declare(0); }

 private:
  void declare(std::size_t bytes) const {
    fake_function<decltype(tiffin_fake_device_memory)>("tiffin_fake_device_memory")(start_, bytes);
  }

  std::uintptr_t start_;
};

struct GpuBytes {
  explicit GpuBytes(std::string bytes) : text(std::move(bytes)), range(source_of(text)) {}

  std::string text;
  DeviceRange range;
};

// Three layers of pages of 8 KiB, each in two runs.
struct GpuCache {
  static constexpr std::size_t kPages = 8;
  static constexpr std::size_t kRunBytes = 4 * kKiB;
  static constexpr std::size_t kLayerBytes = 2 * kPages * kRunBytes;

  static kv::Layout layout() {
    return must(kv::Layout::create("toy", "", {{"kv", {0, 1, 2}, "uint8", 4, {2, kRunBytes}}}));
  }

  explicit GpuCache(std::string bytes = std::string(3 * kLayerBytes, '-'), int gpu = kSoundGpu)
      : memory(std::move(bytes)),
        range(source_of(memory)),
        pages(must(kv::Pages::create(layout(), {describe(gpu)}))) {}

  kv::GroupPages describe(int gpu) {
    const std::size_t count = memory.size() / 3 / 2 / kRunBytes;
    kv::GroupPages group;
    for (std::size_t layer = 0; layer < 3; ++layer) {
      group.tensors.push_back({reinterpret_cast<std::byte*>(&memory[layer * memory.size() / 3]),
                               1,
                               {{count, kRunBytes},
                                {2, static_cast<std::ptrdiff_t>(count * kRunBytes)},
                                {kRunBytes, 1}},
                               true,
                               gpu});
    }
    return group;
  }

  std::string memory;
  DeviceRange range;
  kv::Pages pages;
};

class FakeGpuTest : public ::testing::Test {
 protected:
  FakeGpuTest() { reset_counts(); }
  ~FakeGpuTest() override {
    EXPECT_EQ(fake.violations.exchange(0), 0);
    const FakeCuda defaults{};
    for (const auto setting :
         {&FakeCuda::capturing_stream, &FakeCuda::busy_stream, &FakeCuda::launches_allowed,
          &FakeCuda::quick_registration_bytes, &FakeCuda::max_registration_bytes,
          &FakeCuda::free_bytes, &FakeCuda::refuses_batches, &FakeCuda::refuses_launches,
          &FakeCuda::refuses_files, &FakeCuda::fails_file_reads,
          &FakeCuda::is_in_compatibility_mode}) {
      fake.*setting = (defaults.*setting).load();
    }
    // Arenas are unregistered in the background, which the next test must not see.
    EXPECT_TRUE(
        eventually([&] { return !is_registering() && fake.pinned_bytes == pinned_at_start; }));
  }

  static bool is_registering() {
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      if (std::ifstream(thread.path() / "comm") >> name && name == "tiffin-register") return true;
    }
    return false;
  }

  void reset_counts() {
    fake.launches = fake.most_blocks = fake.engine_copies = fake.allocations = fake.file_bytes = 0;
  }

  void register_arena(const Client& client) {
    must(client.exists("any", on_gpu));
    const std::uint64_t capacity = stat(client, "memory_capacity_bytes");
    ASSERT_TRUE(eventually([&] { return must(client.gpu_stats()).registered_bytes == capacity; }));
    reset_counts();
  }

  static void expect_rotation_matches_cpu(const Client& client, std::uint64_t seed) {
    const RelocatedDocument moved(client, seed);
    const kv::Range range = seed % 2 == 0 ? kv::Range{} : kv::Range{13, 40};
    TokenCache rotated = moved.empty_cache();
    const DeviceRange on_device(source_of(rotated.memory));
    moved.load_into(rotated, client, kSoundGpu, range);
    EXPECT_TRUE(rotated.memory == moved.load(client, range).memory) << seed;
  }

  ScopedVariable module{"TIFFIN_CUDA_MODULE", TIFFIN_FAKE_CUDA};
  ScopedVariable cufile{"TIFFIN_CUFILE_LIBRARY", TIFFIN_FAKE_CUDA};
  FakeCuda& fake = *fake_function<decltype(tiffin_fake_cuda)>("tiffin_fake_cuda")();
  Gpu gpu = must(Gpu::open(kSoundGpu));
  std::uint64_t pinned_at_start = fake.pinned_bytes;
  CallOptions on_gpu{.timeout = {}, .stop = {}, .gpu = gpu};
  kv::Prompt prompt = must(kv::Prompt::create(GpuCache::layout(), count_from(0, 32)));
  kv::Transfer all{{count_from(0, 8)}};
  GpuCache source{pattern(3 * GpuCache::kLayerBytes, 1)};
  GpuCache target;
};

}  // namespace tiffin::test
