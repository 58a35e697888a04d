// The store itself. `tiffin serve` runs one; a program can run the same one inside itself.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin {

struct NodeOptions {
  std::uint64_t memory_bytes = std::uint64_t{1} << 30;
  // Empty: a private address that leaves no file, open to processes of the same user.
  std::string socket_path;
  // Whoever may open the socket can read and spoil everything in the store.
  unsigned socket_mode = 0600;
  // Beyond this many objects the node evicts, however much memory is free. 0 chooses it from
  // `memory_bytes` and the memory that the host has left.
  std::uint64_t max_objects = 0;
  // Told of misbehaving clients and refused connections, on the node's thread.
  std::function<void(std::string_view)> log;
};

// Serves on a thread of its own until it is destroyed. In a forked child it is inert, and the
// parent's node serves on.
class Node {
 public:
  // Returns once clients can connect. Fails if the host or the cgroup lacks the memory, or if
  // another node has the socket.
  static Result<Node> start(NodeOptions options);

  // For Client::connect.
  const std::string& address() const;

 private:
  class Running;
  explicit Node(std::shared_ptr<Running> running) : running_(std::move(running)) {}

  std::shared_ptr<Running> running_;
};

}  // namespace tiffin
