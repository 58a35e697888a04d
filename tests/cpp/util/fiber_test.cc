// Tests the fibers, and the waits that work on both fibers and threads.
#include <filesystem>

#include "protocol/transport/acceptor.h"
#include "protocol/transport/connection_pool.h"
#include "support.h"
#include "util/fiber/fiber_pool.h"
#include "util/thread_pool.h"

namespace tiffin::test {
namespace {

std::ptrdiff_t count_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST(Fibers, AMutexExcludesFibersAndThreadsThatWaitWhileTheyHoldIt) {
  constexpr std::size_t kTasks = 8;
  constexpr std::size_t kRounds = 200;
  Mutex mutex;
  std::size_t count = 0;
  const auto work = [&](std::size_t /*task*/) {
    for (std::size_t round = 0; round < kRounds; ++round) {
      const std::scoped_lock lock(mutex);
      const std::size_t before = count;
      yield();
      count = before + 1;
    }
  };
  std::jthread threads([&] { in_parallel(kTasks, work); });
  run_on_fiber([&] { in_parallel(kTasks, work); });
  threads.join();
  EXPECT_EQ(count, 2 * kTasks * kRounds);
}

TEST(Fibers, WaitsEndAtTheirDeadlinesOrWhenADescriptorIsReady) {
  const EventFd event = must(EventFd::create());
  Mutex mutex;
  const std::scoped_lock lock(mutex);
  run_on_fiber([&] {
    EXPECT_NE(Fiber::current(), nullptr);
    const Time deadline = Clock::now() + 5ms;
    EXPECT_FALSE(mutex.try_lock_until(deadline));
    EXPECT_GE(Clock::now(), deadline);
    pollfd watched{event.fd().get(), POLLIN, 0};
    EXPECT_EQ(poll_until({&watched, 1}, Clock::now() + 5ms), 0);
    must(run_blocking([&] {
      EXPECT_EQ(Fiber::current(), nullptr);
      event.notify();
    }));
    while (poll_until({&watched, 1}, Time::max()) == 0) {
    }
    EXPECT_EQ(watched.revents, POLLIN);
  });
}

// Each handler waits until all requests have arrived, so they are all in progress at once.
TEST(Fibers, RequestsBetweenNodesDoNotTakeAThreadEach) {
  constexpr std::size_t kRequests = 200;
  const transport::Endpoint any{"127.0.0.1", 0};
  Fd listener = must(transport::bind_to(must(transport::resolve(any))[0], any));
  const std::string address =
      transport::Endpoint{any.host, transport::address_of(listener).port()}.text();
  std::mutex mutex;
  ConditionVariable arrived;
  std::size_t arrivals = 0;
  std::ptrdiff_t threads_at_peak = 0;
  const auto serve = [&](transport::Connection& connection, const transport::Message& /*request*/) {
    std::unique_lock lock(mutex);
    if (++arrivals == kRequests) threads_at_peak = count_threads(), arrived.notify_all();
    const bool have_all_arrived =
        arrived.wait_for(lock, 60s, [&] { return arrivals == kRequests; });
    lock.unlock();
    return connection.send(wire::NumberReply{have_all_arrived ? 1U : 0U});
  };
  transport::Acceptor acceptor(std::move(listener), {});
  must(acceptor.start({nullptr, serve}));
  const std::ptrdiff_t threads_before = count_threads();

  transport::ConnectionPool connections({.insecure = true});
  std::atomic<std::uint64_t> replies = 0;
  const auto exchange = [&](transport::Connection& connection) -> Status {
    TIFFIN_LET(reply, connection.send_request(transport::Write{}));
    replies += reply.value;
    return {};
  };
  run_on_fiber([&] {
    in_parallel(kRequests, [&](std::size_t /*number*/) {
      EXPECT_TRUE(connections.with_connection(address, {}, exchange).ok());
    });
  });
  EXPECT_EQ(replies, kRequests);
  EXPECT_LE(threads_at_peak - threads_before, kMaxFiberThreads);
}

}  // namespace
}  // namespace tiffin::test
