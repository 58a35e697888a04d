// Tests that puts and moves wait for the space that a network read still references, although its
// reader has received all the bytes.
#include "server/inflight_reads.h"

#include <future>

#include "test_cluster.h"

namespace tiffin::test {
namespace {

// A node of 1 MiB can store one value of this size, and sends it zero-copy, which needs an ack.
constexpr std::size_t kSentBytes = 768 * kKiB;
// A node that does not wait replies well within this time. A slow machine only weakens the tests.
constexpr auto kAckDelay = InflightReads::kMaxWait / 5;

// A network read that withholds its ack, as if the sending thread had not processed it yet.
class OpenRead {
 public:
  OpenRead(const TestNode& node, std::string_view key) : connection_(open_connection(node)) {
    must(connection_->send(transport::Read{{}, {{.key = key, .buffer_bytes = kSentBytes}}}));
    EXPECT_TRUE(must(connection_->receive_reply<transport::ReadChunk>()).wants_ack);
    std::vector<std::byte> bytes(kSentBytes);
    transport::Payload payload;
    payload.add(std::span(bytes));
    must(connection_->receive_payload(payload));
  }

  void end() { must(connection_->send(wire::NumberReply{})); }

 private:
  std::unique_ptr<transport::Connection> connection_;
};

void put_sent(const TestNode& node, std::string_view key, Pin pin) {
  put(node.client, key, pattern(kSentBytes, 0), {.pin = pin});
}

Result<bool> put_without_waiting(const TestNode& node) {
  const std::string value = pattern(kSentBytes, 1);
  return node.client.put("late", source_of(value), {.wait_for_room = false});
}

void expect_space_after_read(OpenRead& read, const TestNode& writer) {
  const Time start = Clock::now();
  auto pending_put = std::async(std::launch::async, put_without_waiting, std::cref(writer));
  pending_put.wait_for(kAckDelay);
  read.end();
  const Result<bool> stored = pending_put.get();
  if (stored.ok()) {
    EXPECT_EQ(get(writer.client, "late"), pattern(kSentBytes, 1));
  } else {
    EXPECT_GE(Clock::now() - start, InflightReads::kMaxWait) << stored.error().message;
  }
}

TEST(InflightReads, APutEvictsAValueThatHasJustBeenRead) {
  const TestNode node = listening_node();
  put_sent(node, "read", Pin::kNone);
  OpenRead read(node, "read");
  expect_space_after_read(read, node);
}

TEST(InflightReads, APutGetsTheSpaceOfAValueThatWasReadAndThenRemoved) {
  const TestNode node = listening_node();
  put_sent(node, "read", Pin::kHard);
  OpenRead read(node, "read");
  ASSERT_TRUE(must(node.client.remove("read")));
  expect_space_after_read(read, node);
}

TEST(InflightReads, AReaderThatStallsOnlyDelaysTheRefusal) {
  const TestNode node = listening_node();
  put_sent(node, "read", Pin::kNone);
  const OpenRead read(node, "read");
  const Time start = Clock::now();
  EXPECT_EQ(code_of(put_without_waiting(node)), Code::kStoreFull);
  EXPECT_GE(Clock::now() - start, InflightReads::kMaxWait);
  EXPECT_EQ(get(node.client, "read"), pattern(kSentBytes, 0));
}

TEST(InflightReads, AHardPinThatHasJustBeenReadMovesToFreeSpace) {
  const TestCluster test_cluster(2, kMiB);
  put_sent(test_cluster.nodes[0], "read", Pin::kHard);
  OpenRead read(test_cluster.nodes[0], "read");
  expect_space_after_read(read, test_cluster.nodes[0]);
  EXPECT_EQ(get(test_cluster.nodes[0].client, "read"), pattern(kSentBytes, 0));
}

TEST(InflightReads, AHardPinMovesIntoTheSpaceOfAValueThatWasReadAndThenRemoved) {
  const TestCluster test_cluster(2, kMiB);
  put_sent(test_cluster.nodes[0], "pinned", Pin::kHard);
  put_sent(test_cluster.nodes[1], "read", Pin::kHard);
  OpenRead read(test_cluster.nodes[1], "read");
  ASSERT_TRUE(must(test_cluster.nodes[1].client.remove("read")));
  expect_space_after_read(read, test_cluster.nodes[0]);
  EXPECT_EQ(get(test_cluster.nodes[0].client, "pinned"), pattern(kSentBytes, 0));
}

TEST(InflightReads, AMoveIsNotOverUntilItFreesItsSpace) {
  const TestCluster test_cluster(2, kMiB);
  const TestNode& source = test_cluster.nodes[0];
  put_sent(source, "read", Pin::kHard);
  OpenRead read(source, "read");
  const Time start = Clock::now();
  must(source.client.drain());
  ASSERT_TRUE(eventually([&] { return test_cluster.nodes[1].stat("objects") == 1; }));
  std::this_thread::sleep_for(kAckDelay);
  const bool moved_too_soon = source.stat("objects") == 0;
  EXPECT_FALSE(moved_too_soon && Clock::now() - start < InflightReads::kMaxWait);
  read.end();
  EXPECT_TRUE(eventually([&] { return source.stat("memory_used_bytes") == 0; }));
}

}  // namespace
}  // namespace tiffin::test
