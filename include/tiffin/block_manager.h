// Allocates an engine's KV pages to sequences, and reuses blocks that earlier sequences computed.
//
// The engine allocates the memory of the page pools. For each sequence it calls add(), then repeats
// grow(), the forward pass, rewind() if needed and advance(), and finally calls free().
//
// Thread safety: a manager is not thread-safe.
//
// Blocking: without a store, calls block only to copy pages. With a store, calls that allocate
// pages or wait for a load may block for ManagerOptions::store_timeout per request to the store.
//
// Buffer lifetime: tokens are copied. Attached pages must outlive the manager.
//
// Errors: a call that finds too few free pages fails with kStoreFull and changes nothing. An
// unknown SequenceId gives kInvalidArgument. A failure of the store never fails a call; it reduces
// reuse and is counted in ManagerStats.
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

// The eviction priority of the blocks that overlap tokens `start` to `stop`. The lowest priority is
// evicted first, and within a priority the block that has been free longest. If several ranges
// overlap a block, the highest priority applies.
struct Retention {
  unsigned priority = kDefaultPriority;
  std::uint64_t start = 0;
  std::uint64_t stop = UINT64_MAX;
  // How long the priority lasts, counted from when the block becomes reusable or is reused. The
  // block then returns to the default priority.
  std::optional<std::chrono::milliseconds> duration = std::nullopt;
};

struct Request {
  std::span<const Token> prompt;
  std::uint64_t max_new_tokens = 0;
  Context context = {};
  std::vector<Retention> retention = {};
  std::uint64_t max_reused_tokens = UINT64_MAX;  // Lets several ranks agree on one prefix length.
  std::uint64_t max_step_tokens = UINT64_MAX;    // Limits the length of the first step.
};

struct SequenceInfo {
  std::uint64_t tokens = 0;
  // The tokens that the engine must compute next. The KV before `start` is in the pages. `start`
  // equals `stop` after advance(), and both are 0 while the sequence is loading.
  std::uint64_t start = 0;
  std::uint64_t stop = 0;
  std::uint64_t reused_tokens = 0;
  // The part of `reused_tokens` that was reused thanks to the store.
  std::uint64_t loaded_tokens = 0;
  bool loading = false;
};

// Reports that a full block became reusable in a pool, or was evicted from it.
struct BlockEvent {
  enum class Kind : std::uint8_t { kStored, kRemoved };
  std::uint64_t number = 0;  // Counts from 0. A gap means that the event buffer overflowed.
  Kind kind = Kind::kStored;
  std::size_t pool = 0;
  Digest key{};  // The block's key in the pool's first group, on shard 0.
  std::optional<Digest> parent = std::nullopt;
  std::vector<Token> tokens = {};
  unsigned priority = kDefaultPriority;
};

struct ManagerOptions {
  bool reuse = true;          // Enables prefix caching.
  bool partial_reuse = true;  // Also reuses the start of a block.
  // The capacity of the event buffer, which drops its oldest events when full. 0 disables events.
  std::size_t max_events = 0;
  // Evicted blocks of a lower priority are not saved to the store.
  unsigned offload_priority = kDefaultPriority;
  // The timeout of each request to the store. After a failure, the manager does not use the store
  // for five times this long.
  std::chrono::nanoseconds store_timeout = std::chrono::seconds(1);
  std::function<std::chrono::steady_clock::time_point()> now = std::chrono::steady_clock::now;
  double prefill_rate = 0;  // As in Range.
};

struct ManagerStats {
  std::uint64_t prompt_tokens = 0;
  std::uint64_t reused_tokens = 0;
  std::uint64_t loaded_tokens = 0;
  std::uint64_t evicted_blocks = 0;
  std::uint64_t offloaded_blocks = 0;  // Evicted blocks that reached the store.
  std::uint64_t copied_pages = 0;
  std::uint64_t store_errors = 0;
  std::optional<Error> last_store_error;
};

class BlockManager {
 public:
  using CopyPage = std::function<Status(std::size_t group, PageId from, PageId to)>;

  // Creates a manager. Fails with kInvalidArgument if an option is out of range.
  static Result<BlockManager> create(const Pools& pools, const ManagerOptions& options = {});
  BlockManager(BlockManager&& other) noexcept;
  BlockManager& operator=(BlockManager&& other) noexcept;
  ~BlockManager();

  // Lets the manager copy pages, which forks, recurrent snapshots and some partial reuse require.
  // With a `store`, evicted blocks are saved there and loaded again on a hit. Call attach() at most
  // once, before the first sequence. Fails with kInvalidArgument if the pages are read-only, too
  // few or of another layout.
  Status attach(const Pages& pages, const std::optional<Client>& store = std::nullopt);
  // An alternative for pages that the manager cannot access: `copy` performs the copies. They must
  // take effect in order, before the next step. An error from `copy` fails the calling operation.
  Status attach(CopyPage copy);

  const Pools& pools() const;
  // Returns the number of free pages in each pool, including those that hold a reusable block.
  std::vector<std::uint64_t> free_pages() const;
  // Returns Pools::available_tokens() for the pages that are free now.
  std::uint64_t available_tokens() const;

  // Returns, for each pool, the peak number of free pages that the request would take up to its
  // last new token, given what it can reuse from the pools. Changes nothing.
  Result<std::vector<std::uint64_t>> demand(const Request& request) const;
  // Returns whether add() and every later grow() would succeed if no other sequence changed.
  Result<bool> fits(const Request& request) const;

  // Starts a sequence and prepares its first step. Reuses the longest prefix in the pools and the
  // store, except for the prompt's last token. A load from the store runs in the background. Fails
  // with kInvalidArgument if the request is invalid or longer than pools().max_tokens().
  Result<SequenceId> add(const Request& request);
  // Appends `tokens` and prepares the next step, so that the sequence exclusively owns every page
  // that the step writes. Blocks until a pending load ends. The step may cover only part of the
  // remaining tokens if a window's pool is full, or to allow a snapshot of recurrent state. A token
  // and its draft tokens are never split.
  Status grow(SequenceId id, std::span<const Token> tokens = {},
              std::uint64_t max_step_tokens = UINT64_MAX);
  // Drops the last `tokens` tokens, such as rejected drafts. Blocks until a pending load ends.
  // Tokens that advance() has passed can be dropped only while the windows still have the needed
  // blocks, and never with recurrent state; otherwise the call fails with kInvalidArgument.
  Status rewind(SequenceId id, std::uint64_t tokens);
  // Records that the step's KV has been written. Its full blocks become reusable, and blocks that
  // have left a window become free. Fails with kInvalidArgument while the sequence is loading.
  Status advance(SequenceId id);
  // Starts a second sequence that shares this one's pages, with copy-on-write. Fails with
  // kInvalidArgument if a step is pending or attach() was not called.
  Result<SequenceId> fork(SequenceId id);
  // Ends or preempts a sequence at any point, and cancels its pending load. The tokens that
  // advance() has passed stay reusable.
  Status free(SequenceId id);

  // Returns the sequence's state. If its load has just ended, also prepares its first step.
  Result<SequenceInfo> info(SequenceId id);
  // Returns the page of each block, or kNoPage. Recurrent state has one page, the last entry, which
  // a step updates in place. The span is valid until the next non-const call.
  Result<std::span<const PageId>> page_table(SequenceId id, std::size_t group) const;

  // Returns the buffered events, oldest first, and clears the buffer.
  std::vector<BlockEvent> take_events();
  const ManagerStats& stats() const;

 private:
  struct State;
  explicit BlockManager(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace tiffin::kv
