// Helpers that all C++ tests share: result checks, test data, temporary folders and an embedded
// node.
#pragma once

#include <gmock/gmock.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>

#include "tiffin/client.h"
#include "tiffin/node.h"
#include "util/sizes.h"

namespace tiffin::test {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using Names = std::vector<std::string_view>;

// Returns the value, or fails the test with the error's message.
template <class T>
T must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(result.error().message);
  return *std::move(result);
}

template <class T>
std::optional<Code> code_of(const Result<T>& result) {
  return result.ok() ? std::nullopt : std::optional(result.error().code);
}

template <class T>
std::string message_of(const Result<T>& result) {
  return result.ok() ? "no error" : result.error().message;
}

inline std::string pattern(std::size_t size, std::uint64_t seed) {
  std::string bytes(round_up(size, 8), '\0');
  std::uint64_t word = (seed + 1) * 0x9e3779b97f4a7c15;
  for (std::size_t at = 0; at < bytes.size(); at += 8, word = (word * 6364136223846793005) + 1) {
    std::memcpy(&bytes[at], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

// Like pattern(), but compressible: bfloat16 numbers that have four exponents.
inline std::string bfloat16_pattern(std::size_t size, std::uint64_t seed) {
  std::string bytes = pattern(round_up(size, 8), seed);
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[at], 8);
    word = ((word ^ (word >> 32U)) & 0x81ff'81ff'81ff'81ff) | 0x3e00'3e00'3e00'3e00;
    std::memcpy(&bytes[at], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

inline std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::optional<std::string> get(const Client& client, std::string_view key) {
  const std::optional<View> view = must(client.view(key));
  return view ? std::optional(text_of(view->bytes())) : std::nullopt;
}

inline bool put(const Client& client, std::string_view key, const std::string& value,
                const PutOptions& options = {}) {
  return must(client.put(key, source_of(value), options));
}

// Owns the keys and values that a batch of PutItems points into.
class PutBatch {
 public:
  PutBatch& add(std::string key, std::string value, std::string parent = {}) {
    entries_.push_back({std::move(key), std::move(value), std::move(parent), {}});
    return *this;
  }

  std::vector<PutItem> items() {
    std::vector<PutItem> items;
    for (Entry& entry : entries_) {
      entry.source = source_of(entry.value);
      items.push_back({entry.key, {&entry.source, 1}, entry.parent});
    }
    return items;
  }

 private:
  struct Entry {
    std::string key, value, parent;
    Source source;
  };
  std::vector<Entry> entries_;
};

inline std::uint64_t stat(const Client& client, const std::string& name) {
  return std::get<std::uint64_t>(must(client.stats()).at(name));
}

// Polls for a change that another thread or process makes. The limit is far above any normal delay.
inline bool eventually(const std::function<bool()>& condition) {
  const auto until = std::chrono::steady_clock::now() + 30s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > until) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}
  std::size_t below(std::size_t bound) { return engine_() % bound; }
  bool one_in(std::size_t count) { return below(count) == 0; }

 private:
  std::mt19937_64 engine_;
};

class TemporaryFolder {
 public:
  TemporaryFolder() {
    if (::mkdtemp(path_.data()) == nullptr) throw std::runtime_error("mkdtemp failed");
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  const std::string& path() const { return path_; }

 private:
  std::string path_ = "/tmp/tiffin-test-XXXXXX";
};

// An embedded node and a client of it.
struct TestNode {
  explicit TestNode(std::uint64_t memory_bytes = kMiB, std::uint64_t max_objects = 0)
      : TestNode({.memory_bytes = memory_bytes, .max_objects = max_objects}) {}
  explicit TestNode(NodeOptions options)
      : node(must(Node::start(std::move(options)))), client(connect()) {}

  Client connect() const { return must(Client::connect(node.address(), {.timeout = 60s})); }
  std::uint64_t stat(const std::string& name) const { return test::stat(client, name); }

  // Writes twice the capacity under keys of its own.
  void churn(std::size_t value_bytes = 64 * kKiB) {
    const std::uint64_t count = 2 * stat("memory_capacity_bytes") / value_bytes;
    for (std::uint64_t written = 0; written < count; ++written, ++churned) {
      put(client, "churn-" + std::to_string(churned), pattern(value_bytes, churned));
    }
  }

  Node node;
  Client client;
  std::uint64_t churned = 0;
};

}  // namespace tiffin::test
