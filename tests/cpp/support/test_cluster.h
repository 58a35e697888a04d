// Test fixtures: a real etcd, a cluster of embedded nodes, and raw connections to their ports.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <deque>

#include "protocol/transport/connection_pool.h"
#include "protocol/transport/endpoint.h"
#include "support.h"

namespace tiffin::test {

inline std::string address_of(const TestNode& node) {
  return node.node.network_address().substr(transport::kScheme.size());
}

inline std::unique_ptr<transport::Connection> open_connection(const TestNode& node,
                                                              bool for_session = false) {
  return must(
      transport::ConnectionPool({}).dial(address_of(node), {.idle_timeout = 30s}, for_session));
}

inline TestNode listening_node() {
  return TestNode({.memory_bytes = kMiB, .network = {.listen = "127.0.0.1:0"}});
}

class Etcd {
 public:
  Etcd() {
    std::string peer = free_url();
    while (peer == url_) peer = free_url();
    std::vector<std::string> command{"etcd",
                                     "--data-dir=" + folder_.path(),
                                     "--listen-client-urls=" + url_,
                                     "--advertise-client-urls=" + url_,
                                     "--listen-peer-urls=" + peer,
                                     "--initial-advertise-peer-urls=" + peer,
                                     "--initial-cluster=default=" + peer,
                                     "--heartbeat-interval=20",
                                     "--election-timeout=100"};
    std::vector<char*> arguments(command.size() + 1);
    std::ranges::transform(command, arguments.begin(),
                           [](std::string& word) { return word.data(); });
    posix_spawn_file_actions_t quiet;
    ::posix_spawn_file_actions_init(&quiet);
    ::posix_spawn_file_actions_addopen(&quiet, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    const int failure =
        ::posix_spawnp(&process_, "etcd", &quiet, nullptr, arguments.data(), environ);
    ::posix_spawn_file_actions_destroy(&quiet);
    if (failure != 0) throw std::runtime_error("cannot run etcd; install Debian's etcd-server");
  }
  Etcd(const Etcd&) = delete;
  Etcd& operator=(const Etcd&) = delete;
  ~Etcd() {
    ::kill(process_, SIGKILL);
    ::waitpid(process_, nullptr, 0);
  }

  const std::string& url() const { return url_; }

 private:
  // The port is below the kernel's ephemeral range, so no outgoing connection takes it first.
  static std::string free_url() {
    while (true) {
      const transport::Endpoint endpoint{
          "127.0.0.1", static_cast<std::uint16_t>(20000 + (std::random_device()() % 12000))};
      if (transport::bind_to(must(transport::resolve(endpoint))[0], endpoint).ok())
        return "http://" + endpoint.text();
    }
  }

  TemporaryFolder folder_;
  std::string url_ = free_url();
  pid_t process_ = 0;
};

struct TestCluster {
  TestCluster(std::size_t count, std::uint64_t memory_bytes) {
    while (nodes.size() < count) add({.memory_bytes = memory_bytes});
  }

  TestNode& add(NodeOptions options) {
    options.network.etcd.urls = {etcd.url()};
    options.network.liveness = 60s;  // A sanitizer can stall a node for seconds.
    TestNode& added = nodes.emplace_back(std::move(options));
    const auto is_healthy = [](const NodeInfo& node) { return node.health == "ok"; };
    EXPECT_TRUE(
        eventually([&] { return std::ranges::all_of(must(added.client.nodes()), is_healthy); }));
    return added;
  }

  std::uint64_t total(const std::string& name) const {
    std::uint64_t sum = 0;
    for (const TestNode& node : nodes) sum += node.stat(name);
    return sum;
  }

  Etcd etcd;
  std::deque<TestNode> nodes;
};

}  // namespace tiffin::test
