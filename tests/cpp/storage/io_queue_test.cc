// Tests how disk I/O operations are merged, buffered and scheduled.
#include "storage/disk/io_queue.h"

#include "support.h"

namespace tiffin::test {
namespace {

using disk::Direction;
using disk::kPageBytes;

TEST(Operation, MovesAlignedPagesInPlaceAndOnlyTheRestThroughABuffer) {
  const disk::PageBuffer memory(8 * kPageBytes);
  const std::uint64_t unaligned = (2 * kPageBytes) + 10;
  auto operations = disk::Operation::plan(
      Direction::kRead,
      {{1, memory.bytes().subspan(4 * kPageBytes, kPageBytes), {{4 * kPageBytes, kPageBytes}}},
       {2, memory.bytes().first(unaligned), {{kPageBytes, unaligned}}}});
  ASSERT_EQ(operations.size(), 1);
  operations[0]->prepare();
  const std::span<iovec> segments = operations[0]->memory_left();
  ASSERT_EQ(segments.size(), 3);
  EXPECT_EQ(segments[0].iov_base, memory.bytes().data());
  EXPECT_EQ(segments[0].iov_len, 2 * kPageBytes);
  EXPECT_EQ(segments[2].iov_base, &memory.bytes()[4 * kPageBytes]);
}

TEST(IoQueue, RunsOneWriteWhileThereAreReadsAndManyOtherwise) {
  const EventFd completion_event = must(EventFd::create());
  disk::IoQueue queue(completion_event, must(EventFd::create()));
  std::string value(100, 'v');
  for (const Direction direction : {Direction::kWrite, Direction::kRead}) {
    std::vector<disk::IoRequest> requests;
    for (std::uint32_t n = 0; n < 10; ++n) {
      requests.push_back(
          {n, std::as_writable_bytes(std::span(value)), {{(n + 1) * kMiB, value.size()}}});
    }
    queue.add(disk::Operation::plan(direction, requests));
  }
  std::map<Direction, std::vector<std::unique_ptr<disk::Operation>>> running;
  const auto start_all = [&] {
    while (auto operation = queue.try_start()) {
      const Direction direction = operation->direction();
      running[direction].push_back(std::move(operation));
    }
    return running[Direction::kWrite].size();
  };
  EXPECT_EQ(start_all(), 1);
  EXPECT_EQ(running[Direction::kRead].size(), 10);
  for (auto& read : running[Direction::kRead]) queue.finish(std::move(read), false);
  EXPECT_EQ(start_all(), 10);
}

}  // namespace
}  // namespace tiffin::test
