// Where the bytes of a stored chunk of a document go in an engine's pages. A chunk has each tensor
// in turn, and within it each head's tokens.
#pragma once

#include <vector>

#include "kv/document_pages.h"
#include "util/kernels/copy.h"

namespace tiffin::kv {

using PageTables = std::span<const std::vector<PageId>>;

// One stored chunk, and the part of it that is wanted.
struct Chunk {
  std::size_t placement;
  std::uint64_t origin;    // Of its first token, as computed.
  std::uint64_t position;  // Of that token in the pages.
  std::uint64_t turned_to;
  std::uint64_t tokens;
  std::uint64_t start;
  std::uint64_t stop;
};

// Rows that follow one another are one run.
Target joined_rows(const Target& rows);

// Plans loads, and owns the turns that its plans point at. The CPU turns keys as it copies them. A
// GPU turns them afterwards in their pages, where it reads them much faster than across the bus.
class ChunkLoader {
 public:
  ChunkLoader(const DocumentPages::State& pages, PageTables tables)
      : pages_(pages), tables_(tables) {}

  // For a chunk in the arena.
  void add(const Chunk& chunk, const std::byte* stored);
  // For a chunk that reaches a GPU from another node: the regions that its bytes go to, in order,
  // with no data for those that are not wanted. Once they are there, call add_rotations().
  std::vector<Target> regions_of(const Chunk& chunk) const;
  void add_rotations(const Chunk& chunk);

  const kernels::CopyPlan& plan() const { return plan_; }
  std::span<const kernels::Rotation> gpu_rotations() const { return gpu_rotations_; }

 private:
  // One head's rows in one page.
  struct Rows {
    const DocumentPages::State::Tensor& tensor;
    Target in_page;
    std::uint64_t first;   // The first row's token, counted from the chunk's start.
    std::uint64_t offset;  // Of the first row, in the stored chunk.
  };

  template <class Use>
  void for_each_rows(const Chunk& chunk, Use use) const;
  // Returns false if the chunk stays at its position, and so needs none.
  bool add_turns(const Chunk& chunk);
  // With the turns that were added last.
  kernels::Rotation rotation_of(const Rows& rows, const Source& source) const;

  const DocumentPages::State& pages_;
  PageTables tables_;
  kernels::CopyPlan plan_;
  std::vector<kernels::Rotation> gpu_rotations_;
  std::vector<std::vector<float>> turns_;
};

}  // namespace tiffin::kv
