// Tests Client::wait and asynchronous jobs, including their cancellation.
#include <poll.h>

#include "support.h"

namespace tiffin::test {
namespace {

bool readable(int descriptor, int timeout_ms) {
  pollfd watched{descriptor, POLLIN, 0};
  return ::poll(&watched, 1, timeout_ms) == 1;
}

Job<Status> submit_wait(const Client& client, const std::string& key) {
  return must(client.submit(
      [client, key](const CallOptions& call) { return client.wait(Names{key}, call); }));
}

TEST(Wait, EndsOnlyWhenAllKeysExistTogether) {
  const TestNode test_node;
  put(test_node.client, "a", "v");
  auto job = must(test_node.client.submit(
      [&](const CallOptions& call) { return test_node.client.wait(Names{"a", "b"}, call); }));
  ASSERT_TRUE(eventually([&] { return test_node.stat("waiting_calls") == 1; }));
  must(test_node.client.remove("a"));
  put(must(test_node.client.in_namespace("other")), "b", "v");
  put(test_node.client, "b", "v");
  ASSERT_TRUE(eventually([&] { return test_node.stat("waiting_calls") == 1; }));
  EXPECT_FALSE(job.done());
  put(test_node.client, "a", "v");
  must(job.take());
}

TEST(Wait, TimesOutNamingTheKeyAndLeavesNothingBehind) {
  const TestNode test_node;
  const Status waited = test_node.client.wait(Names{"late"}, {.timeout = 20ms});
  EXPECT_EQ(code_of(waited), Code::kTimeout);
  EXPECT_THAT(message_of(waited), HasSubstr("'late'"));
  EXPECT_EQ(test_node.stat("waiting_calls"), 0);
}

TEST(Job, SignalsItsDescriptorWhenItEnds) {
  const TestNode test_node;
  Job<Status> job = submit_wait(test_node.client, "key");
  const int descriptor = must(job.descriptor());
  EXPECT_FALSE(readable(descriptor, 10));
  put(test_node.client, "key", "v");
  EXPECT_TRUE(readable(descriptor, 30'000));
  must(job.take());
}

TEST(Job, ACancelledPutThatWaitedForSpaceIsNeverStored) {
  const TestNode test_node;
  put(test_node.client, "pinned", pattern(kMiB, 0), {.pin = Pin::kHard});
  const std::string value = "v";
  auto job = must(test_node.client.submit([&](const CallOptions& call) {
    return test_node.client.put("key", source_of(value), {}, call);
  }));
  ASSERT_TRUE(eventually([&] { return test_node.stat("waiting_calls") == 1; }));
  job.cancel();
  EXPECT_EQ(code_of(job.take()), Code::kCancelled);
  must(test_node.client.remove("pinned"));
  EXPECT_EQ(test_node.stat("memory_used_bytes"), 0);
}

TEST(Job, NothingIsWrittenAfterACancel) {
  const TestNode test_node(64 * kMiB);
  put(test_node.client, "key", std::string(64 * kMiB, 'x'));
  std::string buffer(64 * kMiB, '-');
  for (int delay = 0; delay < 8; ++delay) {
    auto job = must(test_node.client.submit([&](const CallOptions& call) {
      return test_node.client.get_into("key", target_of(buffer), call);
    }));
    std::this_thread::sleep_for(delay * 200us);
    job.cancel();
    std::memset(buffer.data(), '-', buffer.size());
    std::this_thread::sleep_for(10ms);
    ASSERT_EQ(buffer.find('x'), std::string::npos);
  }
}

TEST(Job, ManyBlockedJobsDoNotDelayThePutThatTheyWaitFor) {
  const TestNode test_node;
  std::vector<Job<Status>> jobs;
  for (int n = 0; n < 100; ++n) jobs.push_back(submit_wait(test_node.client, "key"));
  const std::string value = "v";
  auto writer = must(test_node.client.submit([&](const CallOptions& call) {
    return test_node.client.put("key", source_of(value), {}, call);
  }));
  for (Job<Status>& job : jobs) must(job.take());
  EXPECT_TRUE(must(writer.take()));
}

TEST(Job, EndsWhenItsClientIsClosedOrItsNodeStops) {
  std::optional<TestNode> test_node(std::in_place);
  const Client closing = test_node->connect();
  Job<Status> first = submit_wait(closing, "never");
  Job<Status> second = submit_wait(test_node->connect(), "never");
  ASSERT_TRUE(eventually([&] { return test_node->stat("waiting_calls") == 2; }));
  closing.close();
  EXPECT_EQ(code_of(first.take()), Code::kCancelled);
  EXPECT_THAT(message_of(closing.exists("key")), HasSubstr("closed"));
  test_node.reset();
  EXPECT_EQ(code_of(second.take()), Code::kUnavailable);
}

}  // namespace
}  // namespace tiffin::test
