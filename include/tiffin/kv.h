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

inline constexpr std::size_t kMaxGroups = 256;
inline constexpr std::uint32_t kMaxShards = 1024;
inline constexpr std::uint64_t kMaxBlockTokens = std::uint64_t{1} << 20;
inline constexpr std::uint64_t kMaxPromptTokens = std::uint64_t{1} << 26;

enum class Attention : std::uint8_t {
  kFull,  // A prefix needs every one of its blocks.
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
};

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

class Prompt {
 public:
  static Result<Prompt> create(const Layout& layout, std::span<const Token> tokens,
                               const Context& context = {});

  const Layout& layout() const { return state_->layout; }
  std::uint64_t tokens() const { return state_->tokens; }
  // The keys of its whole blocks, in order.
  std::vector<Digest> keys(std::size_t group, std::uint32_t shard) const;

 private:
  struct State {
    Layout layout;
    std::uint64_t tokens;
    std::vector<std::vector<Digest>> chains;  // One for each distinct block size.
    std::vector<std::size_t> chain_of_group;
  };
  explicit Prompt(State state) : state_(std::make_shared<const State>(std::move(state))) {}

  std::shared_ptr<const State> state_;
};

// One layer's pages. The first axis counts them; the others are the group's page_shape, with any
// strides. A page is stored in the row-major order of those axes, so listing them in the order of
// the engine's memory gives the longest runs.
struct PagedTensor {
  std::byte* data = nullptr;
  std::size_t element_bytes = 0;
  std::vector<Axis> axes;
  bool writable = true;
};

struct GroupPages {
  std::vector<PagedTensor> tensors;  // One for each layer.
  std::uint32_t shard = 0;
};

// One rank's cache. The memory is borrowed.
class Pages {
 public:
  struct State;
  static Result<Pages> create(const Layout& layout, const std::vector<GroupPages>& groups);
  const State& state() const { return *state_; }

 private:
  explicit Pages(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// Which tokens to move, and where the engine keeps them.
struct Transfer {
  // For each group, the page of each block, counted from the prompt's first token.
  std::vector<std::vector<std::uint32_t>> page_tables;
  std::uint64_t start = 0;
  std::optional<std::uint64_t> stop = std::nullopt;  // The prompt's end, if not given.
};

struct LeasedPrefix {
  std::uint64_t tokens = 0;
  Lease lease;
};

// The length of the longest prefix that every group has on every shard. It makes no round trip,
// and starts the read-ahead of what is on disk.
Result<std::uint64_t> match(const Client& client, const Prompt& prompt,
                            const CallOptions& call = {});

// The same, and keeps that prefix until it is loaded under the lease.
Result<LeasedPrefix> lease(const Client& client, const Prompt& prompt,
                           std::chrono::milliseconds ttl, const CallOptions& call = {});

// Loads this rank's blocks from `start` up to the first that is missing. Returns the token at which
// the loaded part ends; pages after it are untouched, unless a block proved damaged on disk. After
// an error, no page can be trusted.
Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease = LeaseId::kNone,
                           const CallOptions& call = {});

// Stores the whole blocks that the store lacks. Returns the token up to which this rank's blocks
// are stored, which is short of `stop` if the store had no room.
Result<std::uint64_t> save(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer,
                           const PutOptions& options = {.wait_for_room = false},
                           const CallOptions& call = {});

}  // namespace tiffin::kv
