// A test node with a disk tier, and helpers to read and corrupt its files.
#pragma once

#include <fstream>

#include "support.h"

namespace tiffin::test {

inline constexpr std::size_t kValue = 64 * kKiB;

// A node with drives in a temporary folder. It can be restarted with other options.
class TestDiskNode {
 public:
  explicit TestDiskNode(std::uint64_t disk_bytes, DiskIo io = DiskIo::kAuto, std::size_t drives = 1,
                        disk::FileSystem* files = nullptr)
      : options{.memory_bytes = kMiB, .file_system = files} {
    for (std::size_t drive = 0; drive < drives; ++drive) {
      options.disks.push_back({folder_.path() + "/" + std::to_string(drive), disk_bytes, 0, io});
    }
    restart();
  }

  void stop() { node_.reset(); }
  void restart() {
    stop();
    node_ = std::make_unique<TestNode>(options);
  }

  // Restarts the node with compression, and switches to values that shrink.
  void enable_compression() {
    options.disk_compression = true;
    value_of = bfloat16_pattern;
    restart();
  }

  // Restarts the node on another file system, such as a snapshot of a crash.
  void restart_on(disk::FileSystem& files) {
    stop();
    options.file_system = &files;
    restart();
  }
  // Tries a start-up that is expected to fail, and returns its error message.
  std::string start_error() {
    stop();
    return message_of(Node::start(options));
  }

  TestNode* operator->() { return node_.get(); }
  const Client& client() const { return node_->client; }
  const std::string& folder() const { return folder_.path(); }
  std::string file(const std::string& name, std::size_t drive = 0) const {
    return options.disks[drive].folder + "/tiffin." + name;
  }

  // Puts the values numbered [first, end). The number is the key and seeds the bytes.
  void put_values(std::uint64_t first, std::uint64_t end, std::size_t bytes, Pin pin = Pin::kNone) {
    PutBatch puts;
    for (std::uint64_t n = first; n < end; ++n) puts.add(std::to_string(n), value_of(bytes, n));
    for (const auto& result :
         must(client().put_many(puts.items(), {.pin = pin, .element_bytes = 2})))
      must(result);
  }

  // Returns how many of the values exist. Fails the test if any has a wrong byte.
  std::uint64_t count_values(std::uint64_t first, std::uint64_t end, std::size_t bytes) const {
    std::vector<std::string> keys;
    for (std::uint64_t n = first; n < end; ++n) keys.push_back(std::to_string(n));
    const auto views = must(client().view_many(Names(keys.begin(), keys.end())));
    std::uint64_t found = 0;
    for (std::uint64_t n = first; n < end; ++n) {
      const std::optional<View>& view = *views[n - first];
      found += view ? 1U : 0U;
      EXPECT_TRUE(!view || text_of(view->bytes()) == value_of(bytes, n)) << n;
    }
    return found;
  }

 private:
  TemporaryFolder folder_;

 public:
  NodeOptions options;
  std::string (*value_of)(std::size_t size, std::uint64_t seed) = pattern;

 private:
  std::unique_ptr<TestNode> node_;
};

inline std::string read_file(const std::string& path) {
  std::string bytes(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary)
      .read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  return bytes;
}

inline void patch_file(const std::string& path, std::size_t offset, const std::string& bytes) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  file.seekp(static_cast<std::streamoff>(offset)) << bytes;
}

class EachDiskIo : public ::testing::TestWithParam<DiskIo> {};

}  // namespace tiffin::test
