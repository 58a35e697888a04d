// Tests that puts and moves wait for the space that a network read still references, although its
// reader has received all the bytes.
#include "server/inflight_reads.h"

#include <future>

#include "cluster_rig.h"

namespace tiffin::test {
namespace {

// A node of 1 MiB can store one value of this size, and sends it zero-copy, which needs an ack.
constexpr std::size_t kSentBytes = 768 * kKiB;
// A node that does not wait replies well within this time. A slow machine only makes the tests more
// lenient.
constexpr auto kReceiptDelay = InflightReads::kPatience / 5;

// A network read that withholds its ack, as if the sending thread had not processed it yet.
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

TEST(InflightReads, APutEvictsAValueThatHasJustBeenRead) {
  const Rig node = listening();
  put_sent(node, "read", Pin::kNone);
  OpenRead read(node, "read");
  expect_room_once_it_ends(read, node);
}

TEST(InflightReads, APutGetsTheSpaceOfAValueThatWasReadAndThenRemoved) {
  const Rig node = listening();
  put_sent(node, "read", Pin::kHard);
  OpenRead read(node, "read");
  ASSERT_TRUE(must(node.client.remove("read")));
  expect_room_once_it_ends(read, node);
}

TEST(InflightReads, AReaderThatStallsOnlyDelaysTheRefusal) {
  const Rig node = listening();
  put_sent(node, "read", Pin::kNone);
  const OpenRead read(node, "read");
  const Time start = Clock::now();
  EXPECT_EQ(code_of(put_without_waiting(node)), Code::kStoreFull);
  EXPECT_GE(Clock::now() - start, InflightReads::kPatience);
  EXPECT_EQ(get(node.client, "read"), pattern(kSentBytes, 0));
}

TEST(InflightReads, AHardPinThatHasJustBeenReadMovesToFreeSpace) {
  const ClusterRig test_cluster(2, kMiB);
  put_sent(test_cluster.nodes[0], "read", Pin::kHard);
  OpenRead read(test_cluster.nodes[0], "read");
  expect_room_once_it_ends(read, test_cluster.nodes[0]);
  EXPECT_EQ(get(test_cluster.nodes[0].client, "read"), pattern(kSentBytes, 0));
}

TEST(InflightReads, AHardPinMovesIntoTheSpaceOfAValueThatWasReadAndThenRemoved) {
  const ClusterRig test_cluster(2, kMiB);
  put_sent(test_cluster.nodes[0], "pinned", Pin::kHard);
  put_sent(test_cluster.nodes[1], "read", Pin::kHard);
  OpenRead read(test_cluster.nodes[1], "read");
  ASSERT_TRUE(must(test_cluster.nodes[1].client.remove("read")));
  expect_room_once_it_ends(read, test_cluster.nodes[0]);
  EXPECT_EQ(get(test_cluster.nodes[0].client, "pinned"), pattern(kSentBytes, 0));
}

TEST(InflightReads, AMoveIsNotOverUntilItFreesItsSpace) {
  const ClusterRig test_cluster(2, kMiB);
  const Rig& source = test_cluster.nodes[0];
  put_sent(source, "read", Pin::kHard);
  OpenRead read(source, "read");
  const Time start = Clock::now();
  must(source.client.drain());
  ASSERT_TRUE(eventually([&] { return test_cluster.nodes[1].stat("objects") == 1; }));
  std::this_thread::sleep_for(kReceiptDelay);
  const bool moved_too_soon = source.stat("objects") == 0;
  EXPECT_FALSE(moved_too_soon && Clock::now() - start < InflightReads::kPatience);
  read.end();
  EXPECT_TRUE(eventually([&] { return source.stat("memory_used_bytes") == 0; }));
}

}  // namespace
}  // namespace tiffin::test
