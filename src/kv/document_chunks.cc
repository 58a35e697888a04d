#include "kv/document_chunks.h"

#include "util/kernels/rotate.h"

namespace tiffin::kv {

Target joined_rows(const Target& rows) {
  const bool is_dense = rows.stride == static_cast<std::ptrdiff_t>(rows.run_bytes);
  return is_dense ? Target{rows.data, rows.size()} : rows;
}

template <class Visitor>
void ChunkLoader::for_each_page_rows(const Chunk& chunk, Visitor visit) const {
  std::uint64_t head_offset = 0;
  for (const DocumentPages::State::Tensor& tensor : pages_.tensors) {
    const auto visit_page = [&](std::uint64_t token, const Target& in_page) {
      const std::uint64_t first = token - chunk.position;
      visit(PageRows{tensor, in_page, first, head_offset + (first * tensor.row_bytes())});
    };
    for (std::size_t head = 0; head < tensor.heads(); ++head) {
      tensor.for_each_page(tables_[tensor.table], head, chunk.start, chunk.stop, visit_page);
      head_offset += chunk.tokens * tensor.row_bytes();
    }
  }
}

bool ChunkLoader::add_cos_sin_caches(const Chunk& chunk) {
  if (chunk.origin == chunk.rope_position) return false;
  for (const Rotary& rotary : pages_.rotaries) {
    cos_sin_caches_.push_back(kernels::make_cos_sin_cache(
        rotary.frequencies, rotary.interleaved, chunk.origin, chunk.rope_position, chunk.tokens));
  }
  return true;
}

kernels::Rotation ChunkLoader::rotation_of(const PageRows& rows, const Source& source) const {
  const std::size_t number = rows.tensor.rotary.value_or(0);
  const Rotary& rotary = pages_.rotaries[number];
  const std::vector<float>& cos_sin_cache =
      cos_sin_caches_[cos_sin_caches_.size() - pages_.rotaries.size() + number];
  const Target& target = rows.in_page;
  return {{target.data, source.data, target.run_bytes, target.runs, target.stride, source.stride},
          &cos_sin_cache[rows.first * 2 * rotary.size],
          rotary.start,
          rotary.size,
          rows.tensor.element_type,
          rotary.interleaved};
}

void ChunkLoader::add(const Chunk& chunk, const std::byte* stored) {
  const bool rotates_during_copy = !pages_.gpu && add_cos_sin_caches(chunk);
  for_each_page_rows(chunk, [&](const PageRows& rows) {
    const std::size_t row_bytes = rows.in_page.run_bytes;
    if (rotates_during_copy && rows.tensor.rotary) {
      plan_.rotate(rotation_of(rows, {stored + rows.offset, row_bytes, rows.in_page.runs,
                                      static_cast<std::ptrdiff_t>(row_bytes)}));
    } else {
      const Target target = joined_rows(rows.in_page);
      plan_.scatter({stored + rows.offset, target.size()}, {&target, 1});
    }
  });
  if (pages_.gpu) add_rotations(chunk);
}

std::vector<Target> ChunkLoader::regions_of(const Chunk& chunk) const {
  std::vector<Target> regions;
  std::uint64_t covered = 0;
  const auto skip_to = [&](std::uint64_t offset) {
    if (offset > covered) regions.push_back({nullptr, offset - covered});
  };
  for_each_page_rows(chunk, [&](const PageRows& rows) {
    skip_to(rows.offset);
    regions.push_back(joined_rows(rows.in_page));
    covered = rows.offset + rows.in_page.size();
  });
  skip_to(chunk.tokens * pages_.token_bytes);
  return regions;
}

void ChunkLoader::add_rotations(const Chunk& chunk) {
  if (!add_cos_sin_caches(chunk)) return;
  for_each_page_rows(chunk, [&](const PageRows& rows) {
    const auto& [data, run_bytes, runs, stride] = rows.in_page;
    if (rows.tensor.rotary)
      gpu_rotations_.push_back(rotation_of(rows, {data, run_bytes, runs, stride}));
  });
}

}  // namespace tiffin::kv
