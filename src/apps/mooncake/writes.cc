// Implements Store's puts and upserts.
#include <algorithm>

#include "apps/mooncake/store.h"
#include "util/key.h"
#include "util/sizes.h"

namespace tiffin::mooncake {
namespace {

std::uint64_t size_of(const PutItem& item) {
  std::uint64_t size = 0;
  for (const Source& piece : item.value) size += piece.size();
  return size;
}

Error too_large_error(const PutItem& item, const ClusterView& view) {
  return fail(Code::kStoreFull,
              "'{}' has {}, but the largest segment has {}; raise global_segment_size",
              printable(item.key), format_size(size_of(item)), format_size(view.largest_segment()));
}

}  // namespace

Codes Store::put(std::span<const PutItem> items, const Config& config, WriteMode mode,
                 MemoryLocation memory) {
  const Result<PutOptions> options = config.to_options(items.size(), settings_.soft_pins);
  if (!options.ok()) return Codes(items.size(), report_error(options.error()));

  Codes codes(items.size());
  for (auto& [call, indices] : group_by_device(items, &PutItem::value, memory, buffers_, codes)) {
    std::erase_if(indices, [&](std::size_t index) {
      Status valid = check_key(items[index].key);
      if (size_of(items[index]) == 0) valid = invalid("a value is empty; store at least 1 byte");
      return !valid.ok() && (codes[index] = report_error(valid.error()), true);
    });
    if (indices.empty()) continue;
    if (mode == WriteMode::kPut) {
      put_subset(items, indices, config, {}, *options, call, codes);
    } else {
      upsert_subset(items, indices, config, *options, call, codes);
    }
  }
  return codes;
}

// An upsert keeps the key's node (and so its lease), its replica count and a hard pin. It also
// keeps a soft pin, unless the config changes that.
void Store::upsert_subset(std::span<const PutItem> items, const Indices& indices,
                          const Config& config, PutOptions options, const CallOptions& call,
                          Codes& codes) {
  const Batch<std::vector<CopyInfo>> found =
      locate(select_items<std::string_view>(keys_of(items), indices));
  if (!found.ok()) return fail_all(indices, report_error(found.error()), codes);
  std::map<std::tuple<std::string, Pin, unsigned>, Indices> parts;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const std::vector<CopyInfo>& replicas = *(*found)[i];
    const CopyInfo existing = replicas.empty() ? CopyInfo() : replicas[0];
    const bool keeps_pin =
        existing.pin == Pin::kHard || config.soft_pin_action == SoftPinAction::kPreserve;
    const Pin pin = keeps_pin ? std::max(existing.pin, options.pin) : options.pin;
    const auto replica_count =
        std::clamp<std::size_t>(replicas.size(), options.replicas, kMaxReplicas);
    parts[{existing.node, pin, static_cast<unsigned>(replica_count)}].push_back(indices[i]);
  }
  options.overwrite = true;
  for (const auto& [attributes, subset] : parts) {
    std::string replica_node;
    std::tie(replica_node, options.pin, options.replicas) = attributes;
    put_subset(items, subset, config, replica_node, options, call, codes);
  }
}

void Store::put_subset(std::span<const PutItem> items, const Indices& indices, const Config& config,
                       std::string_view replica_node, PutOptions options, const CallOptions& call,
                       Codes& codes) {
  const auto size_at = [&](std::size_t index) { return size_of(items[index]); };
  // If the cached view cannot satisfy the request, a segment that has just joined may.
  Result<ViewPtr> view = segments().current();
  if (view.ok() &&
      ((*view)->node_count < options.replicas ||
       (*view)->largest_segment() < footprint(size_at(std::ranges::max(indices, {}, size_at))) ||
       !std::ranges::all_of(config.preferred(),
                            std::bind_front(&ClusterView::has_segment, *view)))) {
    if (auto fresh = segments().refresh_if_reachable(); fresh.ok()) view = std::move(fresh);
  }
  if (!view.ok()) return fail_all(indices, report_error(view.error()), codes);

  Indices fitting;
  std::uint64_t bytes = 0;
  std::uint64_t largest = 0;
  const std::uint64_t limit = (*view)->largest_segment();
  for (const std::size_t index : indices) {
    if (footprint(size_at(index)) > limit) {
      codes[index] = report_error(too_large_error(items[index], **view));
      continue;
    }
    fitting.push_back(index);
    bytes += footprint(size_at(index));
    largest = std::max(largest, size_at(index));
  }
  options.replicas =
      static_cast<unsigned>(std::min<std::size_t>(options.replicas, (*view)->node_count));
  const auto put = [&](const Client& client) -> Status {
    Batch<bool> stored = client.put_many(select_items(items, fitting), options, call);
    // As in Mooncake, extra replicas are best effort.
    if (!stored.ok() && std::exchange(options.replicas, 1) > 1)
      stored = client.put_many(select_items(items, fitting), options, call);
    TIFFIN_TRY(stored);
    for (std::size_t i = 0; i < fitting.size(); ++i) {
      const Result<bool>& result = (*stored)[i];
      codes[fitting[i]] = result.ok() ? 0 : report_error(result.error());
      if (result.ok() && *result) recent_writes_.add(items[fitting[i]].key);
    }
    return {};
  };
  // A full node moves hard pins to other nodes, but not leased keys, so another may have space.
  std::vector<std::uint64_t> tried_nodes;
  std::uint64_t first = 0;
  const auto order = [&](const ClusterView& current_view) {
    std::vector<Segment*> chosen = current_view.choose(config, replica_node, bytes, largest);
    std::erase_if(chosen, [&](const Segment* segment) {
      return std::ranges::count(tried_nodes, segment->member().incarnation) > 0;
    });
    if (!chosen.empty()) first = chosen.front()->member().incarnation;
    return chosen;
  };
  for (std::size_t tried = 0; tried < kMaxNodesTried && !fitting.empty(); ++tried) {
    const Result<bool> reached_node = call_any_node(put, order);
    if (!reached_node.ok() || !*reached_node) {
      fail_all(fitting, reached_node.ok() ? kNoSpace : report_error(reached_node.error()), codes);
      break;
    }
    tried_nodes.push_back(first);
    std::erase_if(fitting, [&](std::size_t index) { return codes[index] != kNoSpace; });
  }
  if (!options.overwrite) accept_existing_keys(items, indices, codes);
}

// In Mooncake, a put of an existing key succeeds even if the cluster is full.
void Store::accept_existing_keys(std::span<const PutItem> items, Indices indices, Codes& codes) {
  std::erase_if(indices, [&](std::size_t index) { return codes[index] != kNoSpace; });
  if (indices.empty()) return;
  const Batch<std::vector<CopyInfo>> found =
      locate(select_items<std::string_view>(keys_of(items), indices));
  for (std::size_t i = 0; i < indices.size() && found.ok(); ++i) {
    if (!(*found)[i]->empty()) codes[indices[i]] = 0;
  }
}

}  // namespace tiffin::mooncake
