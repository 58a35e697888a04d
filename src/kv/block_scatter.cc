#include "kv/block_scatter.h"

#include <algorithm>
#include <map>

#include "client/copier.h"
#include "kv/block_transfer.h"

namespace tiffin::kv {
namespace {

// Adds copies to a plan, which it hands to the copier whenever it is large enough. A GPU copies one
// plan while the CPU builds the next, so its plans start small. A CPU's plans fit in its cache.
class PlanWriter {
 public:
  PlanWriter(client::Call& call, client::Copier& copier, const RankMoves& selected)
      : copier_(copier),
        selected_(selected),
        largest_bytes_(call.device() != nullptr ? call.host_access().settings.batch_bytes
                                                : kHostPlanBytes),
        plan_bytes_(call.device() != nullptr ? kFirstGpuPlanBytes : largest_bytes_) {}

  // `stored` has all bytes of the object, and `layers` must be held by this rank.
  Status add(std::size_t key_index, std::span<const std::byte> stored, LayerRange layers) {
    const std::uint64_t bytes = selected_.layer_bytes(key_index) * layers.size();
    if (plan_.bytes() > 0 && plan_.bytes() + bytes > plan_bytes_) TIFFIN_TRY(flush());
    regions_.clear();
    selected_.memory(key_index).append_regions(selected_.position(key_index), layers, regions_);
    plan_.scatter(stored.subspan(selected_.offset_of(key_index, layers.first), bytes), regions_);
    return {};
  }

  Status flush() {
    Status started = copier_.start(plan_);
    plan_.clear();
    plan_bytes_ = std::min(2 * plan_bytes_, largest_bytes_);
    return started;
  }

 private:
  static constexpr std::uint64_t kFirstGpuPlanBytes = 2 * kMiB;
  static constexpr std::uint64_t kHostPlanBytes = 128 * kMiB;

  client::Copier& copier_;
  const RankMoves& selected_;
  std::uint64_t largest_bytes_;
  std::uint64_t plan_bytes_;
  kernels::CopyPlan plan_;
  std::vector<Target> regions_;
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
  client::Copier copier(call, direction);
  PlanWriter writer(call, copier, selected);
  for (const auto& [key_index, bytes] : objects)
    TIFFIN_TRY(writer.add(key_index, bytes, selected.held_layers(key_index)));
  TIFFIN_TRY(writer.flush());
  return copier.finish();
}

Status scatter_by_layer(client::Call& call, const RankMoves& selected, const client::Lookup& lookup,
                        LayerProgress::State& progress) {
  std::vector<std::vector<std::size_t>> keys_of_group(selected.pages().groups.size());
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index)
    keys_of_group[selected.chain(key_index).group].push_back(key_index);
  client::Copier copier(call, client::Direction::kToDevice);
  copier.ignore_deadline();
  PlanWriter writer(call, copier, selected);
  const auto start_layer = [&](std::span<const GroupLayer> parts) -> Status {
    for (const auto& [group, position] : parts) {
      for (const std::size_t key_index : keys_of_group[group]) {
        const LayerRange layer =
            selected.held_layers(key_index).intersect({position, position + 1});
        if (layer.size() > 0) TIFFIN_TRY(writer.add(key_index, lookup.bytes(key_index), layer));
      }
    }
    return writer.flush();
  };
  Status copied;
  for (const auto& [number, parts] : layers_by_number(selected.pages())) {
    // Announces that the layers before this one are loaded. The first call sets is_assured().
    progress.advance_to(number, copied);
    copied = start_layer(parts);
    const Status finished = copier.finish();
    if (copied.ok()) copied = finished;
    if (!copied.ok()) break;
  }
  progress.advance_to(UINT64_MAX, copied);
  return copied;
}

}  // namespace tiffin::kv
