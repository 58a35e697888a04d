// Tests the ring through which a client reports its hits.
#include "protocol/shm/reader_table.h"

#include "support.h"
#include "util/shared_memory.h"

namespace tiffin::test {
namespace {

std::vector<shm::Slot> drained_slots(shm::ReaderTable& table) {
  std::vector<shm::Slot> slots;
  table.drain_hits([&](shm::Slot slot, std::uint32_t, Time) { slots.push_back(slot); });
  return slots;
}

TEST(ReaderTable, DrainsAHitThatWasHalfReportedAtTheLastDrain) {
  auto memory =
      must(SharedMemory::create("test", shm::ReaderTable::file_size(8), Access::kReadWrite));
  shm::ReaderTable table(std::move(memory.mapping), must(EventFd::create()));
  // Enough rounds to use each entry of the ring again.
  for (int round = 0; round < 20000; ++round) {
    const std::uint64_t position = table.reserve_hit();
    table.report_hit(2, 0, {});
    ASSERT_EQ(drained_slots(table), std::vector<shm::Slot>{2});
    table.write_hit(position, 1, 0, {});
    ASSERT_EQ(drained_slots(table), std::vector<shm::Slot>{1});
    ASSERT_EQ(drained_slots(table), std::vector<shm::Slot>{});
  }
}

}  // namespace
}  // namespace tiffin::test
