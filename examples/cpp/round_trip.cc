// Stores a tensor and reads it back. Usage: round_trip [SOCKET]. Without a socket, the program
// starts an embedded node.
#include <tiffin/client.h>
#include <tiffin/node.h>

#include <cstdio>
#include <numeric>
#include <string>
#include <vector>

namespace {

tiffin::Status round_trip(const std::string& address) {
  const auto client = tiffin::Client::connect(address);
  if (!client.ok()) return client.error();

  std::vector<float> weights(1024);
  std::iota(weights.begin(), weights.end(), 0.0F);
  const auto stored = client->put("weights", tiffin::source_of(weights), {.overwrite = true});
  if (!stored.ok()) return stored.error();

  std::vector<float> loaded(weights.size());
  const auto length = client->get_into("weights", tiffin::target_of(loaded));
  if (!length.ok()) return length.error();
  // A miss is not an error, because a cache may evict any unpinned value.
  if (length->has_value()) {
    std::printf("read %zu floats that sum to %.0f\n", loaded.size(),
                std::accumulate(loaded.begin(), loaded.end(), 0.0));
  } else {
    std::puts("it was evicted");
  }
  return {};
}

tiffin::Status round_trip_on_embedded_node() {
  const auto node = tiffin::Node::start({.memory_bytes = 16 << 20});
  if (!node.ok()) return node.error();
  return round_trip(node->address());
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only std::bad_alloc can escape.
int main(int argc, char** argv) {
  const tiffin::Status status = argc > 1 ? round_trip(argv[1]) : round_trip_on_embedded_node();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.error().message.c_str());
  return status.ok() ? 0 : 1;
}
