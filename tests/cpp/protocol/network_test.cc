// Tests the protocol on a node's TCP port with hand-made frames, and the transport's parts.
#include "protocol/transport/connection_pool.h"
#include "protocol/transport/read_values.h"
#include "protocol/transport/secret.h"
#include "protocol/transport/ucx_messages.h"
#include "server/cluster/common/messages.h"
#include "server/membership/membership_store.h"
#include "test_cluster.h"

namespace tiffin::test {
namespace {

using transport::Connection;

// A session with a reservation of two values, of 100 bytes each.
struct Reserved {
  static constexpr std::uint64_t kId = 7;

  explicit Reserved(const TestNode& test_node) : connection(open_connection(test_node, true)) {
    must(connection->send(wire::Hello{}));
    session = must(connection->receive_reply<wire::Welcome>()).session;
    must(connection->send_frame(
        wire::encode_frame(kId, wire::Reserve{.items = {{"a", "", 100}, {"b", "", 100}}})));
    must(connection->receive_reply<wire::ReserveReply>());
  }

  std::unique_ptr<Connection> connection;
  std::uint64_t session = 0;
};

Result<wire::NumberReply> send_write(const TestNode& test_node, const transport::Write& request) {
  const std::unique_ptr<Connection> connection = open_connection(test_node);
  const std::string value(100, 'v');
  transport::Payload payload;
  payload.add(std::as_bytes(std::span(value)));
  must(connection->send(request));
  static_cast<void>(connection->send_payload(payload));
  return connection->receive_reply<wire::NumberReply>();
}

TEST(Network, AWriteOutsideItsReservationIsRefused) {
  const TestNode test_node = listening_node();
  const Reserved reserved(test_node);
  const std::uint64_t session = reserved.session;
  constexpr std::uint64_t kId = Reserved::kId;
  const auto error_of = [&](const transport::Write& request) {
    return message_of(send_write(test_node, request));
  };
  EXPECT_THAT(error_of({session + 1, kId, 0, {100}}), HasSubstr("has ended"));
  EXPECT_THAT(error_of({session, kId + 1, 0, {100}}), HasSubstr("has ended"));
  EXPECT_THAT(error_of({session, kId, UINT32_MAX, {100}}), HasSubstr("no such values"));
  EXPECT_THAT(error_of({session, kId, 1, {100, 100}}), HasSubstr("no such values"));
  EXPECT_THAT(error_of({session, kId, 0, {UINT64_MAX}}), HasSubstr("not of the size"));
  EXPECT_EQ(error_of({session, kId, 0, {100}}), "no error");
  EXPECT_THAT(error_of({session, kId, 0, {100}}), HasSubstr("twice"));

  // A commit now would publish stale memory as the second value.
  EXPECT_THAT(message_of(reserved.connection->send_request(wire::Commit{kId})),
              HasSubstr("have not arrived"));
  EXPECT_THAT(message_of(reserved.connection->send_request(wire::Fetch{{1}})),
              HasSubstr("only a local client"));
  EXPECT_EQ(test_node.stat("memory_used_bytes"), 0);
  EXPECT_TRUE(put(test_node.client, "a", "value"));
}

TEST(Network, MemoryThatATransferIsFillingOutlastsItsSession) {
  const TestNode test_node = listening_node();
  std::optional<Reserved> reserved(test_node);
  std::unique_ptr<Connection> stalled = open_connection(test_node);
  must(stalled->send(transport::Write{reserved->session, Reserved::kId, 0, {100}}));
  // The probe fails on its second value's size until the stalled write has claimed the first value.
  const transport::Write probe{reserved->session, Reserved::kId, 0, {100, 1}};
  EXPECT_TRUE(
      eventually([&] { return message_of(send_write(test_node, probe)).ends_with("twice"); }));
  reserved.reset();
  EXPECT_TRUE(eventually([&] { return test_node.stat("clients") == 1; }));
  EXPECT_EQ(test_node.stat("reserved_bytes"), 256);
  stalled.reset();
  EXPECT_TRUE(eventually([&] { return test_node.stat("reserved_bytes") == 0; }));
}

TEST(Network, AReadGetsNoByteFromOutsideItsValue) {
  const TestNode test_node = listening_node();
  put(test_node.client, "key", "value");
  put(test_node.client, "next", "secret");
  const std::unique_ptr<Connection> connection = open_connection(test_node);
  const auto read = [&](std::uint64_t offset, std::uint64_t buffer_bytes) {
    std::string buffer(200, '.');
    const Target target = target_of(buffer);
    transport::ReadRequest request{{"key", offset, buffer_bytes, false}, {&target, 1}};
    must(transport::read_values(*connection, {}, std::array{&request}));
    return buffer.substr(0, buffer.find_last_not_of('.') + 1);
  };
  EXPECT_EQ(read(1, UINT64_MAX), "alue");
  EXPECT_EQ(read(64, 6), "");
  EXPECT_EQ(read(UINT64_MAX, UINT64_MAX), "");
}

TEST(Network, ANodeRefusesOtherVersionsNamingBoth) {
  const TestNode test_node = listening_node();
  const transport::IpAddress address =
      must(transport::resolve(must(transport::Endpoint::parse(address_of(test_node)))))[0];
  for (const std::uint32_t version : {1U, wire::kProtocolVersion + 1}) {
    Connection connection(must(transport::make_socket(address)), "the node");
    EXPECT_TRUE(::connect(connection.socket().descriptor.get(), address.get(), address.length) ==
                    0 ||
                errno == EINPROGRESS);
    // The hello of version 1 lacks the last two fields, which take five bytes.
    std::string hello = wire::encode_frame(0, transport::ClientHello{.version = version});
    hello.resize(hello.size() - 5);
    hello[0] = static_cast<char>(hello[0] - 5);
    must(connection.send_frame(hello));
    EXPECT_THAT(message_of(connection.receive_reply<transport::Challenge>()),
                HasSubstr(fmt::format("version {} and the node speaks version {}; install the same",
                                      version, wire::kProtocolVersion)));
  }
}

TEST(Network, AnUnknownRequestOrTrailingBytesLeaveTheConnectionUsable) {
  const TestNode test_node = listening_node();
  put(test_node.client, "key", "value");
  const std::unique_ptr<Connection> connection = open_connection(test_node);
  must(connection->send_frame(std::string("\0\0\0\0\x99\x99\0\0\0\0\0\0\0\0\0\0", 16)));
  EXPECT_THAT(message_of(connection->receive_reply<wire::NumberReply>()),
              HasSubstr("does not know this request"));
  std::string grown = wire::encode_frame(0, transport::Read{{}, {{"key"}}}) + "more";
  grown[0] = static_cast<char>(grown[0] + 4);
  must(connection->send_frame(grown));
  EXPECT_EQ(must(connection->receive_reply<transport::ReadChunk>()).items.at(0).size, 5);
}

TEST(Network, ThreadsThatRaceToCreateATokenGetTheSameOne) {
  const std::string path = must(transport::default_token_path("race/of/eight"));
  std::array<std::string, 8> tokens;
  std::vector<std::jthread> racers;
  for (std::string& token : tokens)
    racers.emplace_back([&] { token = must(transport::read_or_create_token(path)); });
  racers.clear();
  EXPECT_EQ(tokens[0].size(), 64);
  EXPECT_THAT(tokens, testing::Each(must(transport::read_token_file(path))));
  EXPECT_NE(must(transport::read_or_create_token(path + "2")), tokens[0]);
}

TEST(Network, OnlyADirectLoopbackConnectionIsUnencryptedByDefault) {
  const TestNode test_node = listening_node();
  EXPECT_FALSE(open_connection(test_node)->is_encrypted());
  EXPECT_TRUE(must(transport::ConnectionPool({.tls = true}).dial(address_of(test_node), {}, false))
                  ->is_encrypted());
  const TestNode strict({.memory_bytes = kMiB, .network = {.listen = "127.0.0.1:0", .tls = true}});
  EXPECT_TRUE(open_connection(strict)->is_encrypted());
}

TEST(Network, UcxMessagesFitTheReceiversMemory) {
  constexpr std::uint32_t kPage = transport::kMinDirectBytes;
  constexpr std::uint32_t kMaxBytes = transport::kMaxUcxMessageBytes;
  std::vector<std::byte> memory(4 * kMiB);
  const std::vector<Target> regions{
      {memory.data(), kPage, 2, 2 * std::ptrdiff_t{kPage}},  // Each gets a message.
      {memory.data() + kMiB, 100, 3, 200},                   // These share one.
      {memory.data() + (2 * kMiB), 1024, 1024, 1024}};       // Adjacent, so split by size.
  transport::Payload payload;
  payload.add(std::span<const Target>(regions), (2 * kPage) + 300 + kMiB);
  payload.add(std::span(memory).last(7));
  const std::vector<std::uint32_t> sizes = transport::choose_message_sizes(payload);
  EXPECT_THAT(sizes, testing::ElementsAre(kPage, kPage, 300, kMaxBytes - (2 * kPage) - 300,
                                          kMaxBytes, (2 * kPage) + 300, 7));
  transport::MessageCursor cursor(payload);
  for (const std::uint32_t size : sizes)
    EXPECT_EQ(must(cursor.next(size)).size(), size == 300 ? 3 : 1);
  EXPECT_TRUE(cursor.at_end());
  EXPECT_FALSE(cursor.next(1).ok());
  for (const std::uint32_t size : {0U, kMaxBytes + 1})
    EXPECT_FALSE(transport::MessageCursor(payload).next(size).ok());
}

TEST(Network, UcxWorkersAreBounded) {
  const transport::IpAddress loopback = must(transport::resolve({"127.0.0.1", 0}))[0];
  const std::shared_ptr<transport::Ucx> ucx = must(transport::open_ucx({}, loopback, 2));
  std::vector<std::unique_ptr<transport::UcxTransport>> transports;
  while (transports.size() < 2) transports.push_back(must(transport::make_ucx_transport(ucx)));
  EXPECT_THAT(message_of(transport::make_ucx_transport(ucx)),
              HasSubstr("2 connections use UCX already"));
  transports.pop_back();
  EXPECT_TRUE(transport::make_ucx_transport(ucx).ok());
}

// Returns requests that the node accepts, because they name the node itself as their sender.
std::vector<std::string> member_requests(const TestCluster& test_cluster) {
  using namespace cluster;
  const membership::Snapshot snapshot = must(
      must(membership::make_etcd_membership_store({{test_cluster.etcd.url()}}, "default"))->read());
  const std::uint64_t member = snapshot.members.at(0).incarnation;
  const Envelope envelope{digest_of({}, fmt::format("+{}", member)).high | 1U, member, member};
  const wire::Keys keys{{}, {"key", "other"}};
  const DirectoryEntry entry{{digest_of({}, "key")}, 5, true, {5, 9}};
  return {
      wire::encode_frame(0, ReplicaStat{envelope, keys}),
      wire::encode_frame(0, DirectoryLookup{envelope, {entry.digest}, {entry}, true, true, true}),
      wire::encode_frame(0, PublishEntries{envelope, {entry}}),
      wire::encode_frame(0, ConfirmUnchanged{envelope, {entry}}),
      wire::encode_frame(0, DeleteOlder{envelope, keys, {1, 2}}),
      wire::encode_frame(0, PullReplicas{envelope, {}, {{"key", "", {5, 9}, {}}}, true}),
      wire::encode_frame(0, AcquireLease{envelope, keys, LeaseId{1}, 10}),
      wire::encode_frame(0, ReleaseLease{envelope, keys, LeaseId{1}}),
      wire::encode_frame(0, SetReplicaPin{envelope, keys, {Pin::kSoft, 5}}),
      wire::encode_frame(0, ListLocal{envelope, {}, "k", 0}),
      wire::encode_frame(0, transport::Read{{}, {{"absent", 0, 5}}})};
}

TEST(Network, CorruptMemberRequestsNeverAffectOtherKeys) {
  const TestCluster test_cluster(1, kMiB);
  const TestNode& node = test_cluster.nodes[0];
  const Client unrelated = must(node.client.in_namespace("bystander"));
  put(unrelated, "key", "value", {.pin = Pin::kHard});
  const std::vector<std::string> samples = member_requests(test_cluster);
  std::unique_ptr<Connection> connection = open_connection(node);
  must(connection->send_frame(samples[0]));
  ASSERT_EQ(must(connection->receive_reply<cluster::ReplicaStatReply>()).items.size(), 2);

  Random random(0);
  for (int sent = 0; sent < 3000; ++sent) {
    std::string frame = samples[random.below(samples.size())];
    constexpr std::size_t kHead = sizeof(wire::FrameHeader);
    frame[kHead + random.below(frame.size() - kHead)] = static_cast<char>(random.below(256));
    if (!connection->send_frame(frame).ok() || !connection->receive().ok())
      connection = open_connection(node);
  }
  connection = open_connection(node);
  must(connection->send_frame(std::string(16, '\xff')));
  EXPECT_THAT(message_of(connection->receive()), HasSubstr("was closed"));
  EXPECT_TRUE(eventually([&] { return node.stat("reserved_bytes") == 0; }));
  EXPECT_EQ(get(unrelated, "key"), "value");
  EXPECT_TRUE(put(node.client, "later", "value"));
}

}  // namespace
}  // namespace tiffin::test
