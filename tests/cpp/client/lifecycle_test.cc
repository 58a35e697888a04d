// Tests puts, reads, reservations, leases, removal, namespaces and reconnection on one node.
#include "support.h"
#include "util/log.h"

namespace tiffin::test {
namespace {

void fill(const Reservation& reservation, char byte) {
  std::ranges::fill(reservation.bytes(), static_cast<std::byte>(byte));
}

TEST(PendingPut, TheFirstWriterWinsUnlessOverwriteIsAskedFor) {
  const TestNode test_node;
  EXPECT_TRUE(put(test_node.client, "key", "first"));
  EXPECT_FALSE(put(test_node.client, "key", "second"));
  EXPECT_EQ(get(test_node.client, "key"), "first");
  EXPECT_TRUE(put(test_node.client, "key", "third, and longer", {.overwrite = true}));
  EXPECT_EQ(get(test_node.connect(), "key"), "third, and longer");
  EXPECT_EQ(test_node.stat("memory_used_bytes"), kGranuleBytes);
}

TEST(PendingPut, KeysOfEveryLengthAreDistinct) {
  const TestNode test_node;
  for (std::size_t size = 1; size <= kMaxKeyBytes; ++size) {
    ASSERT_TRUE(put(test_node.client, std::string(size, '\0'), std::to_string(size)));
  }
  for (std::size_t size = 1; size <= kMaxKeyBytes; ++size) {
    ASSERT_EQ(get(test_node.client, std::string(size, '\0')), std::to_string(size));
    ASSERT_EQ(get(test_node.client, std::string(size - 1, '\0') + 'x'), std::nullopt);
  }
}

TEST(PendingPut, ABadItemFailsAlone) {
  const TestNode test_node;
  PutBatch puts;
  puts.add("", "v").add(std::string(kMaxKeyBytes + 1, 'k'), "v").add("empty", "");
  puts.add("huge", std::string(kMiB + 1, 'v')).add("child", "v", "parent").add("good", "v");
  const auto results = must(test_node.client.put_many(puts.items()));
  EXPECT_THAT(message_of(results[0]), HasSubstr("key is empty"));
  EXPECT_THAT(message_of(results[1]), HasSubstr("the limit is 1024"));
  EXPECT_THAT(message_of(results[2]), HasSubstr("'empty' is empty"));
  EXPECT_THAT(message_of(results[3]), HasSubstr("the whole store 1048576"));
  EXPECT_THAT(message_of(results[4]), HasSubstr("only a block"));
  EXPECT_TRUE(must(results[5]));
  EXPECT_EQ(test_node.stat("objects"), 1);
}

TEST(PendingPut, ABatchLargerThanTheStoreEvictsItsOwnStart) {
  const TestNode test_node;
  PutBatch puts;
  for (std::uint64_t n = 0; n < 100; ++n) puts.add(std::to_string(n), pattern(64 * kKiB, n));
  for (const auto& result : must(test_node.client.put_many(puts.items())))
    EXPECT_TRUE(must(result));
  EXPECT_EQ(get(test_node.client, "0"), std::nullopt);
  EXPECT_EQ(get(test_node.client, "99"), pattern(64 * kKiB, 99));
}

TEST(PendingPut, TheLastOverwriteInABatchWinsAlsoWhenAnEarlierOneHadToWait) {
  const TestNode test_node;
  PutBatch puts;
  puts.add("other", pattern(600 * kKiB, 0)).add("key", pattern(600 * kKiB, 1)).add("key", "last");
  must(test_node.client.put_many(puts.items(), {.overwrite = true}));
  EXPECT_EQ(get(test_node.client, "key"), "last");
}

TEST(PendingPut, AnAtomicPutWithABadItemOrNoSpaceStoresNothing) {
  const TestNode test_node;
  EXPECT_EQ(code_of(test_node.client.put_many(PutBatch().add("a", "v").add("", "v").items(),
                                              {.atomic = true})),
            Code::kInvalidArgument);
  put(test_node.client, "pinned", pattern(512 * kKiB, 0), {.pin = Pin::kHard});
  put(test_node.client, "bystander", "v");
  PutBatch puts;
  puts.add("a", pattern(300 * kKiB, 1)).add("b", pattern(300 * kKiB, 2));
  EXPECT_EQ(
      code_of(test_node.client.put_many(puts.items(), {.atomic = true, .wait_for_room = false})),
      Code::kStoreFull);
  EXPECT_EQ(test_node.stat("objects"), 2);
  EXPECT_EQ(test_node.stat("reserved_bytes"), 0);
}

TEST(Get, GathersScattersAndReadsRanges) {
  const TestNode test_node;
  const std::string head = "01234";
  const std::string tail = "56789";
  const std::vector<Source> pieces{source_of(head), source_of(tail)};
  must(test_node.client.put_many(std::vector<PutItem>{{"key", pieces}}));

  std::string first(3, '-');
  std::string rest(9, '-');
  std::string range(4, '-');
  std::string end(4, '-');
  std::string small(9, '-');
  const std::vector<Target> split{target_of(first), target_of(rest)};
  const std::array<Target, 3> single{target_of(range), target_of(end), target_of(small)};
  const auto results =
      must(test_node.client.get_many_into(std::vector<GetItem>{{"key", split},
                                                               {"key", {&single[0], 1}, 2},
                                                               {"key", {&single[1], 1}, 8},
                                                               {"key", {&single[2], 1}},
                                                               {"key", {&single[2], 1}, 11},
                                                               {"absent", split}}));
  EXPECT_EQ(must(results[0]), 10);
  EXPECT_EQ(first + "|" + rest + "|" + range + "|" + end, "012|3456789--|2345|89--");
  EXPECT_EQ(must(results[2]), 2);
  EXPECT_THAT(message_of(results[3]), HasSubstr("the buffer has 9 bytes"));
  EXPECT_THAT(message_of(results[4]), HasSubstr("past the end"));
  EXPECT_EQ(small, "---------");
  EXPECT_EQ(must(results[5]), std::nullopt);
  EXPECT_EQ(test_node.stat("hits"), 3);
  EXPECT_EQ(test_node.stat("misses"), 1);
}

TEST(Reservation, AnAbandonedOneCannotPublishALaterOne) {
  const TestNode test_node;
  Reservation first = must(test_node.client.reserve("key", 100)).value();
  fill(first, 'a');
  first.abort();
  Reservation second = must(test_node.client.reserve("key", 100)).value();
  fill(second, 'b');
  EXPECT_EQ(code_of(first.commit()), Code::kInvalidArgument);
  EXPECT_EQ(get(test_node.client, "key"), std::nullopt);
  EXPECT_TRUE(must(second.commit()));
  EXPECT_EQ(get(test_node.client, "key"), std::string(100, 'b'));
}

TEST(Reservation, OfTwoForOneKeyTheFirstCommitWinsAndOneCopyIsCharged) {
  const TestNode test_node;
  Reservation slow = must(test_node.client.reserve("key", 128)).value();
  Reservation fast = must(test_node.connect().reserve("key", 128)).value();
  fill(slow, 's');
  fill(fast, 'f');
  EXPECT_TRUE(must(fast.commit()));
  EXPECT_FALSE(must(slow.commit()));
  EXPECT_EQ(get(test_node.client, "key"), std::string(128, 'f'));
  EXPECT_EQ(test_node.stat("memory_used_bytes"), 128);
  EXPECT_FALSE(must(test_node.client.reserve("key", 128)).has_value());
}

TEST(View, OutlivesAForcedRemoveAndThenFreesItsSpace) {
  TestNode test_node;
  const std::string value = pattern(256 * kKiB, 1);
  put(test_node.client, "key", value);
  std::optional<View> view = must(test_node.connect().view("key"));
  EXPECT_TRUE(must(test_node.client.remove("key", true)));
  EXPECT_EQ(get(test_node.client, "key"), std::nullopt);
  test_node.churn();
  EXPECT_TRUE(text_of(view.value().bytes()) == value);
  EXPECT_EQ(test_node.stat("retired_bytes"), value.size());
  view.reset();
  EXPECT_TRUE(put(test_node.client, "everything", pattern(kMiB, 2)));
}

TEST(View, OutlivesItsClientAndItsNode) {
  std::optional<View> view;
  {
    const TestNode test_node;
    put(test_node.client, "key", "still here");
    view = must(test_node.client.view("key"));
    test_node.client.close();
  }
  EXPECT_EQ(text_of(view.value().bytes()), "still here");
}

TEST(View, TooManyOfOneValueAreRefusedAndLeaveNoReference) {
  const TestNode test_node;
  put(test_node.client, "key", "v");
  EXPECT_THAT(message_of(test_node.client.view_many(Names(40'000, "key"))),
              HasSubstr("32767 times"));
  EXPECT_TRUE(put(test_node.client, "everything", pattern(kMiB, 2)));
}

TEST(Lease, KeepsItsValuesWhileTwiceTheCapacityIsWritten) {
  TestNode test_node;
  for (const char* key : {"a", "b"})
    put(test_node.client, key, pattern(100 * kKiB, key[0] == 'a' ? 1 : 2));
  const Lease lease = must(test_node.client.lease(Names{"a", "absent", "b"}, 1h));
  EXPECT_EQ(lease.held(), (std::vector{true, false, true}));
  test_node.churn();
  EXPECT_EQ(get(test_node.client, "a"), pattern(100 * kKiB, 1));
  EXPECT_EQ(get(test_node.client, "b"), pattern(100 * kKiB, 2));
}

TEST(Lease, CountsReachZeroHoweverALeaseEnds) {
  const TestNode test_node;
  const Names keys{"a", "b", "c"};
  for (const std::string_view key : keys) put(test_node.client, key, "v");
  std::string buffer(1, '-');
  const Target target = target_of(buffer);
  const Lease unrelated = must(test_node.client.lease(Names{"a"}, 1h));
  for (int round = 0; round < 30; ++round) {
    const Lease lease = must(test_node.client.lease(Names{"a", "b", "c", "a"}, 1h));
    EXPECT_EQ(test_node.stat("leased_keys"), 4);
    if (round % 3 == 0) continue;  // The destructor ends this lease.
    for (int again = 0; again < 2; ++again) {
      must(test_node.client.get_many_into(std::vector<GetItem>{{"a", {&target, 1}}}, lease.id()));
      EXPECT_EQ(test_node.stat("leased_keys"), 3);
    }
    must(lease.release());
    must(lease.release());
  }
  EXPECT_EQ(test_node.stat("leased_keys"), 1);
  must(unrelated.release());
  EXPECT_EQ(test_node.stat("leases"), 0);
  EXPECT_TRUE(put(test_node.client, "everything", pattern(kMiB, 2), {.wait_for_room = false}));
}

TEST(Lease, EndsWithItsTimeAndWithItsConnection) {
  const TestNode test_node;
  put(test_node.client, "key", pattern(kMiB, 0));
  const Lease short_lease = must(test_node.client.lease(Names{"key"}, 20ms));
  EXPECT_TRUE(put(test_node.client, "next", pattern(kMiB, 1)));  // Waits for the lease to expire.

  const Client other = test_node.connect();
  const Lease orphan = must(other.lease(Names{"next"}, 1h));
  other.close();
  EXPECT_TRUE(put(test_node.client, "last", pattern(kMiB, 2)));
}

TEST(Lease, RefusesRemoveFollowsAnOverwriteAndYieldsToForce) {
  const TestNode test_node;
  put(test_node.client, "key", "old");
  const Lease lease = must(test_node.client.lease(Names{"key"}, 1h));
  EXPECT_EQ(code_of(test_node.client.remove("key")), Code::kLeased);
  put(test_node.client, "key", "new", {.overwrite = true});
  EXPECT_EQ(code_of(test_node.client.remove("key")), Code::kLeased);
  EXPECT_TRUE(must(test_node.client.remove("key", true)));
  EXPECT_EQ(test_node.stat("memory_used_bytes"), 0);
  put(test_node.client, "key", "unleased");
  EXPECT_TRUE(must(test_node.client.remove("key")));
  EXPECT_FALSE(must(test_node.client.remove("key")));
}

TEST(Namespace, InvalidationRemovesAllOfOneAndNothingOfAnother) {
  const TestNode test_node(4 * kMiB);
  const Client invalidated = must(test_node.client.in_namespace("stale"));
  PutBatch puts;
  for (int n = 0; n < 10'000; ++n) puts.add(std::to_string(n), "old");
  must(invalidated.put_many(puts.items(), {.pin = Pin::kHard}));
  put(invalidated.with_kind(KeyKind::kBlock), "0", "block");
  put(test_node.client, "0", "other");
  const Lease lease = must(invalidated.lease(Names{"1"}, 1h));
  Reservation slow = must(invalidated.reserve("slow", 10)).value();

  EXPECT_EQ(must(invalidated.invalidate()), 10'001);
  EXPECT_EQ(get(invalidated, "1"), std::nullopt);
  EXPECT_EQ(get(invalidated.with_kind(KeyKind::kBlock), "0"), std::nullopt);
  EXPECT_TRUE(put(invalidated, "0", "new"));
  must(slow.commit());
  EXPECT_EQ(get(invalidated, "slow"), std::nullopt);
  EXPECT_EQ(get(invalidated, "0"), "new");
  EXPECT_EQ(get(test_node.client, "0"), "other");
  EXPECT_EQ(test_node.stat("objects"), 2);
  EXPECT_TRUE(eventually([&] { return test_node.stat("memory_used_bytes") == 2 * kGranuleBytes; }));
}

TEST(Session, ALostConnectionAndTheReconnectionAreLoggedOnce) {
  std::atomic<int> lost = 0;
  std::atomic<int> reconnected = 0;
  const LogSink sink(LogLevel::kInfo, [&](LogLevel /*level*/, std::string_view message) {
    lost += message.starts_with("lost the connection") && message.ends_with("see its log");
    reconnected += message.starts_with("reconnected");
  });
  const TemporaryFolder folder;
  const NodeOptions options{.memory_bytes = kMiB, .socket_path = folder.path() + "/socket"};
  std::optional<Node> node = must(Node::start(options));
  const Client client = must(Client::connect(node->address(), {.timeout = 60s}));
  for (int restart = 0; restart < 3; ++restart) {
    node.reset();
    EXPECT_TRUE(eventually([&] { return lost > 0; }));
    node.emplace(must(Node::start(options)));
    EXPECT_TRUE(put(client, "key", "value"));
  }
  EXPECT_EQ(lost, 1);
  EXPECT_EQ(reconnected, 1);
}

TEST(List, FindsEachKeyOfItsScopeOnce) {
  const TestNode test_node(4 * kMiB);
  PutBatch puts;
  for (int n = 0; n < 10'000; ++n)
    puts.add((n % 2 == 0 ? "even-" : "odd-") + std::to_string(n), "v");
  must(test_node.client.put_many(puts.items()));
  put(must(test_node.client.in_namespace("other")), "even-x", "v");
  EXPECT_EQ(must(test_node.client.list("even-", 100'000)).size(), 5000);
  EXPECT_EQ(must(test_node.client.list("", 7)).size(), 7);
}

}  // namespace
}  // namespace tiffin::test
