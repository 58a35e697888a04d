#include "kv/document_chunks.h"

#include "util/kernels/rotate.h"

namespace tiffin::kv {

Target joined_rows(const Target& rows) {
  const bool is_dense = rows.stride == static_cast<std::ptrdiff_t>(rows.run_bytes);
  return is_dense ? Target{rows.data, rows.size()} : rows;
}

template <class Use>
void ChunkLoader::for_each_rows(const Chunk& chunk, Use use) const {
  std::uint64_t head_offset = 0;
  for (const DocumentPages::State::Tensor& tensor : pages_.tensors) {
    const auto use_page = [&](std::uint64_t token, const Target& in_page) {
      const std::uint64_t first = token - chunk.position;
      use(Rows{tensor, in_page, first, head_offset + (first * tensor.row_bytes())});
    };
    for (std::size_t head = 0; head < tensor.heads(); ++head) {
      tensor.for_each_page(tables_[tensor.table], head, chunk.start, chunk.stop, use_page);
      head_offset += chunk.tokens * tensor.row_bytes();
    }
  }
}

bool ChunkLoader::add_turns(const Chunk& chunk) {
  if (chunk.origin == chunk.turned_to) return false;
  for (const Rotary& rotary : pages_.rotaries) {
    turns_.push_back(kernels::turns_between(rotary.frequencies, rotary.interleaved, chunk.origin,
                                            chunk.turned_to, chunk.tokens));
  }
  return true;
}

kernels::Rotation ChunkLoader::rotation_of(const Rows& rows, const Source& source) const {
  const std::size_t number = rows.tensor.rotary.value_or(0);
  const Rotary& rotary = pages_.rotaries[number];
  const std::vector<float>& turns = turns_[turns_.size() - pages_.rotaries.size() + number];
  const Target& target = rows.in_page;
  return {{target.data, source.data, target.run_bytes, target.runs, target.stride, source.stride},
          &turns[rows.first * 2 * rotary.size],
          rotary.start,
          rotary.size,
          rows.tensor.real,
          rotary.interleaved};
}

void ChunkLoader::add(const Chunk& chunk, const std::byte* stored) {
  const bool turns_on_the_way = !pages_.gpu && add_turns(chunk);
  for_each_rows(chunk, [&](const Rows& rows) {
    const std::size_t row_bytes = rows.in_page.run_bytes;
    if (turns_on_the_way && rows.tensor.rotary) {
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
  for_each_rows(chunk, [&](const Rows& rows) {
    skip_to(rows.offset);
    regions.push_back(joined_rows(rows.in_page));
    covered = rows.offset + rows.in_page.size();
  });
  skip_to(chunk.tokens * pages_.token_bytes);
  return regions;
}

void ChunkLoader::add_rotations(const Chunk& chunk) {
  if (!add_turns(chunk)) return;
  for_each_rows(chunk, [&](const Rows& rows) {
    const auto& [data, run_bytes, runs, stride] = rows.in_page;
    if (rows.tensor.rotary)
      gpu_rotations_.push_back(rotation_of(rows, {data, run_bytes, runs, stride}));
  });
}

}  // namespace tiffin::kv
