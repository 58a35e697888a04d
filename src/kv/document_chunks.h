// Maps the bytes of a stored document chunk to an engine's pages. A chunk is laid out by tensor,
// then by head, then by token. A row is the vector of one head for one token.
#pragma once

#include <vector>

#include "kv/document_pages.h"
#include "util/kernels/copy.h"

namespace tiffin::kv {

using PageTables = std::span<const std::vector<PageId>>;

// One stored chunk. Only its tokens from position `start` to `stop` are transferred.
struct Chunk {
  std::size_t placement;
  std::uint64_t origin;         // The position at which the first token was computed.
  std::uint64_t position;       // The position of the first token in the pages.
  std::uint64_t rope_position;  // The position of the first token for RoPE.
  std::uint64_t tokens;
  std::uint64_t start;
  std::uint64_t stop;
};

// Returns the region as a single run if its rows are contiguous.
Target joined_rows(const Target& rows);

// Builds the copy plan for loading chunks, and owns the cos/sin caches that the plan points to. The
// CPU re-applies RoPE while it copies. A GPU does so afterwards in its own pages, which it reads
// much faster than host memory.
class ChunkLoader {
 public:
  ChunkLoader(const DocumentPages::State& pages, PageTables tables)
      : pages_(pages), tables_(tables) {}

  // Adds a chunk whose bytes are in host memory at `stored`.
  void add(const Chunk& chunk, const std::byte* stored);
  // For a chunk that a GPU receives from another node: returns the regions for its bytes, in order.
  // Regions with null data skip unwanted bytes. Call add_rotations() once the bytes have arrived.
  std::vector<Target> regions_of(const Chunk& chunk) const;
  void add_rotations(const Chunk& chunk);

  const kernels::CopyPlan& plan() const { return plan_; }
  std::span<const kernels::Rotation> gpu_rotations() const { return gpu_rotations_; }

 private:
  // One head's rows in one page.
  struct PageRows {
    const DocumentPages::State::Tensor& tensor;
    Target in_page;
    std::uint64_t first;   // The first row's token, relative to the start of the chunk.
    std::uint64_t offset;  // The first row's byte offset in the stored chunk.
  };

  template <class Visitor>
  void for_each_page_rows(const Chunk& chunk, Visitor visit) const;
  // Adds one cos/sin cache per Rotary. Returns false and adds none if the position is unchanged.
  bool add_cos_sin_caches(const Chunk& chunk);
  // Uses the most recently added cos/sin caches.
  kernels::Rotation rotation_of(const PageRows& rows, const Source& source) const;

  const DocumentPages::State& pages_;
  PageTables tables_;
  kernels::CopyPlan plan_;
  std::vector<kernels::Rotation> gpu_rotations_;
  std::vector<std::vector<float>> cos_sin_caches_;
};

}  // namespace tiffin::kv
