// Implements Mooncake's data calls on a Tiffin cluster. docs/guides/mooncake.md lists the
// differences.
//
// Store is thread-safe. A result has an entry for each key, and a failure is an error code.
#pragma once

#include <functional>

#include "apps/mooncake/batch.h"
#include "apps/mooncake/local_buffer.h"
#include "apps/mooncake/recent_writes.h"
#include "apps/mooncake/segments.h"
#include "util/fork.h"

namespace tiffin::mooncake {

enum class WriteMode : std::uint8_t { kPut, kUpsert };

class Store {
 public:
  static Result<std::shared_ptr<Store>> open(Settings settings);
  explicit Store(Settings settings) : settings_(std::move(settings)) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): an error is read only where there is one.
  ~Store() { close(); }

  // Cancels the calls in progress, and stops the embedded node. Logs the cause and returns false if
  // a hard pin was lost or a flush failed.
  bool close();
  // Returns the embedded node's name in the membership, or "" if there is no such node.
  const std::string& member_name() const { return member_name_; }
  Status check_health();
  const Settings& settings() const { return settings_; }
  BufferRegistry& buffers() { return buffers_; }

  Codes put(std::span<const PutItem> items, const Config& config, WriteMode mode,
            MemoryLocation memory);
  Codes remove(Keys keys, bool force);
  // Returns the number of keys removed, or an error code.
  std::int64_t remove_matching(const std::string& pattern, bool force);
  // Removes the keys that this client wrote, and whose replicas are all on `segment`, if given.
  std::vector<bool> clear(Keys keys, std::string_view segment);

  // These two return each value's length, or an error code.
  Codes get(std::span<const GetItem> items, MemoryLocation memory);
  Codes sizes(Keys keys);
  // These three return an empty entry for a miss or any failure.
  std::vector<std::optional<View>> views(Keys keys);
  std::vector<BufferHandle> get_buffers(Keys keys);
  std::vector<std::vector<CopyInfo>> replicas(Keys keys);

 private:
  static constexpr std::size_t kMaxNodesTried = 8;  // For one call.

  using Call = std::function<Status(const Client&)>;
  using Order = std::function<std::vector<Segment*>(const ClusterView&)>;

  SegmentWatcher& segments() { return segments_.get().of(settings_); }
  // Runs `call` on one node after another until it succeeds. `order` gives the candidates, which
  // are all nodes by default. Returns false if there is no candidate.
  Result<bool> call_any_node(const Call& call, const Order& order = nullptr);
  // Calls `visit` for each key on the local node that has it, or else on any node. Sets the codes
  // of the keys that no node could serve.
  void read(Keys keys, Indices indices, Codes& codes,
            const std::function<Status(const Client&, const Indices&)>& visit);
  Batch<std::vector<CopyInfo>> locate(Keys keys);
  void put_subset(std::span<const PutItem> items, const Indices& indices, const Config& config,
                  std::string_view replica_node, PutOptions options, const CallOptions& call,
                  Codes& codes);
  void accept_existing_keys(std::span<const PutItem> items, Indices indices, Codes& codes);
  void upsert_subset(std::span<const PutItem> items, const Indices& indices, const Config& config,
                     PutOptions options, const CallOptions& call, Codes& codes);

  // Each process creates its own watcher on first use, since threads do not survive fork.
  struct LazyWatcher {
    SegmentWatcher& of(const Settings& settings) {
      std::call_once(created, [&] { segments.emplace(settings); });
      return segments.value();
    }
    std::once_flag created;
    std::optional<SegmentWatcher> segments;
  };

  const Settings settings_;
  std::optional<Node> node_;
  std::string member_name_;
  std::once_flag closed_;
  PerProcess<LazyWatcher> segments_;
  std::shared_ptr<LocalBuffer> local_buffer_;
  BufferRegistry buffers_;
  RecentWrites recent_writes_;
};

}  // namespace tiffin::mooncake
