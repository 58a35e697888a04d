// A test fixture for a node that starts while the scan of its drives is stalled.
#pragma once

#include <future>

#include "simulated_disk.h"
#include "test_disk_node.h"

namespace tiffin::test {

class SlowScan : public ::testing::Test {
 protected:
  ~SlowScan() override { disk.stall_scans(false); }

  // Starts a node whose scan is stalled, and returns what it then logs about serving.
  std::string start_stalled() {
    test_node.stop();
    disk.stall_scans(true);
    NodeOptions options = test_node.options;
    options.socket_path = socket;
    options.log = [this](std::string_view line) {
      if (line.starts_with("scanning the drives")) logged.set_value(std::string(line));
    };
    starting = std::async(std::launch::async, [options] { return Node::start(options); });
    return logged.get_future().get();
  }
  Client connect() const { return must(Client::connect(socket, {.timeout = 60s})); }

  SimulatedDisk disk;
  TestDiskNode test_node{4 * kMiB, DiskIo::kAuto, 2, &disk};
  std::string socket = test_node.folder() + "/socket";
  std::promise<std::string> logged;
  std::future<Result<Node>> starting;
};

}  // namespace tiffin::test
