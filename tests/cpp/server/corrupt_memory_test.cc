// Tests a client that corrupts all the memory that the node shares with it. Other clients may lose
// values and space, but the node must not crash or hang, and must recover fully once the client has
// disconnected.
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "protocol/shm/reader_table.h"
#include "protocol/wire/messages.h"
#include "protocol/wire/socket.h"
#include "protocol/wire/stream.h"
#include "support.h"

namespace tiffin::test {
namespace {

constexpr std::uint32_t kCorruptedObjects = 128;

class CorruptingClient {
 public:
  CorruptingClient(const TestNode& test_node, std::uint64_t seed)
      : stream_(must(wire::connect_to(test_node.node.address()))), random_(seed) {
    stream_.queue(1, wire::Hello{});
    stream_.flush();
    pollfd socket{stream_.socket().get(), POLLIN, 0};
    ::poll(&socket, 1, 30'000);
    stream_.receive(&files_);
    // The node shares this flag, and would block if it read or wrote the EventFd.
    ::fcntl(files_.at(kEventFd).get(), F_SETFL, 0);
    for (const Fd& file : files_) {
      if (auto mapping = Mapping::map(file, Access::kReadWrite); mapping.ok())
        writable_.push_back(*std::move(mapping));
    }
  }

  std::size_t writable_files() const { return writable_.size(); }

  // Tries every way except a writable mapping, which the constructor tries.
  bool can_change_the_index() const {
    const int file = files_[kIndex].get();
    const Mapping mapping = must(Mapping::map(files_[kIndex], Access::kRead));
    return ::pwrite(file, "x", 1, 0) == 1 || punch(files_[kIndex]) ||
           ::mprotect(mapping.data(), mapping.size(), PROT_WRITE) == 0 ||
           ::madvise(mapping.data(), mapping.size(), MADV_REMOVE) == 0;
  }

  void corrupt() {
    const Mapping& mapping = writable_[random_.below(writable_.size())];
    const std::span words(mapping.at<std::uint64_t>(0), mapping.size() / 8);
    switch (random_.below(5)) {
      case 0:
        std::ranges::fill(words, random_value());
        break;
      case 1:
        std::ranges::generate(words, [&] { return random_value(); });
        break;
      case 2:  // Counters and positions come first.
        for (int count = 0; count < 8; ++count) words[random_.below(64)] = random_value();
        break;
      case 3:
        punch(files_[random_.below(files_.size())]);
        std::ignore = ::ftruncate(files_[random_.below(files_.size())].get(), 0);
        break;
      default:
        forge_hits();
    }
    ::eventfd_write(files_[kEventFd].get(), 1);
  }

 private:
  static constexpr std::size_t kIndex = 1;
  static constexpr std::size_t kTable = 2;
  static constexpr std::size_t kEventFd = 3;

  static bool punch(const Fd& file) {
    return ::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kMiB) == 0;
  }

  std::uint64_t random_value() {
    if (random_.one_in(3)) return random_.below(UINT64_MAX);
    if (random_.one_in(2)) return random_.below(2UL * kCorruptedObjects);
    constexpr std::array<std::uint64_t, 4> kEdges{0, 1UL << 31U, 1UL << 32U, 1UL << 63U};
    return kEdges[random_.below(kEdges.size())] - random_.below(2);
  }

  // Random bytes never match an object's hash, so the node would discard them at its first check.
  void forge_hits() {
    const Mapping mapping = must(Mapping::map(files_[kIndex], Access::kRead));
    const shm::Table index(mapping);
    shm::ReaderTable table(must(Mapping::map(files_[kTable], Access::kReadWrite)), {});
    for (shm::Slot slot = 0; slot < kCorruptedObjects; ++slot) {
      const Time when(Clock::duration(static_cast<Time::rep>(random_value())));
      table.report_hit(slot, index.entry(slot).hash.get(), when);
    }
  }

  wire::Stream stream_;
  std::vector<Fd> files_;
  std::vector<Mapping> writable_;
  Random random_;
};

// Objects that the corrupting client appears to reference are not evicted, so any call may fail.
void call_at_random(const Client& client, Random& random) {
  const CallOptions call{.timeout = 10ms};
  const std::string key = std::to_string(random.below(200));
  const std::string value(1 + random.below(random.one_in(8) ? 200 * kKiB : 8 * kKiB), 'v');
  const Pin pin = random.one_in(8) ? Pin::kSoft : Pin::kNone;
  std::ignore = client.put(key, source_of(value), {.pin = pin, .overwrite = true}, call);
  const std::string other = std::to_string(random.below(200));
  std::ignore = client.view(other, call);
  if (random.one_in(4)) std::ignore = client.demote(Names{key}, call);
  if (random.one_in(4)) std::ignore = client.lease(Names{other}, 5ms, call);
  if (random.one_in(4)) std::ignore = client.remove(other, random.one_in(2), call);
}

class CorruptSharedMemory : public ::testing::TestWithParam<std::uint64_t> {};

TEST_P(CorruptSharedMemory, NeitherCrashesNorHangsTheNode) {
  const std::uint64_t seed = GetParam();
  const TemporaryFolder folder;
  NodeOptions options{.memory_bytes = kMiB, .max_objects = kCorruptedObjects};
  if (seed % 2 == 1) options.disks = {{.folder = folder.path(), .size_bytes = 4 * kMiB}};
  if (seed % 4 >= 2) options.lookup_lease = 20ms;
  TestNode test_node(options);
  {
    CorruptingClient corrupter(test_node, seed);
    ASSERT_EQ(corrupter.writable_files(), 2);
    ASSERT_FALSE(corrupter.can_change_the_index());
    const std::jthread corrupting_thread([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) corrupter.corrupt();
    });
    Random random(seed);
    for (int round = 0; round < 150; ++round) {
      call_at_random(test_node.client, random);
      ASSERT_EQ(test_node.stat("clients"), 2);
    }
  }
  must(test_node.client.invalidate());
  for (const char* name : {"objects", "memory_used_bytes", "retired_bytes", "disk_objects"}) {
    EXPECT_TRUE(eventually([&] { return test_node.stat(name) == 0; })) << name;
  }
  const std::string whole = pattern(kMiB, seed);
  EXPECT_TRUE(put(test_node.client, "whole", whole));
  EXPECT_TRUE(get(test_node.client, "whole") == whole);
}

INSTANTIATE_TEST_SUITE_P(Seeds, CorruptSharedMemory, ::testing::Range<std::uint64_t>(0, 4));

}  // namespace
}  // namespace tiffin::test
