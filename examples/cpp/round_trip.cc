// Stores a tensor and reads it back: round_trip [SOCKET]. Without a socket it runs its own node.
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

  std::vector<float> back(weights.size());
  const auto length = client->get_into("weights", tiffin::target_of(back));
  if (!length.ok()) return length.error();
  // A miss is no error: this is a cache.
  if (length->has_value()) {
    std::printf("read %zu floats that sum to %.0f\n", back.size(),
                std::accumulate(back.begin(), back.end(), 0.0));
  } else {
    std::puts("it was evicted");
  }
  return {};
}

tiffin::Status round_trip_on_own_node() {
  const auto node = tiffin::Node::start({.memory_bytes = 16 << 20});
  if (!node.ok()) return node.error();
  return round_trip(node->address());
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only std::bad_alloc can.
int main(int argc, char** argv) {
  const tiffin::Status status = argc > 1 ? round_trip(argv[1]) : round_trip_on_own_node();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.error().message.c_str());
  return status.ok() ? 0 : 1;
}
