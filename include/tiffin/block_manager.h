// Hands out an engine's KV pages to sequences, and reuses what earlier ones computed.
//
// The engine allocates the pools' memory, and takes each sequence through
//   add, then any number of (grow, its forward pass, rewind if need be, advance), then free.
// A manager is for one thread at a time. A call that fails for want of room gives kStoreFull and
// changes nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tiffin/pools.h"

namespace tiffin::kv {

enum class SequenceId : std::uint64_t {};

inline constexpr unsigned kMaxPriority = 100;
inline constexpr unsigned kDefaultPriority = 35;
inline constexpr std::size_t kMaxBufferedEvents = std::size_t{1} << 24;

// How much the blocks that overlap some tokens are worth keeping. The lowest priority is evicted
// first, and among equals the block that has been free longest. Where several overlap a block, the
// highest counts.
struct Retention {
  unsigned priority = kDefaultPriority;
  std::uint64_t start = 0;
  std::uint64_t stop = UINT64_MAX;
  // From when the block becomes reusable, or is reused. Then it has the default priority again.
  std::optional<std::chrono::milliseconds> duration = std::nullopt;
};

struct Request {
  std::span<const Token> prompt;
  std::uint64_t max_new_tokens = 0;
  Context context = {};
  std::vector<Retention> retention = {};
  std::uint64_t max_reused_tokens = UINT64_MAX;  // Lets several ranks settle on one prefix.
  std::uint64_t max_step_tokens = UINT64_MAX;    // For its first step.
};

struct SequenceInfo {
  std::uint64_t tokens = 0;
  // The step that the engine is to compute next: the KV before `start` is in the pages. They are
  // equal after advance(), and both are 0 while the sequence is loading.
  std::uint64_t start = 0;
  std::uint64_t stop = 0;
  std::uint64_t reused_tokens = 0;
  std::uint64_t loaded_tokens = 0;  // Of those, the ones that the store made possible.
  bool loading = false;
};

// A whole block became reusable in a pool, or left it.
struct BlockEvent {
  enum class Kind : std::uint8_t { kStored, kRemoved };
  std::uint64_t number = 0;  // From 0. A gap means that the buffer overflowed.
  Kind kind = Kind::kStored;
  std::size_t pool = 0;
  Digest key{};  // That of the pool's first group, on shard 0.
  std::optional<Digest> parent = std::nullopt;
  std::vector<Token> tokens = {};
  unsigned priority = kDefaultPriority;
};

struct ManagerOptions {
  bool reuse = true;
  bool partial_reuse = true;
  std::size_t max_events = 0;                    // The oldest are dropped. 0 records none.
  unsigned offload_priority = kDefaultPriority;  // Evicted blocks below it skip the store.
  // For each call to the store. After a failure, the store is left alone for five times as long.
  std::chrono::nanoseconds store_timeout = std::chrono::seconds(1);
  std::function<std::chrono::steady_clock::time_point()> now = std::chrono::steady_clock::now;
};

struct ManagerStats {
  std::uint64_t prompt_tokens = 0;
  std::uint64_t reused_tokens = 0;
  std::uint64_t loaded_tokens = 0;
  std::uint64_t evicted_blocks = 0;
  std::uint64_t offloaded_blocks = 0;  // Evicted, and then in the store.
  std::uint64_t copied_pages = 0;
  std::uint64_t store_errors = 0;
  std::optional<Error> last_store_error;
};

class BlockManager {
 public:
  using CopyPage = std::function<Status(std::size_t group, PageId from, PageId to)>;

  static Result<BlockManager> create(const Pools& pools, const ManagerOptions& options = {});
  BlockManager(BlockManager&& other) noexcept;
  BlockManager& operator=(BlockManager&& other) noexcept;
  ~BlockManager();

  // Lets the manager copy pages, which forks and some reuse need. With a store, evicted blocks go
  // there and come back on a hit. Attach before the first sequence; the memory must outlive this.
  Status attach(const Pages& pages, const std::optional<Client>& store = std::nullopt);
  // For pages out of the manager's reach. Copies must take effect in order, before the next step.
  Status attach(CopyPage copy);

  const Pools& pools() const;
  // For each pool. Pages that hold a reusable block are free.
  std::vector<std::uint64_t> free_pages() const;
  std::uint64_t available_tokens() const;

  // For each pool, the most free pages that the request takes at once on its way to its last new
  // token, after the reuse that the pools offer.
  Result<std::vector<std::uint64_t>> demand(const Request& request) const;
  // Whether add() would succeed, and then every grow(), if the other sequences stood still.
  Result<bool> fits(const Request& request) const;

  // Takes the longest prefix that the pools and the store have, short of the last token, and
  // prepares the first step. A load from the store runs in the background. kInvalidArgument if the
  // request is longer than pools().max_tokens().
  Result<SequenceId> add(const Request& request);
  // Appends tokens, and prepares the next step: every page that it writes is then the sequence's
  // alone. Waits for a load. The step is shorter than what is left if a window's pool has no more
  // room, or to leave a snapshot of recurrent state, but a token and its drafts stay together.
  Status grow(SequenceId id, std::span<const Token> tokens = {},
              std::uint64_t max_step_tokens = UINT64_MAX);
  // Drops the last tokens, such as rejected drafts. After advance() it can go back only as far as
  // the windows still reach, and never in recurrent state.
  Status rewind(SequenceId id, std::uint64_t tokens);
  // Says that the step's KV has been written. Its blocks become reusable, and those that have left
  // a window become free.
  Status advance(SequenceId id);
  // A second sequence on the same pages, each copied when it is first written. Only between steps.
  Result<SequenceId> fork(SequenceId id);
  // Ends a sequence at any point, also to preempt it. What it advanced over stays reusable.
  Status free(SequenceId id);

  // Also settles a load that has ended.
  Result<SequenceInfo> info(SequenceId id);
  // The page of each block, or kNoPage. Recurrent state has one page, the last entry, which the
  // step updates in place. Valid until the next call that is not const.
  Result<std::span<const PageId>> page_table(SequenceId id, std::size_t group) const;

  std::vector<BlockEvent> take_events();
  const ManagerStats& stats() const;

 private:
  struct State;
  explicit BlockManager(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace tiffin::kv
