// Tests the protocol on the Unix socket with hand-made frames, including malformed ones.
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "fake_numa.h"
#include "protocol/shm/reader_table.h"
#include "protocol/wire/messages.h"
#include "protocol/wire/socket.h"
#include "protocol/wire/stream.h"
#include "server/node/listener.h"
#include "support.h"
#include "util/shared_memory.h"

namespace tiffin::test {
namespace {

class Peer {
 public:
  explicit Peer(Fd socket) : stream_(std::move(socket)) {}
  explicit Peer(const TestNode& test_node)
      : Peer(must(wire::connect_to(test_node.node.address()))) {}

  void send_bytes(std::string_view bytes) {
    stream_.queue_encoded(bytes);
    stream_.flush();
  }

  template <class Message>
  void send(std::uint64_t id, const Message& message) {
    stream_.queue(id, message);
    stream_.flush();
  }

  template <class Message>
  Message receive() {
    std::optional<wire::Frame> frame;
    while (!(frame = stream_.next_frame())) {
      pollfd socket{stream_.socket().get(), POLLIN, 0};
      if (::poll(&socket, 1, 30'000) != 1 || !stream_.receive(&files)) {
        throw std::runtime_error("no reply");
      }
    }
    if (frame->type != Message::kType) throw std::runtime_error("a reply of another type");
    return wire::decode<Message>(frame->body).value();
  }

  void handshake() {
    send(1, wire::Hello{});
    receive<wire::Welcome>();
  }

  std::vector<Fd> files;

 private:
  wire::Stream stream_;
};

wire::Reserve reserve(std::uint64_t size) { return {.items = {{"key", "", size}}}; }

TEST(Protocol, ANodeRefusesOtherVersionsNamingBoth) {
  const TestNode test_node;
  for (const std::uint32_t version : {wire::kProtocolVersion - 1, wire::kProtocolVersion + 1}) {
    Peer peer(test_node);
    peer.send(1, wire::Hello{.version = version});
    const std::string message = peer.receive<wire::ErrorReply>().message;
    EXPECT_THAT(message, HasSubstr(fmt::format("client speaks protocol version {}", version)));
    EXPECT_THAT(message, HasSubstr(fmt::format("speaks version {}", wire::kProtocolVersion)));
    EXPECT_TRUE(peer.files.empty());
  }
}

TEST(Protocol, AClientRefusesOtherVersionsNamingBoth) {
  const auto listener = must(node::Listener::open("", 0600));
  const std::jthread newer_node([&] {
    pollfd socket{listener->socket().get(), POLLIN, 0};
    ::poll(&socket, 1, 30'000);
    Peer peer(must(listener->accept()));
    peer.receive<wire::Hello>();
    peer.send(1, wire::Welcome{.version = 77});
  });
  EXPECT_THAT(
      message_of(Client::connect(listener->address(), {.timeout = 30s})),
      HasSubstr(fmt::format("version {} and the node speaks version 77", wire::kProtocolVersion)));
}

TEST(Protocol, ALateCommitCannotPublishAnotherWrite) {
  const TestNode test_node;
  Peer peer(test_node);
  peer.handshake();
  peer.send(2, reserve(100));
  const std::uint64_t first = peer.receive<wire::ReserveReply>().items[0].offset;
  peer.send(3, wire::Cancel{2});
  peer.send(4, reserve(100));
  EXPECT_EQ(peer.receive<wire::ReserveReply>().items[0].offset, first);
  peer.send(5, wire::Commit{2});
  EXPECT_THAT(peer.receive<wire::ErrorReply>().message, HasSubstr("has ended"));

  Peer other_peer(test_node);
  other_peer.handshake();
  other_peer.send(2, wire::Commit{4});
  other_peer.receive<wire::ErrorReply>();
  EXPECT_EQ(get(test_node.client, "key"), std::nullopt);
}

TEST(Protocol, AReservationAndAFetchEachNameANumaNode) {
  const FakeNuma numa({{600, kGiB}, {601, kGiB}});
  const TemporaryFolder folder;
  const TestNode test_node(
      {.memory_bytes = 8 * kMiB, .disks = {{folder.path(), kMiB}}, .numa_system = &numa});
  Peer peer(test_node);
  peer.handshake();
  wire::Reserve request = reserve(1024);
  request.preferred_numa_node = 600;
  peer.send(2, request);
  EXPECT_EQ(peer.receive<wire::ReserveReply>().items[0].offset, 0);
  peer.send(3, wire::Commit{2});
  peer.receive<wire::Outcomes>();
  ASSERT_TRUE(must(must(test_node.client.demote(Names{"key"}))[0]));

  // The key has one of the first entries of the index.
  peer.send(4, wire::Fetch{.slots = {1, 2, 3}, .preferred_numa_node = 601});
  ASSERT_TRUE(eventually([&] { return test_node.stat("promotions") == 1; }));
  EXPECT_THAT(must(test_node.client.metrics()), HasSubstr("used_bytes{numa_node=\"601\"} 1024\n"));
}

TEST(Protocol, AnOversizedFrameEndsOneSessionWhoseMemoryStaysUntilItDisconnects) {
  const TestNode test_node;
  std::optional<Peer> peer(test_node);
  peer->handshake();
  peer->send(2, reserve(1024));
  peer->receive<wire::ReserveReply>();
  peer->send_bytes(std::string(16, '\xff'));
  EXPECT_THAT(peer->receive<wire::ErrorReply>().message, HasSubstr("exceeds"));
  EXPECT_EQ(test_node.stat("reserved_bytes"), 1024);
  peer.reset();
  EXPECT_TRUE(eventually([&] { return test_node.stat("memory_used_bytes") == 0; }));
}

TEST(Protocol, CorruptFramesNeverAffectOtherClients) {
  const TestNode test_node;
  put(must(test_node.client.in_namespace("bystander")), "key", "value", {.pin = Pin::kHard});
  const wire::Keys keys{{}, {"key", "other"}};
  std::vector<std::string> samples(9);
  wire::append_frame(samples[0], 2, reserve(4096));
  wire::append_frame(samples[1], 3, wire::Commit{2});
  wire::append_frame(samples[2], 4, wire::Remove{keys, true});
  wire::append_frame(samples[3], 5, wire::Lease{keys, 1, 1000});
  wire::append_frame(samples[4], 6, wire::SetPin{keys, {Pin::kSoft, 1000}});
  wire::append_frame(samples[5], 7, wire::Wait{{}, "key"});
  wire::append_frame(samples[6], 8, wire::List{{}, "k", 0});
  wire::append_frame(samples[7], 9, wire::EndLease{keys, LeaseId{1}});
  wire::append_frame(samples[8], 10, wire::Cancel{2});
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    Random random(seed);
    Peer peer(test_node);
    peer.handshake();
    for (int sent = 0; sent < 30; ++sent) {
      std::string frame = samples[random.below(samples.size())];
      if (random.one_in(3))
        frame[random.below(frame.size())] = static_cast<char>(random.below(256));
      peer.send_bytes(frame);
    }
  }
  EXPECT_TRUE(eventually([&] { return test_node.stat("clients") == 1; }));
  for (const char* name : {"reserved_bytes", "leases", "waiting_calls"}) {
    EXPECT_EQ(test_node.stat(name), 0) << name;
  }
  EXPECT_EQ(get(must(test_node.client.in_namespace("bystander")), "key"), "value");
}

TEST(Protocol, AClientCanNeitherWriteTheIndexNorShrinkWhatItMaps) {
  TestNode test_node;
  std::optional<Peer> peer(test_node);
  peer->handshake();
  EXPECT_FALSE(Mapping::map(peer->files[1], Access::kReadWrite).ok());
  for (std::size_t file = 0; file < 3; ++file)
    EXPECT_NE(::ftruncate(peer->files[file].get(), 0), 0);

  const Mapping own_table = must(Mapping::map(peer->files[2], Access::kReadWrite));
  std::memcpy(own_table.data(), pattern(own_table.size(), 0).data(), own_table.size());
  EXPECT_TRUE(put(test_node.client, "key", "value"));
  peer.reset();
  test_node.churn();
}

TEST(Protocol, StrayWritesToAClientsTableNeitherLowerNorInflateTheCounters) {
  const TestNode test_node;
  put(test_node.client, "key", "value");
  get(test_node.client, "key");
  Peer peer(test_node);
  peer.handshake();
  const Mapping own_table = must(Mapping::map(peer.files[2], Access::kReadWrite));
  shm::ReaderTable reader_table(must(Mapping::map(peer.files[2], Access::kReadWrite)),
                                must(EventFd::create()));
  shm::ReadCounters one;
  one.add_key(shm::LookupResult::kMemory);
  ASSERT_TRUE(reader_table.count("", one));
  EXPECT_EQ(test_node.stat("hits"), 2);
  std::memcpy(own_table.data(), pattern(own_table.size(), 0).data(), own_table.size());
  EXPECT_EQ(test_node.stat("hits"), 2);
  std::memset(own_table.data(), 0, own_table.size());
  EXPECT_EQ(test_node.stat("hits"), 2);
  ASSERT_TRUE(reader_table.count("", one));
  EXPECT_EQ(test_node.stat("hits"), 3);
}

TEST(Protocol, CountsOutOfRangeAreSkippedAndNoneWrapsAround) {
  const TestNode test_node;
  Peer peer(test_node);
  peer.handshake();
  peer.send(2, wire::Count{.reads = {{200, 1}, {0, UINT64_MAX}, {0, 5}},
                           .calls = {{200, 0, 1}, {0, 200, 1}, {0, 0, UINT64_MAX}}});
  peer.send(3, wire::GetStats{});
  peer.receive<wire::StatsReply>();
  EXPECT_EQ(test_node.stat("hits"), UINT64_MAX);
  EXPECT_EQ(test_node.stat("misses"), 0);
  EXPECT_EQ(test_node.stat("calls"), 1);
}

TEST(Protocol, WaitsForEventsAreBoundedAndEndWithTheirClient) {
  const TestNode test_node;
  std::optional<Peer> peer(test_node);
  peer->handshake();
  std::string frames;
  for (std::uint64_t id = 2; id < 2 + 257; ++id)
    wire::append_frame(frames, id, wire::ReadEvents{.wait_ms = 60'000});
  peer->send_bytes(frames);
  EXPECT_THAT(peer->receive<wire::ErrorReply>().message, HasSubstr("256 calls wait for events"));
  peer.reset();
  EXPECT_TRUE(eventually([&] { return test_node.stat("waiting_subscribers") == 0; }));
}

TEST(Socket, IsPrivateByDefaultAndNeverTakenFromARunningNode) {
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/socket";
  {
    const TestNode test_node({.memory_bytes = kMiB, .socket_path = path});
    struct stat status{};
    ASSERT_EQ(::stat(path.c_str(), &status), 0);
    EXPECT_EQ(status.st_mode & 0777U, 0600);
    EXPECT_THAT(message_of(Node::start({.memory_bytes = kMiB, .socket_path = path})),
                HasSubstr(fmt::format("another node (pid {})", ::getpid())));
    EXPECT_TRUE(put(test_node.connect(), "key", "value"));
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));

  std::ofstream(path) << "precious";
  EXPECT_THAT(message_of(Node::start({.memory_bytes = kMiB, .socket_path = path})),
              HasSubstr("is not a socket"));
  EXPECT_EQ(std::filesystem::file_size(path), 8);
}

}  // namespace
}  // namespace tiffin::test
