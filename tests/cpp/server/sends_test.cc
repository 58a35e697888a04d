// Room that a read over the network still takes, although its reader has all the bytes.
#include "server/inflight_reads.h"

#include <future>

#include "cluster_rig.h"

namespace tiffin::test {
namespace {

// A node of 1 MiB has room for one, and wants a receipt for it.
constexpr std::size_t kSentBytes = 768 * kKiB;
// Ample for a node that does not wait. A slow machine can only make these tests more lenient.
constexpr auto kReceiptDelay = InflightReads::kPatience / 5;

// Withholds the receipt, as if the node's thread had not yet got to it.
class OpenRead {
 public:
  OpenRead(const Rig& holder, std::string_view key) : link_(dial(holder)) {
    must(link_->send(net::Read{{}, {{.key = key, .room = kSentBytes}}}));
    EXPECT_TRUE(must(link_->await<net::Parcel>()).wants_receipt);
    std::vector<std::byte> bytes(kSentBytes);
    net::Payload payload;
    payload.add(std::span(bytes));
    must(link_->receive_payload(payload));
  }

  void end() { must(link_->send(wire::Number{})); }

 private:
  std::unique_ptr<net::Link> link_;
};

void put_sent(const Rig& node, std::string_view key, Pin pin) {
  put(node.client, key, pattern(kSentBytes, 0), {.pin = pin});
}

Result<bool> put_without_waiting(const Rig& node) {
  const std::string value = pattern(kSentBytes, 1);
  return node.client.put("late", source_of(value), {.wait_for_room = false});
}

void expect_room_once_it_ends(OpenRead& read, const Rig& writer) {
  const Time start = Clock::now();
  auto putting = std::async(std::launch::async, put_without_waiting, std::cref(writer));
  putting.wait_for(kReceiptDelay);
  read.end();
  const Result<bool> stored = putting.get();
  if (stored.ok()) {
    EXPECT_EQ(get(writer.client, "late"), pattern(kSentBytes, 1));
  } else {
    EXPECT_GE(Clock::now() - start, InflightReads::kPatience) << stored.error().message;
  }
}

TEST(Sends, APutEvictsAValueThatHasJustBeenRead) {
  const Rig rig = listening();
  put_sent(rig, "read", Pin::kNone);
  OpenRead read(rig, "read");
  expect_room_once_it_ends(read, rig);
}

TEST(Sends, APutGetsTheRoomOfAValueThatWasReadAndThenRemoved) {
  const Rig rig = listening();
  put_sent(rig, "read", Pin::kHard);
  OpenRead read(rig, "read");
  ASSERT_TRUE(must(rig.client.remove("read")));
  expect_room_once_it_ends(read, rig);
}

TEST(Sends, AReaderThatStallsOnlyDelaysTheRefusal) {
  const Rig rig = listening();
  put_sent(rig, "read", Pin::kNone);
  const OpenRead read(rig, "read");
  const Time start = Clock::now();
  EXPECT_EQ(code_of(put_without_waiting(rig)), Code::kStoreFull);
  EXPECT_GE(Clock::now() - start, InflightReads::kPatience);
  EXPECT_EQ(get(rig.client, "read"), pattern(kSentBytes, 0));
}

TEST(Sends, AHardPinThatHasJustBeenReadMakesWay) {
  const ClusterRig rig(2, kMiB);
  put_sent(rig.nodes[0], "read", Pin::kHard);
  OpenRead read(rig.nodes[0], "read");
  expect_room_once_it_ends(read, rig.nodes[0]);
  EXPECT_EQ(get(rig.nodes[0].client, "read"), pattern(kSentBytes, 0));
}

TEST(Sends, AHardPinMovesIntoTheRoomOfAValueThatWasReadAndThenRemoved) {
  const ClusterRig rig(2, kMiB);
  put_sent(rig.nodes[0], "pinned", Pin::kHard);
  put_sent(rig.nodes[1], "read", Pin::kHard);
  OpenRead read(rig.nodes[1], "read");
  ASSERT_TRUE(must(rig.nodes[1].client.remove("read")));
  expect_room_once_it_ends(read, rig.nodes[0]);
  EXPECT_EQ(get(rig.nodes[0].client, "pinned"), pattern(kSentBytes, 0));
}

TEST(Sends, AMoveIsNotOverUntilItFreesItsRoom) {
  const ClusterRig rig(2, kMiB);
  const Rig& source = rig.nodes[0];
  put_sent(source, "read", Pin::kHard);
  OpenRead read(source, "read");
  const Time start = Clock::now();
  must(source.client.drain());
  ASSERT_TRUE(eventually([&] { return rig.nodes[1].stat("objects") == 1; }));
  std::this_thread::sleep_for(kReceiptDelay);
  const bool moved_too_soon = source.stat("objects") == 0;
  EXPECT_FALSE(moved_too_soon && Clock::now() - start < InflightReads::kPatience);
  read.end();
  EXPECT_TRUE(eventually([&] { return source.stat("memory_used_bytes") == 0; }));
}

}  // namespace
}  // namespace tiffin::test
