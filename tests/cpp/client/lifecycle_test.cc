// Tests puts, reads, reservations, leases, removal, namespaces and reconnection on one node.
#include "support.h"
#include "util/log.h"

namespace tiffin::test {
namespace {

void fill(const Reservation& reservation, char byte) {
  std::ranges::fill(reservation.bytes(), static_cast<std::byte>(byte));
}

TEST(Put, TheFirstWriterWinsUnlessOverwriteIsAskedFor) {
  const Rig rig;
  EXPECT_TRUE(put(rig.client, "key", "first"));
  EXPECT_FALSE(put(rig.client, "key", "second"));
  EXPECT_EQ(get(rig.client, "key"), "first");
  EXPECT_TRUE(put(rig.client, "key", "third, and longer", {.overwrite = true}));
  EXPECT_EQ(get(rig.connect(), "key"), "third, and longer");
  EXPECT_EQ(rig.stat("memory_used_bytes"), kGranuleBytes);
}

TEST(Put, KeysOfEveryLengthAreDistinct) {
  const Rig rig;
  for (std::size_t size = 1; size <= kMaxKeyBytes; ++size) {
    ASSERT_TRUE(put(rig.client, std::string(size, '\0'), std::to_string(size)));
  }
  for (std::size_t size = 1; size <= kMaxKeyBytes; ++size) {
    ASSERT_EQ(get(rig.client, std::string(size, '\0')), std::to_string(size));
    ASSERT_EQ(get(rig.client, std::string(size - 1, '\0') + 'x'), std::nullopt);
  }
}

TEST(Put, ABadItemFailsAlone) {
  const Rig rig;
  Puts puts;
  puts.add("", "v").add(std::string(kMaxKeyBytes + 1, 'k'), "v").add("empty", "");
  puts.add("huge", std::string(kMiB + 1, 'v')).add("child", "v", "parent").add("good", "v");
  const auto results = must(rig.client.put_many(puts.items()));
  EXPECT_THAT(message_of(results[0]), HasSubstr("key is empty"));
  EXPECT_THAT(message_of(results[1]), HasSubstr("the limit is 1024"));
  EXPECT_THAT(message_of(results[2]), HasSubstr("'empty' is empty"));
  EXPECT_THAT(message_of(results[3]), HasSubstr("the whole store 1048576"));
  EXPECT_THAT(message_of(results[4]), HasSubstr("only a block"));
  EXPECT_TRUE(must(results[5]));
  EXPECT_EQ(rig.stat("objects"), 1);
}

TEST(Put, ABatchLargerThanTheStoreEvictsItsOwnStart) {
  const Rig rig;
  Puts puts;
  for (std::uint64_t n = 0; n < 100; ++n) puts.add(std::to_string(n), pattern(64 * kKiB, n));
  for (const auto& result : must(rig.client.put_many(puts.items()))) EXPECT_TRUE(must(result));
  EXPECT_EQ(get(rig.client, "0"), std::nullopt);
  EXPECT_EQ(get(rig.client, "99"), pattern(64 * kKiB, 99));
}

TEST(Put, TheLastOverwriteInABatchWinsAlsoWhenAnEarlierOneHadToWait) {
  const Rig rig;
  Puts puts;
  puts.add("other", pattern(600 * kKiB, 0)).add("key", pattern(600 * kKiB, 1)).add("key", "last");
  must(rig.client.put_many(puts.items(), {.overwrite = true}));
  EXPECT_EQ(get(rig.client, "key"), "last");
}

TEST(Put, AnAtomicPutWithABadItemOrNoSpaceStoresNothing) {
  const Rig rig;
  EXPECT_EQ(
      code_of(rig.client.put_many(Puts().add("a", "v").add("", "v").items(), {.atomic = true})),
      Code::kInvalidArgument);
  put(rig.client, "pinned", pattern(512 * kKiB, 0), {.pin = Pin::kHard});
  put(rig.client, "bystander", "v");
  Puts puts;
  puts.add("a", pattern(300 * kKiB, 1)).add("b", pattern(300 * kKiB, 2));
  EXPECT_EQ(code_of(rig.client.put_many(puts.items(), {.atomic = true, .wait_for_room = false})),
            Code::kStoreFull);
  EXPECT_EQ(rig.stat("objects"), 2);
  EXPECT_EQ(rig.stat("reserved_bytes"), 0);
}

TEST(Get, GathersScattersAndReadsRanges) {
  const Rig rig;
  const std::string head = "01234";
  const std::string tail = "56789";
  const std::vector<Source> pieces{source_of(head), source_of(tail)};
  must(rig.client.put_many(std::vector<PutItem>{{"key", pieces}}));

  std::string first(3, '-');
  std::string rest(9, '-');
  std::string range(4, '-');
  std::string end(4, '-');
  std::string small(9, '-');
  const std::vector<Target> split{target_of(first), target_of(rest)};
  const std::array<Target, 3> single{target_of(range), target_of(end), target_of(small)};
  const auto results =
      must(rig.client.get_many_into(std::vector<GetItem>{{"key", split},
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
  EXPECT_EQ(rig.stat("hits"), 3);
  EXPECT_EQ(rig.stat("misses"), 1);
}

TEST(Reservation, AnAbandonedOneCannotPublishALaterOne) {
  const Rig rig;
  Reservation first = must(rig.client.reserve("key", 100)).value();
  fill(first, 'a');
  first.abort();
  Reservation second = must(rig.client.reserve("key", 100)).value();
  fill(second, 'b');
  EXPECT_EQ(code_of(first.commit()), Code::kInvalidArgument);
  EXPECT_EQ(get(rig.client, "key"), std::nullopt);
  EXPECT_TRUE(must(second.commit()));
  EXPECT_EQ(get(rig.client, "key"), std::string(100, 'b'));
}

TEST(Reservation, OfTwoForOneKeyTheFirstCommitWinsAndOneCopyIsCharged) {
  const Rig rig;
  Reservation slow = must(rig.client.reserve("key", 128)).value();
  Reservation fast = must(rig.connect().reserve("key", 128)).value();
  fill(slow, 's');
  fill(fast, 'f');
  EXPECT_TRUE(must(fast.commit()));
  EXPECT_FALSE(must(slow.commit()));
  EXPECT_EQ(get(rig.client, "key"), std::string(128, 'f'));
  EXPECT_EQ(rig.stat("memory_used_bytes"), 128);
  EXPECT_FALSE(must(rig.client.reserve("key", 128)).has_value());
}

TEST(View, OutlivesAForcedRemoveAndThenFreesItsSpace) {
  Rig rig;
  const std::string value = pattern(256 * kKiB, 1);
  put(rig.client, "key", value);
  std::optional<View> view = must(rig.connect().view("key"));
  EXPECT_TRUE(must(rig.client.remove("key", true)));
  EXPECT_EQ(get(rig.client, "key"), std::nullopt);
  rig.churn();
  EXPECT_TRUE(text_of(view.value().bytes()) == value);
  EXPECT_EQ(rig.stat("retired_bytes"), value.size());
  view.reset();
  EXPECT_TRUE(put(rig.client, "everything", pattern(kMiB, 2)));
}

TEST(View, OutlivesItsClientAndItsNode) {
  std::optional<View> view;
  {
    const Rig rig;
    put(rig.client, "key", "still here");
    view = must(rig.client.view("key"));
    rig.client.close();
  }
  EXPECT_EQ(text_of(view.value().bytes()), "still here");
}

TEST(View, TooManyOfOneValueAreRefusedAndLeaveNoReference) {
  const Rig rig;
  put(rig.client, "key", "v");
  EXPECT_THAT(message_of(rig.client.view_many(Names(40'000, "key"))), HasSubstr("32767 times"));
  EXPECT_TRUE(put(rig.client, "everything", pattern(kMiB, 2)));
}

TEST(Lease, KeepsItsValuesWhileTwiceTheCapacityIsWritten) {
  Rig rig;
  for (const char* key : {"a", "b"})
    put(rig.client, key, pattern(100 * kKiB, key[0] == 'a' ? 1 : 2));
  const Lease lease = must(rig.client.lease(Names{"a", "absent", "b"}, 1h));
  EXPECT_EQ(lease.held(), (std::vector{true, false, true}));
  rig.churn();
  EXPECT_EQ(get(rig.client, "a"), pattern(100 * kKiB, 1));
  EXPECT_EQ(get(rig.client, "b"), pattern(100 * kKiB, 2));
}

TEST(Lease, CountsReachZeroHoweverALeaseEnds) {
  const Rig rig;
  const Names keys{"a", "b", "c"};
  for (const std::string_view key : keys) put(rig.client, key, "v");
  std::string buffer(1, '-');
  const Target target = target_of(buffer);
  const Lease bystander = must(rig.client.lease(Names{"a"}, 1h));
  for (int round = 0; round < 30; ++round) {
    const Lease lease = must(rig.client.lease(Names{"a", "b", "c", "a"}, 1h));
    EXPECT_EQ(rig.stat("leased_keys"), 4);
    if (round % 3 == 0) continue;  // The destructor ends this lease.
    for (int again = 0; again < 2; ++again) {
      must(rig.client.get_many_into(std::vector<GetItem>{{"a", {&target, 1}}}, lease.id()));
      EXPECT_EQ(rig.stat("leased_keys"), 3);
    }
    must(lease.release());
    must(lease.release());
  }
  EXPECT_EQ(rig.stat("leased_keys"), 1);
  must(bystander.release());
  EXPECT_EQ(rig.stat("leases"), 0);
  EXPECT_TRUE(put(rig.client, "everything", pattern(kMiB, 2), {.wait_for_room = false}));
}

TEST(Lease, EndsWithItsTimeAndWithItsConnection) {
  const Rig rig;
  put(rig.client, "key", pattern(kMiB, 0));
  const Lease brief = must(rig.client.lease(Names{"key"}, 20ms));
  EXPECT_TRUE(put(rig.client, "next", pattern(kMiB, 1)));  // Waits for the lease to expire.

  const Client other = rig.connect();
  const Lease orphan = must(other.lease(Names{"next"}, 1h));
  other.close();
  EXPECT_TRUE(put(rig.client, "last", pattern(kMiB, 2)));
}

TEST(Lease, RefusesRemoveFollowsAnOverwriteAndYieldsToForce) {
  const Rig rig;
  put(rig.client, "key", "old");
  const Lease lease = must(rig.client.lease(Names{"key"}, 1h));
  EXPECT_EQ(code_of(rig.client.remove("key")), Code::kLeased);
  put(rig.client, "key", "new", {.overwrite = true});
  EXPECT_EQ(code_of(rig.client.remove("key")), Code::kLeased);
  EXPECT_TRUE(must(rig.client.remove("key", true)));
  EXPECT_EQ(rig.stat("memory_used_bytes"), 0);
  put(rig.client, "key", "unleased");
  EXPECT_TRUE(must(rig.client.remove("key")));
  EXPECT_FALSE(must(rig.client.remove("key")));
}

TEST(Namespace, InvalidationRemovesAllOfOneAndNothingOfAnother) {
  const Rig rig(4 * kMiB);
  const Client doomed = must(rig.client.in_namespace("doomed"));
  Puts puts;
  for (int n = 0; n < 10'000; ++n) puts.add(std::to_string(n), "old");
  must(doomed.put_many(puts.items(), {.pin = Pin::kHard}));
  put(doomed.with_kind(KeyKind::kBlock), "0", "block");
  put(rig.client, "0", "other");
  const Lease lease = must(doomed.lease(Names{"1"}, 1h));
  Reservation slow = must(doomed.reserve("slow", 10)).value();

  EXPECT_EQ(must(doomed.invalidate()), 10'001);
  EXPECT_EQ(get(doomed, "1"), std::nullopt);
  EXPECT_EQ(get(doomed.with_kind(KeyKind::kBlock), "0"), std::nullopt);
  EXPECT_TRUE(put(doomed, "0", "new"));
  must(slow.commit());
  EXPECT_EQ(get(doomed, "slow"), std::nullopt);
  EXPECT_EQ(get(doomed, "0"), "new");
  EXPECT_EQ(get(rig.client, "0"), "other");
  EXPECT_EQ(rig.stat("objects"), 2);
  EXPECT_TRUE(eventually([&] { return rig.stat("memory_used_bytes") == 2 * kGranuleBytes; }));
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
  const Rig rig(4 * kMiB);
  Puts puts;
  for (int n = 0; n < 10'000; ++n)
    puts.add((n % 2 == 0 ? "even-" : "odd-") + std::to_string(n), "v");
  must(rig.client.put_many(puts.items()));
  put(must(rig.client.in_namespace("other")), "even-x", "v");
  EXPECT_EQ(must(rig.client.list("even-", 100'000)).size(), 5000);
  EXPECT_EQ(must(rig.client.list("", 7)).size(), 7);
}

}  // namespace
}  // namespace tiffin::test
