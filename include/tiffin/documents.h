// Documents: KV that is computed once behind a preamble, and loaded at any position of any prompt.
//
// Moved KV is approximate, since it never saw the tokens that now come before it. It has keys of
// its own, which no prefix match looks at. docs/formats.md specifies them.
#pragma once

#include <map>
#include <unordered_map>

#include "tiffin/kv.h"

namespace tiffin::kv {

// A document's KV is stored in chunks of this many tokens.
inline constexpr std::uint64_t kChunkTokens = 64;
inline constexpr std::size_t kMaxTokenTensors = 4096;
inline constexpr std::uint32_t kMaxRotarySize = 4096;

// Plain data, so that a scheduler can send it to its ranks.
struct Document {
  static Result<Document> create(std::span<const Token> tokens, std::span<const Token> preamble,
                                 std::string_view adapter = {}, std::string_view salt = {});
  // The named keys of its chunks, for pages of this format.
  std::vector<std::string> keys(std::string_view format) const;

  Digest digest;
  std::uint64_t origin;  // The position at which it is computed: the preamble's length.
  std::uint64_t tokens;
};

// Where the rotary part lies in a row, and how it turns. Scalings that do not depend on the length
// (linear, Llama 3, YaRN) are all in the frequencies.
struct Rotary {
  std::vector<float> frequencies;  // Radians a position, for each pair.
  std::uint32_t start = 0;
  std::uint32_t size = 0;
  bool interleaved = false;  // Pairs are neighbours. Otherwise, as in NeoX, half of `size` apart.
};

struct TokenTensor {
  PagedTensor tensor;  // [pages, heads, tokens, width], with the last axis contiguous.
  std::string dtype;
  std::optional<Rotary> rotary = std::nullopt;  // Only in float32, float16 and bfloat16.
  std::uint32_t table = 0;                      // Which of a call's page tables it follows.
};

// One rank's cache, token by token. The memory is borrowed. Immutable, and cheap to copy.
class DocumentPages {
 public:
  struct State;
  // `model` must tell any two sets of weights apart, and `part` the ranks that hold different KV.
  static Result<DocumentPages> create(std::string_view model, std::string_view part,
                                      std::vector<TokenTensor> tensors);
  // A digest of all that gives stored bytes their meaning. The size of a page is no part of it.
  const std::string& format() const;
  const State& state() const { return *state_; }

 private:
  explicit DocumentPages(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

struct Placement {
  Document document;
  std::uint64_t position;
  // The position that its keys are to have, if not the one at which they are put.
  std::optional<std::uint64_t> turned_to = std::nullopt;
};

// Stores the chunks that the store lacks, from pages that have the document right behind its
// preamble. False if there was no room for all.
Result<bool> save_document(const Client& client, const Document& document,
                           const DocumentPages& pages,
                           std::span<const std::vector<PageId>> page_tables,
                           const CallOptions& call = {});

// Fills each document's tokens that lie within the transfer, which need not be aligned, and turns
// their keys on the way. Placements are in order. False for a document that the store lacks any of;
// its tokens are then untouched, unless it was lost during the call.
Result<std::vector<bool>> load_documents(const Client& client,
                                         std::span<const Placement> placements,
                                         const DocumentPages& pages, const Transfer& transfer,
                                         const CallOptions& call = {});

// Finds known runs of tokens anywhere in a prompt. For one thread at a time.
class DocumentFinder {
 public:
  struct Found {
    std::uint64_t id;
    std::uint64_t position;
  };

  DocumentFinder();

  // Equal tokens get the same id.
  Result<std::uint64_t> add(std::span<const Token> tokens);
  void remove(std::uint64_t id);
  // From the left, the longest at each place, without overlap. It makes at most 64 look-ups for
  // each token, and finds no more once those are spent. Only hundreds of documents that share over
  // half of their tokens, in a prompt that repeats those, come near that.
  std::vector<Found> find(std::span<const Token> prompt) const;

 private:
  // The documents that begin with certain tokens, whose number is a power of two.
  struct Opening {
    std::size_t documents = 0;
    // Of those that are less than twice as long: how many have each length.
    std::map<std::size_t, std::size_t, std::greater<>> lengths;
  };

  std::uint64_t base_;
  std::unordered_map<std::uint64_t, Opening> openings_;              // By hash.
  std::unordered_map<std::uint64_t, std::vector<Token>> documents_;  // By hash, which is the id.
};

}  // namespace tiffin::kv
