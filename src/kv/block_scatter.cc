#include "kv/block_scatter.h"

#include <algorithm>
#include <array>
#include <map>

#include "client/copier.h"
#include "kv/block_transfer.h"
#include "util/sizes.h"

namespace tiffin::kv {
namespace {

// Some layers of one stored object, which this rank holds.
struct Piece {
  std::size_t key_index;
  const std::byte* object;
  LayerRange layers;
};

// Copies lists of pieces into the pages.
class Scatterer {
 public:
  Scatterer(client::Call& call, const RankMoves& selected, client::Direction direction)
      : call_(call), selected_(selected), copier_(call, direction) {}

  client::Copier& copier() { return copier_; }

  // Returns when the pieces are in their pages.
  Status run(std::span<const Piece> pieces) {
    const Status started = call_.device() != nullptr ? start_on_gpu(pieces) : run_on_cpu(pieces);
    const Status finished = copier_.finish();
    return started.ok() ? finished : started;
  }

 private:
  static constexpr std::uint64_t kFirstGpuPlanBytes = 2 * kMiB;
  // About what a thread copies between two checks of the deadline.
  static constexpr std::uint64_t kCpuPartBytes = kMiB;
  static constexpr std::size_t kPiecesPerPart = 4;

  // Some layers of a few adjacent pieces.
  struct Part {
    std::span<const Piece> pieces;
    LayerRange layers;
  };

  std::uint64_t bytes_of(const Piece& piece) const {
    return selected_.layer_bytes(piece.key_index) * piece.layers.size();
  }

  void add_to_plan(const Piece& piece, const Pages::State::Position& position, LayerRange layers,
                   kernels::CopyPlan& plan) const {
    const std::byte* source = piece.object + selected_.offset_of(piece.key_index, layers.first);
    selected_.memory(piece.key_index).for_each_region(position, layers, [&](const Target& to) {
      plan.copy(to, {source, to.run_bytes, to.runs, static_cast<std::ptrdiff_t>(to.run_bytes)});
      source += to.size();
    });
  }

  // The GPU copies one plan while the CPU builds the next, so the plans start small.
  Status start_on_gpu(std::span<const Piece> pieces) {
    std::uint64_t plan_bytes = kFirstGpuPlanBytes;
    plan_.clear();
    for (const Piece& piece : pieces) {
      if (plan_.bytes() > 0 && plan_.bytes() + bytes_of(piece) > plan_bytes) {
        TIFFIN_TRY(copier_.start(plan_));
        plan_.clear();
        plan_bytes = std::min(2 * plan_bytes, gpu::CopyQueue::kMaxBytesInFlight);
      }
      add_to_plan(piece, selected_.position(piece.key_index), piece.layers, plan_);
    }
    return copier_.start(plan_);
  }

  // Adjacent pieces are usually the heads of one block. Copying them together, layer by layer,
  // fills each page at once, and gives the copy kernel several objects to read in turns.
  Status run_on_cpu(std::span<const Piece> pieces) {
    std::vector<Part> parts;
    std::uint64_t bytes = 0;
    while (!pieces.empty()) {
      const LayerRange layers = pieces[0].layers;
      std::size_t count = 0;
      std::uint64_t layer_bytes = 0;
      while (count < std::min(pieces.size(), kPiecesPerPart) && pieces[count].layers == layers &&
             layer_bytes < kCpuPartBytes)
        layer_bytes += selected_.layer_bytes(pieces[count++].key_index);
      const auto step = static_cast<std::uint32_t>(divide_up(kCpuPartBytes, layer_bytes));
      for (std::uint32_t first = layers.first; first < layers.end; first += step)
        parts.push_back({pieces.first(count), layers.intersect({first, first + step})});
      bytes += layer_bytes * layers.size();
      pieces = pieces.subspan(count);
    }
    return copier_.run_in_parts(
        parts.size(), bytes,
        [&](std::size_t part, kernels::CopyPlan& plan) { add_to_plan(parts[part], plan); });
  }

  void add_to_plan(const Part& part, kernels::CopyPlan& plan) const {
    std::array<Pages::State::Position, kPiecesPerPart> positions{};
    for (std::size_t i = 0; i < part.pieces.size(); ++i)
      positions[i] = selected_.position(part.pieces[i].key_index);
    for (std::uint32_t layer = part.layers.first; layer < part.layers.end; ++layer) {
      for (std::size_t i = 0; i < part.pieces.size(); ++i)
        add_to_plan(part.pieces[i], positions[i], {layer, layer + 1}, plan);
    }
  }

  client::Call& call_;
  const RankMoves& selected_;
  client::Copier copier_;
  kernels::CopyPlan plan_;
};

// One layer of one group.
struct GroupLayer {
  std::uint32_t group;
  std::uint32_t position;  // In Group::layers.
};

std::map<std::uint32_t, std::vector<GroupLayer>> layers_by_number(const Pages::State& pages) {
  std::map<std::uint32_t, std::vector<GroupLayer>> layers;
  for (std::uint32_t group = 0; group < pages.groups.size(); ++group) {
    if (!pages.groups[group].is_on_rank()) continue;
    const LayerRange held = pages.groups[group].range;
    for (std::uint32_t position = held.first; position < held.end; ++position)
      layers[pages.layout.groups()[group].layers[position]].push_back({group, position});
  }
  return layers;
}

}  // namespace

Status scatter_objects(client::Call& call, const RankMoves& selected,
                       std::span<const client::StagedValue> objects, client::Direction direction) {
  std::vector<Piece> pieces;
  pieces.reserve(objects.size());
  for (const auto& [key_index, bytes] : objects)
    pieces.push_back({key_index, bytes.data(), selected.held_layers(key_index)});
  return Scatterer(call, selected, direction).run(pieces);
}

Status scatter_by_layer(client::Call& call, const RankMoves& selected, const client::Lookup& lookup,
                        LayerProgress::State& progress) {
  std::vector<std::vector<Piece>> objects_of_group(selected.pages().groups.size());
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    objects_of_group[selected.chain(key_index).group].push_back(
        {key_index, lookup.bytes(key_index).data(), selected.held_layers(key_index)});
  }
  Scatterer scatterer(call, selected, client::Direction::kToDevice);
  scatterer.copier().ignore_deadline();
  std::vector<Piece> pieces;
  Status copied;
  for (const auto& [number, parts] : layers_by_number(selected.pages())) {
    // Announces that the layers before this one are loaded. The first call sets is_assured().
    progress.advance_to(number, copied);
    pieces.clear();
    for (const auto& [group, position] : parts) {
      for (Piece piece : objects_of_group[group]) {
        piece.layers = piece.layers.intersect({position, position + 1});
        if (piece.layers.size() > 0) pieces.push_back(piece);
      }
    }
    copied = scatterer.run(pieces);
    if (!copied.ok()) break;
  }
  progress.advance_to(UINT64_MAX, copied);
  return copied;
}

}  // namespace tiffin::kv
