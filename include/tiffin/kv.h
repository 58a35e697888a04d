// The KV cache of a model, as blocks in a store.
//
// A Layout says what the engine's cache looks like, a Prompt turns tokens into block keys, and
// Pages point at the engine's tensors. All three are immutable, cheap to copy and safe to share
// between threads. docs/formats.md specifies the keys.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tiffin/client.h"

namespace tiffin::kv {

using Token = std::uint32_t;
using Digest = std::array<char, 16>;
using PageId = std::uint32_t;

inline constexpr PageId kNoPage = UINT32_MAX;
inline constexpr std::size_t kMaxGroups = 1024;
inline constexpr std::uint32_t kMaxShards = 1024;
inline constexpr std::uint64_t kMaxBlockTokens = std::uint64_t{1} << 20;
inline constexpr std::uint64_t kMaxPromptTokens = std::uint64_t{1} << 26;

// Says which blocks a sequence needs in order to go on.
enum class Attention : std::uint8_t {
  kFull,       // All. MLA and a sparse indexer are full attention with pages of another shape.
  kSliding,    // Those of the last `window - 1` tokens: the window includes the next token.
  kRecurrent,  // The last. A block is the state after its last token.
  kChunked,    // Those since the last multiple of `window`.
};

// Layers whose pages have one shape. A stored block holds one page of each.
struct Group {
  std::string name;
  std::vector<std::uint32_t> layers;
  std::string dtype;  // As torch names it: "bfloat16", "float8_e4m3fn", "uint8".
  std::uint32_t block_tokens = 16;
  std::vector<std::uint64_t> page_shape;
  // Whatever else decides the meaning of a page's bytes, such as its axes' order or the kernel.
  std::string page_format = {};
  std::uint32_t shards = 1;  // 1 if all ranks hold the same.
  Attention attention = Attention::kFull;
  std::uint64_t window = 0;  // For kSliding and kChunked.
  // The factor of `shards` that splits tokens rather than heads: decode context parallelism.
  // `block_tokens` counts a block's tokens on all of them together.
  std::uint32_t context_shards = 1;
  std::uint32_t stage = 0;  // Of a pipeline. Each stage has groups of its own.
};

// The first block of a group that a sequence needs in order to go on after `tokens`.
std::uint64_t first_needed_block(const Group& group, std::uint64_t tokens);

// 0 for a name that is not known.
std::uint64_t dtype_bytes(std::string_view dtype);

class Layout {
 public:
  // `model` and `revision` together must tell any two sets of weights apart.
  static Result<Layout> create(std::string_view model, std::string_view revision,
                               std::vector<Group> groups);

  const std::vector<Group>& groups() const { return state_->groups; }
  const Digest& digest() const { return state_->digest; }
  // Matches, and the starts of transfers, are multiples of this: where all groups' blocks end.
  std::uint64_t alignment() const { return state_->alignment; }
  std::uint64_t element_bytes(std::size_t group) const;
  // On one shard.
  std::uint64_t block_bytes(std::size_t group) const;

 private:
  struct State {
    std::vector<Group> groups;
    Digest digest;
    std::uint64_t alignment;
  };
  explicit Layout(State state) : state_(std::make_shared<const State>(std::move(state))) {}

  std::shared_ptr<const State> state_;
};

// An image, a sound or an embedding that stands behind some of a prompt's tokens.
struct Media {
  std::string id;  // A digest of its content.
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

// All but the tokens that shapes a request's KV.
struct Context {
  std::string adapter;  // Must change with the adapter's weights.
  std::string salt;     // Keeps tenants apart.
  std::vector<Media> media;
};

class Chains;

class Prompt {
 public:
  static Result<Prompt> create(const Layout& layout, std::span<const Token> tokens,
                               const Context& context = {});
  // The same, followed by `tokens`. Only the new blocks are hashed.
  Result<Prompt> extended(std::span<const Token> tokens) const;

  const Layout& layout() const;
  std::uint64_t tokens() const;
  // The keys of its whole blocks from `first` on, in order.
  std::vector<Digest> keys(std::size_t group, std::uint32_t shard, std::uint64_t first = 0) const;
  const Chains& chains() const { return *chains_; }

 private:
  explicit Prompt(std::shared_ptr<const Chains> chains) : chains_(std::move(chains)) {}

  std::shared_ptr<const Chains> chains_;
};

// One layer's pages. The first axis counts them; the others are the group's page_shape, with any
// strides. A page is stored in the row-major order of those axes, so listing them in the order of
// the engine's memory gives the longest runs.
struct PagedTensor {
  std::byte* data = nullptr;
  std::size_t element_bytes = 0;
  std::vector<Axis> axes;
  bool writable = true;
  int gpu = kHost;  // The same for all of a rank's tensors.
};

struct GroupPages {
  std::vector<PagedTensor> tensors;  // One for each layer; none if another stage has the group.
  std::uint32_t shard = 0;
};

// One rank's cache. The memory is borrowed. On a GPU, a transfer starts at once unless its
// CallOptions::gpu says what to wait for.
class Pages {
 public:
  struct State;
  static Result<Pages> create(const Layout& layout, const std::vector<GroupPages>& groups);
  // Copies one page of each of a group's layers onto another.
  Status copy(std::size_t group, PageId from, PageId to) const;
  const State& state() const { return *state_; }

 private:
  explicit Pages(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// Some of a prompt's tokens. `start` is aligned, and the caller has what it needs to go on there.
struct Range {
  std::uint64_t start = 0;
  std::optional<std::uint64_t> stop = std::nullopt;  // The prompt's end, if not given.
};

// Which tokens to move, and where the engine keeps them.
struct Transfer {
  // For each group, the page of each block, counted from the prompt's first token. Outside full
  // attention a block may have kNoPage. Groups may use the same numbers.
  std::vector<std::vector<PageId>> page_tables;
  std::uint64_t start = 0;
  std::optional<std::uint64_t> stop = std::nullopt;
};

struct LeasedPrefix {
  std::uint64_t tokens = 0;
  Lease lease;
};

// The length of the longest prefix for which every group, on every shard, has what it needs. It
// makes no round trip, and starts the read-ahead of what is on disk.
Result<std::uint64_t> match(const Client& client, const Prompt& prompt, const Range& range = {},
                            const CallOptions& call = {});

// The same, and keeps what that prefix needs until it is loaded under the lease.
Result<LeasedPrefix> lease(const Client& client, const Prompt& prompt,
                           std::chrono::milliseconds ttl, const Range& range = {},
                           const CallOptions& call = {});

// Finds the longest prefix that this rank's stored blocks and its tables allow, loads what that
// needs, and returns its length. Other pages are untouched, unless a block is lost during the call.
// After an error, no page can be trusted.
Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease = LeaseId::kNone,
                           const CallOptions& call = {});

// Stores the whole blocks that have a page and that the store lacks. Returns the longest prefix
// that they complete for this rank, which is short of `stop` if the store had no room.
Result<std::uint64_t> save(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer,
                           const PutOptions& options = {.wait_for_room = false},
                           const CallOptions& call = {});

// One block and its page, on whichever shard. Plain data, so that a scheduler can plan a transfer
// and send it to its ranks.
struct Move {
  Digest link;    // Of the prompt up to the block's end.
  Digest parent;  // The link before it; unused for a first block.
  std::uint32_t group;
  std::uint32_t number;
  PageId page;
};

// The blocks that a sequence needs in order to go on at `stop`, in the order of their tokens.
Result<std::vector<Move>> plan_load(const Prompt& prompt, const Transfer& transfer);
// All whole blocks that have a page, in that order. A group with an empty table is left out.
Result<std::vector<Move>> plan_save(const Prompt& prompt, const Transfer& transfer);

struct Moved {
  std::vector<bool> done;   // For each move; true for the groups of other stages.
  std::uint64_t bytes = 0;  // Copied.
};

// Lets other threads use the first layers of one load while the rest are being copied.
class LayerProgress {
 public:
  struct State;
  LayerProgress();

  // True once all the blocks are held in memory. The load then goes on to its end, whatever its
  // deadline, and only a failing GPU can stop it. It stays false for a load that lacks a block, or
  // that is too large to hold at once.
  bool is_assured() const;
  // For an assured load: returns when the layers up to this number are in their pages.
  Status wait_for(std::uint32_t layer) const;
  State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

struct LoadOptions {
  bool leased = false;  // The hits were counted already. The lease goes on, for the other ranks.
  std::optional<LayerProgress> by_layer = std::nullopt;
};

// A move is done if its page is now filled.
Result<Moved> load_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const LoadOptions& options = {}, const CallOptions& call = {});

// A move is done if the store now has its block. A block that is named twice is copied once.
Result<Moved> save_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const PutOptions& options = {.wait_for_room = false},
                          const CallOptions& call = {});

}  // namespace tiffin::kv
