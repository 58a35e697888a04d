// Tests the protocol on a node's TCP port with hand-made frames, and the transport's parts.
#include "cluster_rig.h"
#include "protocol/transport/links.h"
#include "protocol/transport/reading.h"
#include "protocol/transport/secret.h"
#include "protocol/transport/ucx_messages.h"
#include "server/cluster/messages.h"
#include "server/membership/roster.h"

namespace tiffin::test {
namespace {

using net::Link;

// A session with a reservation of two values, of 100 bytes each.
struct Reserved {
  static constexpr std::uint64_t kId = 7;

  explicit Reserved(const Rig& rig) : link(dial(rig, true)) {
    must(link->send(wire::Hello{}));
    session = must(link->await<wire::Welcome>()).session;
    must(link->send_frame(
        wire::frame_of(kId, wire::Reserve{.items = {{"a", "", 100}, {"b", "", 100}}})));
    must(link->await<wire::Grants>());
  }

  std::unique_ptr<Link> link;
  std::uint64_t session = 0;
};

Result<wire::Number> fill(const Rig& rig, const net::Fill& request) {
  const std::unique_ptr<Link> link = dial(rig);
  const std::string value(100, 'v');
  net::Payload payload;
  payload.add(std::as_bytes(std::span(value)));
  must(link->send(request));
  static_cast<void>(link->send_payload(payload));
  return link->await<wire::Number>();
}

TEST(Network, AWriteOutsideItsReservationIsRefused) {
  const Rig rig = listening();
  const Reserved reserved(rig);
  const std::uint64_t session = reserved.session;
  constexpr std::uint64_t kId = Reserved::kId;
  const auto refusal = [&](const net::Fill& request) { return message_of(fill(rig, request)); };
  EXPECT_THAT(refusal({session + 1, kId, 0, {100}}), HasSubstr("has ended"));
  EXPECT_THAT(refusal({session, kId + 1, 0, {100}}), HasSubstr("has ended"));
  EXPECT_THAT(refusal({session, kId, UINT32_MAX, {100}}), HasSubstr("no such values"));
  EXPECT_THAT(refusal({session, kId, 1, {100, 100}}), HasSubstr("no such values"));
  EXPECT_THAT(refusal({session, kId, 0, {UINT64_MAX}}), HasSubstr("not of the size"));
  EXPECT_EQ(refusal({session, kId, 0, {100}}), "no error");
  EXPECT_THAT(refusal({session, kId, 0, {100}}), HasSubstr("twice"));

  // A commit now would publish stale memory as the second value.
  EXPECT_THAT(message_of(reserved.link->ask(wire::Commit{kId})), HasSubstr("have not arrived"));
  EXPECT_THAT(message_of(reserved.link->ask(wire::Fetch{{1}})), HasSubstr("only a local client"));
  EXPECT_EQ(rig.stat("memory_used_bytes"), 0);
  EXPECT_TRUE(put(rig.client, "a", "value"));
}

TEST(Network, MemoryThatATransferIsFillingOutlastsItsSession) {
  const Rig rig = listening();
  std::optional<Reserved> reserved(rig);
  std::unique_ptr<Link> stalled = dial(rig);
  must(stalled->send(net::Fill{reserved->session, Reserved::kId, 0, {100}}));
  // The probe fails on its second value's size until the stalled write has claimed the first value.
  const net::Fill probe{reserved->session, Reserved::kId, 0, {100, 1}};
  EXPECT_TRUE(eventually([&] { return message_of(fill(rig, probe)).ends_with("twice"); }));
  reserved.reset();
  EXPECT_TRUE(eventually([&] { return rig.stat("clients") == 1; }));
  EXPECT_EQ(rig.stat("reserved_bytes"), 256);
  stalled.reset();
  EXPECT_TRUE(eventually([&] { return rig.stat("reserved_bytes") == 0; }));
}

TEST(Network, AReadGetsNoByteFromOutsideItsValue) {
  const Rig rig = listening();
  put(rig.client, "key", "value");
  put(rig.client, "next", "secret");
  const std::unique_ptr<Link> link = dial(rig);
  const auto read = [&](std::uint64_t offset, std::uint64_t room) {
    std::string buffer(200, '.');
    const Target target = target_of(buffer);
    net::Want want{{"key", offset, room, false}, {&target, 1}};
    must(net::read_values(*link, {}, std::array{&want}));
    return buffer.substr(0, buffer.find_last_not_of('.') + 1);
  };
  EXPECT_EQ(read(1, UINT64_MAX), "alue");
  EXPECT_EQ(read(64, 6), "");
  EXPECT_EQ(read(UINT64_MAX, UINT64_MAX), "");
}

TEST(Network, ANodeRefusesOtherVersionsNamingBoth) {
  const Rig rig = listening();
  const net::IpAddress address = must(net::resolve(must(net::Endpoint::parse(address_of(rig)))))[0];
  for (const std::uint32_t version : {1U, wire::kProtocolVersion + 1}) {
    Link link(must(net::make_socket(address)), "the node");
    EXPECT_TRUE(::connect(link.socket().get(), address.get(), address.length) == 0 ||
                errno == EINPROGRESS);
    // The hello of version 1 lacks the last two fields, which take five bytes.
    std::string hello = wire::frame_of(0, net::Knock{.version = version});
    hello.resize(hello.size() - 5);
    hello[0] = static_cast<char>(hello[0] - 5);
    must(link.send_frame(hello));
    EXPECT_THAT(message_of(link.await<net::Challenge>()),
                HasSubstr(fmt::format("version {} and the node speaks version {}; install the same",
                                      version, wire::kProtocolVersion)));
  }
}

TEST(Network, AnUnknownRequestOrTrailingBytesLeaveTheConnectionUsable) {
  const Rig rig = listening();
  put(rig.client, "key", "value");
  const std::unique_ptr<Link> link = dial(rig);
  must(link->send_frame(std::string("\0\0\0\0\x99\x99\0\0\0\0\0\0\0\0\0\0", 16)));
  EXPECT_THAT(message_of(link->await<wire::Number>()), HasSubstr("does not know this request"));
  std::string grown = wire::frame_of(0, net::Read{{}, {{"key"}}}) + "more";
  grown[0] = static_cast<char>(grown[0] + 4);
  must(link->send_frame(grown));
  EXPECT_EQ(must(link->await<net::Parcel>()).items.at(0).size, 5);
}

TEST(Network, ThreadsThatRaceToCreateATokenGetTheSameOne) {
  const std::string path = must(net::default_token_path("race/of/eight"));
  std::array<std::string, 8> tokens;
  std::vector<std::jthread> racers;
  for (std::string& token : tokens)
    racers.emplace_back([&] { token = must(net::read_or_create_token(path)); });
  racers.clear();
  EXPECT_EQ(tokens[0].size(), 64);
  EXPECT_THAT(tokens, testing::Each(must(net::read_token_file(path))));
  EXPECT_NE(must(net::read_or_create_token(path + "2")), tokens[0]);
}

TEST(Network, OnlyADirectLoopbackConnectionIsUnencryptedByDefault) {
  const Rig rig = listening();
  EXPECT_FALSE(dial(rig)->is_encrypted());
  EXPECT_TRUE(must(net::Links({.tls = true}).dial(address_of(rig), {}, false))->is_encrypted());
  const Rig strict({.memory_bytes = kMiB, .network = {.listen = "127.0.0.1:0", .tls = true}});
  EXPECT_TRUE(dial(strict)->is_encrypted());
}

TEST(Network, UcxMessagesFitTheReceiversMemory) {
  constexpr std::uint32_t kPage = net::kMinDirectBytes;
  constexpr std::uint32_t kMaxBytes = net::kMaxUcxMessageBytes;
  std::vector<std::byte> memory(4 * kMiB);
  const std::vector<Target> regions{
      {memory.data(), kPage, 2, 2 * std::ptrdiff_t{kPage}},  // Each gets a message.
      {memory.data() + kMiB, 100, 3, 200},                   // These share one.
      {memory.data() + (2 * kMiB), 1024, 1024, 1024}};       // Adjacent, so split by size.
  net::Payload payload;
  payload.add(std::span<const Target>(regions), (2 * kPage) + 300 + kMiB);
  payload.add(std::span(memory).last(7));
  const std::vector<std::uint32_t> sizes = net::choose_message_sizes(payload);
  EXPECT_THAT(sizes, testing::ElementsAre(kPage, kPage, 300, kMaxBytes - (2 * kPage) - 300,
                                          kMaxBytes, (2 * kPage) + 300, 7));
  net::MessageCursor cursor(payload);
  for (const std::uint32_t size : sizes)
    EXPECT_EQ(must(cursor.take(size)).size(), size == 300 ? 3 : 1);
  EXPECT_TRUE(cursor.at_end());
  EXPECT_FALSE(cursor.take(1).ok());
  for (const std::uint32_t size : {0U, kMaxBytes + 1})
    EXPECT_FALSE(net::MessageCursor(payload).take(size).ok());
}

TEST(Network, UcxWorkersAreBounded) {
  const net::IpAddress loopback = must(net::resolve({"127.0.0.1", 0}))[0];
  const std::shared_ptr<net::Ucx> ucx = must(net::open_ucx({}, loopback, 2));
  std::vector<std::unique_ptr<net::UcxCarrier>> carriers;
  while (carriers.size() < 2) carriers.push_back(must(net::make_ucx_carrier(ucx)));
  EXPECT_THAT(message_of(net::make_ucx_carrier(ucx)), HasSubstr("2 connections use UCX already"));
  carriers.pop_back();
  EXPECT_TRUE(net::make_ucx_carrier(ucx).ok());
}

// Returns requests that the node accepts, because they name the node itself as their sender.
std::vector<std::string> member_requests(const ClusterRig& test_cluster) {
  using namespace cluster;
  const roster::Snapshot snapshot =
      must(must(roster::make_etcd_roster({{test_cluster.etcd.url()}}, "default"))->read());
  const std::uint64_t member = snapshot.members.at(0).incarnation;
  const Envelope envelope{digest_of({}, fmt::format("+{}", member)).high | 1U, member, member};
  const wire::Keys keys{{}, {"key", "other"}};
  const Entry entry{{digest_of({}, "key")}, 5, true, {5, 9}};
  return {wire::frame_of(0, Probe{envelope, keys}),
          wire::frame_of(0, Look{envelope, {entry.digest}, {entry}, true, true, true}),
          wire::frame_of(0, Publish{envelope, {entry}}),
          wire::frame_of(0, Confirm{envelope, {entry}}),
          wire::frame_of(0, Drop{envelope, keys, {1, 2}}),
          wire::frame_of(0, Pull{envelope, {}, {{"key", "", {5, 9}, {}}}, true}),
          wire::frame_of(0, Share{envelope, keys}),
          wire::frame_of(0, Hold{envelope, keys, LeaseId{1}, 10}),
          wire::frame_of(0, Unhold{envelope, keys, LeaseId{1}}),
          wire::frame_of(0, Repin{envelope, keys, {Pin::kSoft, 5}}),
          wire::frame_of(0, ListHere{envelope, {}, "k", 0}),
          wire::frame_of(0, net::Read{{}, {{"absent", 0, 5}}})};
}

TEST(Network, CorruptMemberRequestsNeverAffectOtherKeys) {
  const ClusterRig test_cluster(1, kMiB);
  const Rig& node = test_cluster.nodes[0];
  const Client bystander = must(node.client.in_namespace("bystander"));
  put(bystander, "key", "value", {.pin = Pin::kHard});
  const std::vector<std::string> samples = member_requests(test_cluster);
  std::unique_ptr<Link> link = dial(node);
  must(link->send_frame(samples[0]));
  ASSERT_EQ(must(link->await<cluster::Findings>()).items.size(), 2);

  Random random(0);
  for (int sent = 0; sent < 3000; ++sent) {
    std::string frame = samples[random.below(samples.size())];
    constexpr std::size_t kHead = sizeof(wire::FrameHeader);
    frame[kHead + random.below(frame.size() - kHead)] = static_cast<char>(random.below(256));
    if (!link->send_frame(frame).ok() || !link->receive().ok()) link = dial(node);
  }
  link = dial(node);
  must(link->send_frame(std::string(16, '\xff')));
  EXPECT_THAT(message_of(link->receive()), HasSubstr("was closed"));
  EXPECT_TRUE(eventually([&] { return node.stat("reserved_bytes") == 0; }));
  EXPECT_EQ(get(bystander, "key"), "value");
  EXPECT_TRUE(put(node.client, "later", "value"));
}

}  // namespace
}  // namespace tiffin::test
