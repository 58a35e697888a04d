// Tests reads of one value over several connections.
#include "client/striped_reads.h"

#include "test_cluster.h"

namespace tiffin::test {
namespace {

using client::StripedReads;

TestNode large_node() {
  return TestNode({.memory_bytes = 96 * kMiB, .network = {.listen = "127.0.0.1:0"}});
}

Client with_four_streams(const TestNode& test_node) {
  return must(Client::connect(test_node.node.network_address(), {.timeout = 60s, .streams = 4}));
}

// Returns the MiB of each request of each stream, for values of these MiB.
std::vector<std::vector<std::uint64_t>> divide(const std::vector<std::uint64_t>& sizes,
                                               std::uint64_t share, bool may_stripe = true) {
  const Target nowhere{nullptr, kGiB};
  std::deque<transport::ReadRequest> requests;
  StripedReads reads(share * kMiB);
  for (const std::uint64_t size : sizes) {
    requests.push_back({{.buffer_bytes = size * kMiB}, {&nowhere, 1}});
    reads.add(requests.back(), size * kMiB, may_stripe);
  }
  std::vector<std::vector<std::uint64_t>> streams;
  for (const StripedReads::Stream& stream : reads.streams()) {
    streams.emplace_back();
    for (const transport::ReadRequest* request : stream.requests)
      streams.back().push_back(request->item.buffer_bytes / kMiB);
  }
  return streams;
}

TEST(StripedReads, ConnectionsGetEqualSharesAndNoStripeIsShort) {
  using Streams = std::vector<std::vector<std::uint64_t>>;
  EXPECT_EQ(divide({64}, 16), (Streams{{16}, {16}, {16}, {16}}));
  EXPECT_EQ(divide({32, 32, 32}, 24), (Streams{{24}, {8, 16}, {16, 8}, {24}}));
  EXPECT_EQ(divide({1, 1, 1, 1}, 2), (Streams{{1, 1}, {1, 1}}));
  EXPECT_EQ(divide({17, 15}, 16), (Streams{{17}, {15}}));
  EXPECT_EQ(divide({3}, 1), (Streams{{3}}));
  EXPECT_EQ(divide({64}, 16, false), (Streams{{64}}));
}

TEST(StripedReads, EveryByteArrivesOnceAndInItsPlace) {
  const TestNode test_node = large_node();
  const Client client = with_four_streams(test_node);
  Random random(1);
  for (std::size_t round = 0; round < 4; ++round) {
    const std::size_t run_bytes = 1000 + random.below(3 * kMiB);
    const std::size_t runs = (9 * kMiB / run_bytes) + 1;
    const std::size_t offset = round % 2 * random.below(kMiB);
    const std::string value = pattern(offset + (runs * run_bytes) - random.below(1000), round);
    put(test_node.client, "large", value, {.overwrite = true});
    std::string buffer(runs * (run_bytes + 7), '-');
    std::string expected = buffer;
    for (std::size_t run = 0; run < runs; ++run)
      value.copy(&expected[run * (run_bytes + 7)], run_bytes, offset + (run * run_bytes));

    const Target target{target_of(buffer).data, run_bytes, runs,
                        static_cast<std::ptrdiff_t>(run_bytes + 7)};
    GetItem item{"large", {&target, 1}};
    if (offset != 0) item.offset = offset;
    const std::uint64_t sent_before = test_node.stat("sent_bytes");
    EXPECT_EQ(must(must(client.get_many_into({&item, 1}))[0]), value.size() - offset);
    EXPECT_TRUE(buffer == expected);
    EXPECT_EQ(test_node.stat("sent_bytes") - sent_before, value.size() - offset);
    EXPECT_TRUE(get(client, "large") == value);
  }
}

// Reads a value of 8 MiB in two stripes, and calls `between` after the first. Returns the size
// that the read reports, and the bytes that the node sent.
std::pair<std::uint64_t, std::uint64_t> read_with(
    const std::function<void(const Client&)>& between) {
  const TestNode test_node = large_node();
  std::string buffer = pattern(8 * kMiB, 0);
  put(test_node.client, "key", buffer);
  const Target target = target_of(buffer);
  transport::ReadRequest request{{.key = "key", .buffer_bytes = buffer.size()}, {&target, 1}};
  StripedReads reads(4 * kMiB);
  reads.add(request, buffer.size(), true);
  const std::unique_ptr<transport::Connection> connection = open_connection(test_node);
  must(transport::read_values(*connection, {}, reads.streams().at(0).requests));
  between(test_node.client);
  must(transport::read_values(*connection, {}, reads.streams().at(1).requests));
  reads.join();
  return {request.size, test_node.stat("sent_bytes")};
}

TEST(StripedReads, StripesOfDifferentValuesAreNotJoined) {
  using Outcome = std::pair<std::uint64_t, std::uint64_t>;
  EXPECT_EQ(read_with([](const Client&) {}), Outcome(8 * kMiB, 8 * kMiB));
  EXPECT_EQ(read_with([](const Client& client) { must(client.remove("key")); }),
            Outcome(0, 4 * kMiB));
  // After some overwrites, the new value has the old one's slot and address.
  for (std::size_t overwrites = 1; overwrites <= 3; ++overwrites) {
    const auto overwrite = [&](const Client& client) {
      for (std::size_t i = 1; i <= overwrites; ++i) {
        EXPECT_TRUE(eventually([&] { return stat(client, "memory_used_bytes") == 8 * kMiB; }));
        put(client, "key", pattern(8 * kMiB, i), {.overwrite = true});
      }
    };
    EXPECT_EQ(read_with(overwrite), Outcome(0, 8 * kMiB));
  }
  const auto enlarge = [](const Client& client) {
    put(client, "key", pattern(9 * kMiB, 1), {.overwrite = true});
  };
  EXPECT_EQ(read_with(enlarge), Outcome(0, 4 * kMiB));
}

TEST(StripedReads, AValueThatIsReplacedContinuallyIsReadWhole) {
  const TestNode test_node = large_node();
  const Client client = with_four_streams(test_node);
  const std::array values{pattern(8 * kMiB, 0), pattern(8 * kMiB, 1)};
  put(test_node.client, "key", values[0]);
  const std::jthread writer([&](const std::stop_token& stop) {
    for (std::size_t i = 1; !stop.stop_requested(); ++i)
      put(test_node.client, "key", values[i % 2], {.overwrite = true});
  });
  std::string buffer(8 * kMiB, '-');
  for (std::size_t round = 0; round < 20; ++round) {
    ASSERT_EQ(must(client.get_into("key", target_of(buffer))), buffer.size());
    ASSERT_TRUE(buffer == values[0] || buffer == values[1]);
  }
}

}  // namespace
}  // namespace tiffin::test
