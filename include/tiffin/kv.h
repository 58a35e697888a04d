// Stores a model's KV cache as blocks, and finds and loads the longest cached prefix of a prompt.
//
// A Layout describes the engine's cache, a Prompt turns tokens into block keys, and Pages refer to
// the engine's tensors. All three are immutable, cheap to copy and thread-safe.
// docs/reference/formats.md specifies the keys.
//
// Functions that take a Client follow the rules in client.h for thread safety, blocking, buffer
// lifetime and errors. They also fail with kInvalidArgument if a range, a page table or a page
// number does not fit the prompt or the pages. The other functions never contact a node.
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
inline constexpr std::size_t kMaxCanonicalLayers = 512;  // In one group.
inline constexpr std::uint64_t kMaxBlockTokens = std::uint64_t{1} << 20;
inline constexpr std::uint64_t kMaxPromptTokens = std::uint64_t{1} << 26;

// The kind of attention, which determines the blocks that a sequence needs to resume at a position.
enum class Attention : std::uint8_t {
  kFull,       // All blocks. MLA and sparse indexers are full attention with another page shape.
  kSliding,    // The blocks of the last `window - 1` tokens; the window includes the next token.
  kRecurrent,  // The last block, which holds the state after its last token.
  kChunked,    // The blocks since the last multiple of `window`.
};

// How one engine holds a group that is stored in the canonical form. The keys do not depend on it,
// so engines that differ only here, in their strides or in their heads per rank share blocks.
//
// In such a group, `layers` lists the layers of all pipeline stages, each shard is one KV head of
// the model, and `page_shape` is [block_tokens, width]: one block of one head in one layer.
struct Canonical {
  std::uint32_t page_tokens = 16;  // The engine's block size, a multiple of Group::block_tokens.
  // How many of the layers each pipeline stage holds, in order. Empty if there is one stage.
  std::vector<std::uint32_t> stage_layers = {};
};

// A set of layers whose pages have the same shape. A stored block holds one page of each layer.
struct Group {
  std::string name;
  std::vector<std::uint32_t> layers;
  std::string dtype;  // The name in torch, such as "bfloat16", "float8_e4m3fn" or "uint8".
  std::uint32_t block_tokens = 16;
  std::vector<std::uint64_t> page_shape;
  // Names anything else that affects the meaning of a page's bytes, such as axis order or kernel.
  std::string page_format = {};
  std::uint32_t shards = 1;  // The number of distinct shards; 1 if all ranks hold the same data.
  Attention attention = Attention::kFull;
  std::uint64_t window = 0;  // For kSliding and kChunked.
  // The factor of `shards` that splits tokens instead of heads (decode context parallelism).
  // `block_tokens` counts a block's tokens across all of these shards.
  std::uint32_t context_shards = 1;
  std::uint32_t stage = 0;  // The pipeline stage. Each stage has its own groups.
  // If set, `context_shards` and `stage` keep their defaults, and `attention` is not kRecurrent.
  std::optional<Canonical> canonical = std::nullopt;
};

// Returns the first block of `group` that a sequence needs to resume after `tokens` tokens. It
// starts a page, since an engine treats a page as filled or not.
std::uint64_t first_needed_block(const Group& group, std::uint64_t tokens);

// Returns the size of one element of `dtype`, or 0 if the name is unknown.
std::uint64_t dtype_bytes(std::string_view dtype);

// Describes an engine's KV cache. All of it but Canonical's fields is hashed into every block key.
class Layout {
 public:
  // Creates a layout. `model` and `revision` together must uniquely identify the weights. Fails
  // with kInvalidArgument if `model` is empty or a group is invalid.
  static Result<Layout> create(std::string_view model, std::string_view revision,
                               std::vector<Group> groups);

  const std::vector<Group>& groups() const { return state_->groups; }
  const Digest& digest() const { return state_->digest; }
  // Like digest(), but covers Canonical's fields too. A prompt or a plan fits only the pages of a
  // layout with the same engine digest.
  const Digest& engine_digest() const { return state_->engine_digest; }
  // Returns the least common multiple of the tokens in the groups' pages. Match lengths and the
  // starts of transfers are multiples of it.
  std::uint64_t alignment() const { return state_->alignment; }
  std::uint64_t element_bytes(std::size_t group) const;
  // Returns the size of one block of `group`, on one shard and in all of the group's layers.
  std::uint64_t block_bytes(std::size_t group) const;

 private:
  struct State {
    std::vector<Group> groups;
    Digest digest;
    Digest engine_digest;
    std::uint64_t alignment;
  };
  explicit Layout(State state) : state_(std::make_shared<const State>(std::move(state))) {}

  std::shared_ptr<const State> state_;
};

// An image, audio clip or embedding that a range of placeholder tokens stands for.
struct Media {
  std::string id;  // A digest of its content.
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

// Everything besides the tokens that affects a request's KV.
struct Context {
  std::string adapter;  // Must change with the adapter's weights.
  std::string salt;     // Requests with different salts never share blocks.
  std::vector<Media> media;
};

class Locations;
class PrefixHashes;

// The chain of block hashes of a token sequence, from which its block keys are derived.
class Prompt {
 public:
  // Hashes `tokens`, which need not outlive the call. Fails with kInvalidArgument if there are more
  // than kMaxPromptTokens, or if a media item has no id or covers no token of the prompt.
  static Result<Prompt> create(const Layout& layout, std::span<const Token> tokens,
                               const Context& context = {});
  // Returns this prompt followed by `tokens`. Only the new blocks are hashed.
  Result<Prompt> extended(std::span<const Token> tokens) const;

  const Layout& layout() const;
  std::uint64_t tokens() const;
  // Returns the keys of the full blocks from block `first` on. `group` must be in the layout.
  // Each pipeline stage stores its own layers of a canonical block; these are the first stage's.
  std::vector<Digest> keys(std::size_t group, std::uint32_t shard, std::uint64_t first = 0) const;
  // The same, but a block that a lease found as other stages stored it has their first stage's key.
  std::vector<Digest> keys(std::size_t group, std::uint32_t shard, std::uint64_t first,
                           const Locations& leased) const;
  // Returns the block hashes, for the library.
  const PrefixHashes& chains() const { return *hashes_; }

 private:
  explicit Prompt(std::shared_ptr<const PrefixHashes> hashes) : hashes_(std::move(hashes)) {}

  std::shared_ptr<const PrefixHashes> hashes_;
};

// One layer's pages. The first axis indexes the pages, and the others match the group's page_shape,
// with any strides. A page is stored in row-major order of those axes, so copies are fastest if the
// axes are listed in their order in memory.
//
// For a canonical group the axes are [pages, heads, tokens, width], with any strides. `tokens` is a
// multiple of the group's block_tokens and divides its page_tokens. If it is smaller, each page of
// the page tables is that many consecutive entries of the first axis.
struct PagedTensor {
  std::byte* data = nullptr;
  std::size_t element_bytes = 0;
  std::vector<Axis> axes;
  bool writable = true;
  int gpu = kHost;  // A GPU ordinal or kHost. It must be the same for all tensors of a rank.
};

struct GroupPages {
  std::vector<PagedTensor> tensors;  // One per layer; empty if the group is on another stage.
  std::uint32_t shard = 0;  // For a canonical group: the number of the tensors' first head.
  // Whether other ranks on this host load the same shard, as with MLA. Blocks on other nodes are
  // then read through the local node, so that they cross the network once. If unset, load_blocks()
  // assumes this of a group with one shard, and load() of no group.
  std::optional<bool> shared = std::nullopt;
  std::uint32_t stage = 0;  // For a canonical group: the stage whose layers `tensors` has.
  // Ranks that hold the same shard can divide its saves. All `savers` of them must make the same
  // calls, each with its own `saver` from 0. A rank reports the other savers' blocks as stored.
  std::uint32_t saver = 0;
  std::uint32_t savers = 1;
};

// One rank's KV cache. The caller owns the memory and must keep it valid while the Pages are in
// use. A transfer waits for a GPU's earlier work only if CallOptions::gpu is from Gpu::after().
class Pages {
 public:
  struct State;
  // Takes one GroupPages for each group of `layout`. Fails with kInvalidArgument if the tensors do
  // not match the layout or are on several devices, and as Gpu::open() does.
  static Result<Pages> create(const Layout& layout, const std::vector<GroupPages>& groups);
  // Copies page `from` to page `to` in every layer of `group`, and blocks until the copy is done.
  // Fails with kInvalidArgument unless they are two different pages of writable tensors.
  Status copy(std::size_t group, PageId from, PageId to) const;
  const State& state() const { return *state_; }

 private:
  explicit Pages(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// How a lookup treats the blocks that only the node's object store has.
enum class ObjectStoreUse : std::uint8_t {
  kLoad,  // They are part of the hit. The node starts to read them, and a load waits for them.
  // As kLoad, but lease() leases nothing until they have arrived, and sets `pending_tokens`. This
  // suits a scheduler that polls.
  kPrefetch,
  kSkip,  // They are misses.
};

// A range of a prompt's tokens. `start` must be a multiple of Layout::alignment(). The caller is
// assumed to have all blocks that are needed to resume at `start`.
struct Range {
  std::uint64_t start = 0;
  std::optional<std::uint64_t> stop = std::nullopt;  // Defaults to the end of the prompt.
  // For lease(): a hit that ends before this token is neither leased nor counted, and the result is
  // `start`. This suits a caller that polls while another engine saves the prompt.
  std::uint64_t min_tokens = 0;
  ObjectStoreUse object_store = ObjectStoreUse::kLoad;
  // The engine's prefill speed in tokens per second, or 0 if it is unknown. The object store is
  // used only if it is expected to be faster.
  double prefill_rate = 0;
};

// The tokens to load or save, as in Range, and the pages in which the engine keeps them.
struct Transfer {
  // For each group, the page of each block, starting at the prompt's first token; for a canonical
  // group, of each `page_tokens` tokens. Blocks may have kNoPage, except in full attention.
  // Different groups may use the same page numbers.
  std::vector<std::vector<PageId>> page_tables;
  std::uint64_t start = 0;
  std::optional<std::uint64_t> stop = std::nullopt;
};

// The nodes of a cluster on which a lease holds a prefix's blocks. A load that is given them reads
// from those nodes without a lookup. They are only hints: a block that has moved is looked up
// again. They also name the canonical blocks that an engine with other pipeline stages stored,
// which load_blocks() misses without them. Immutable, cheap to copy and thread-safe.
class Locations {
 public:
  struct State;
  Locations() = default;
  explicit Locations(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  // Returns bytes that a scheduler can send to its ranks: 28 for each run of consecutive blocks of
  // one shard on one node, and each node's address. A rank connects to those addresses.
  std::string encode() const;
  // Fails with kInvalidArgument unless `bytes` is from encode() of the same release.
  static Result<Locations> decode(std::string_view bytes);
  const State& state() const;

 private:
  std::shared_ptr<const State> state_;
};

struct LeasedPrefix {
  std::uint64_t tokens = 0;
  Lease lease = {};
  Locations locations = {};
  // With ObjectStoreUse::kPrefetch: the length of the hit that is still being read, or 0.
  std::uint64_t pending_tokens = 0;
  // The hit's tokens by where they were found: memory, disk, another node and the object store.
  std::array<std::uint64_t, 4> tokens_by_tier = {};
  // Why the hit ends before the range does: "evicted", "removed", "lost" or "absent". Else empty.
  std::string_view miss_reason = {};
};

// Returns the length in tokens of the longest prefix for which the store has all needed blocks of
// every group and shard. Starts reading ahead the blocks that are on disk. Blocks on the local node
// are found without a round trip. They may be evicted before a load; lease() prevents that.
Result<std::uint64_t> match(const Client& client, const Prompt& prompt, const Range& range = {},
                            const CallOptions& call = {});

// Like match(), and leases the blocks until they are loaded with the lease or `ttl` expires.
Result<LeasedPrefix> lease(const Client& client, const Prompt& prompt,
                           std::chrono::milliseconds ttl, const Range& range = {},
                           const CallOptions& call = {});

// Loads the longest prefix for which this rank's blocks are stored and have pages, and returns its
// length in tokens. Other pages are not written, unless a block is lost during the call or under
// `lease`. After an error, the contents of all pages of the transfer are undefined.
Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease = LeaseId::kNone,
                           const CallOptions& call = {});
// The same, with the LeasedPrefix::locations of `lease`, which save the lookup of its blocks.
Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease, const Locations& locations,
                           const CallOptions& call);

// Stores the full blocks that have a page and are not stored yet. Returns the length in tokens of
// the longest prefix that the blocks complete for this rank. A full store shortens that prefix and
// is not an error. The pages must not change during the call.
Result<std::uint64_t> save(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer,
                           const PutOptions& options = {.wait_for_room = false},
                           const CallOptions& call = {});

// One block to load or save, and its page, independent of the shard. It is plain data, so a
// scheduler can plan a transfer and send the plan to its ranks.
struct Move {
  Digest link;    // The block hash, which covers the prompt up to the end of this block.
  Digest parent;  // The hash of the previous block; unused for the first block.
  std::uint32_t group;
  std::uint32_t number;  // The block's index in the prompt.
  PageId page;
};

// Returns the blocks to load so that a sequence can resume at `transfer.stop`, in token order.
// Fails with kInvalidArgument if the transfer is invalid or a needed block has no page.
Result<std::vector<Move>> plan_load(const Prompt& prompt, const Transfer& transfer);
// Returns all full blocks that have a page, in token order. Skips groups with an empty page table.
// Fails with kInvalidArgument if the transfer is invalid.
Result<std::vector<Move>> plan_save(const Prompt& prompt, const Transfer& transfer);

// The result of load_blocks() or save_blocks().
struct Moved {
  std::vector<bool> done;   // One per Move. Always true for groups of other stages.
  std::uint64_t bytes = 0;  // The number of bytes copied.
};

// Lets other threads use the first layers of a load while later layers are still being copied.
// Thread-safe, and copies share their state. Use one per load, in LoadOptions::by_layer.
class LayerProgress {
 public:
  struct State;
  LayerProgress();

  // Returns true once all blocks are referenced in memory. Such an "assured" load runs to
  // completion regardless of its deadline, and only a GPU failure can stop it. Stays false if a
  // block is missing or the load is too large to keep in memory at once. Does not block.
  bool is_assured() const;
  // Blocks until all layers up to and including `layer` are in their pages. Fails with
  // kInvalidArgument if the load is not assured, and with the load's error if a copy failed.
  Status wait_for(std::uint32_t layer) const;
  State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

struct LoadOptions {
  // Set this if lease() has already counted the hits. The load does not end the lease, which other
  // ranks may still need.
  bool leased = false;
  std::optional<LayerProgress> by_layer = std::nullopt;
  Locations locations = {};  // From the lease of the moves' prompt.
};

// Loads the blocks into this rank's pages. Moved::done is true for each page that was filled.
Result<Moved> load_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const LoadOptions& options = {}, const CallOptions& call = {});

// Saves the blocks from this rank's pages. Moved::done is true for each block that the store now
// has. A block that is listed twice is copied once.
Result<Moved> save_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const PutOptions& options = {.wait_for_room = false},
                          const CallOptions& call = {});

}  // namespace tiffin::kv
