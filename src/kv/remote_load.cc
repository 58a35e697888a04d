#include "kv/remote_load.h"

#include <algorithm>
#include <deque>

#include "client/block_lookups.h"
#include "client/read_through.h"
#include "client/remote_reads.h"

namespace tiffin::kv {

Status RemoteLoad::look_up(const LoadHints& hints) {
  if (!client::has_other_nodes(call_.session())) return lookup_.run(selected_.keys());
  TIFFIN_TRY(lookup_.run_local(selected_.keys()));
  const Pages::State& pages = selected_.pages();
  for (std::size_t group = 0; group < pages.groups.size(); ++group) {
    const bool has_one_shard = pages.layout.groups()[group].shards == 1;
    const bool is_shared = pages.groups[group].shared.value_or(hints.is_planned && has_one_shard);
    pulled_blocks_.push_back(is_shared ? UINT64_MAX : 0);
  }

  const Locations::State& locations = hints.locations.state();
  const std::vector<std::uint32_t> nodes = lookup_.add_nodes(locations.nodes);
  std::vector<std::size_t> unknown;
  for (std::size_t key_index = 0; key_index < selected_.size(); ++key_index) {
    if (lookup_[key_index]) continue;
    if (const std::optional<std::uint32_t> node = locations.node_of(selected_.id(key_index))) {
      add_hint(key_index, nodes[*node], locations.is_hot(selected_.id(key_index)));
    } else {
      unknown.push_back(key_index);
    }
  }
  return unknown.empty() ? Status() : find_unknown(unknown, hints);
}

Status RemoteLoad::find_unknown(std::span<const std::size_t> key_indices, const LoadHints& hints) {
  std::vector<Digest> keys;
  for (const std::size_t key_index : key_indices) keys.push_back(selected_.digest(key_index));
  TIFFIN_LET(found, client::find_blocks(call_, keys, {.is_read = !hints.is_leased}));
  const std::vector<std::uint32_t> nodes = lookup_.add_nodes(found.nodes);
  for (std::size_t i = 0; i < key_indices.size(); ++i) {
    const wire::BlockLocation& item = found.items[i];
    if (item.size == selected_.stored_bytes(key_indices[i]))
      add_hint(key_indices[i], nodes[item.node], item.is_hot != 0);
    lookup_.set_result(key_indices[i], static_cast<shm::LookupResult>(item.lookup_result));
  }
  return {};
}

void RemoteLoad::add_hint(std::size_t key_index, std::uint32_t node, bool is_hot) {
  lookup_.set_hint(key_index, selected_.keys()[key_index], node, selected_.stored_bytes(key_index));
  if (!is_hot) return;
  const Move& move = selected_.move(key_index);
  pulled_blocks_[move.group] = std::max(pulled_blocks_[move.group], move.number + std::uint64_t{1});
}

Status RemoteLoad::run(std::vector<std::size_t>& wanted, std::vector<bool>& loaded,
                       const Copy& copy) {
  if (!call_.session().has_remote_keys()) return {};
  if (call_.session().is_local() && !pulled_blocks_.empty()) {
    TIFFIN_TRY(read_through_node(wanted, copy));
    std::erase_if(wanted, [&](std::size_t key_index) { return loaded[key_index]; });
  }
  return read_directly(wanted, loaded);
}

Status RemoteLoad::read_through_node(std::span<const std::size_t> wanted, const Copy& copy) {
  std::deque<Digest> parents;
  std::vector<client::BlockToPull> blocks;
  for (const std::size_t key_index : wanted) {
    const Move& move = selected_.move(key_index);
    if (!lookup_.is_remote(key_index) || move.number >= pulled_blocks_[move.group]) continue;
    client::BlockToPull& block = blocks.emplace_back(client::BlockToPull{key_index, {}});
    if (const std::optional<Digest> parent = selected_.parent(key_index))
      block.parent = {parents.emplace_back(*parent).data(), parent->size()};
  }
  return client::read_through_node(call_, lookup_, blocks, copy);
}

Status RemoteLoad::read_directly(std::vector<std::size_t>& wanted, std::vector<bool>& loaded) {
  std::deque<std::vector<Target>> buffers;
  std::vector<client::RemoteRead> reads;
  std::erase_if(wanted, [&](std::size_t key_index) {
    if (!lookup_.is_remote(key_index)) return false;
    std::vector<Target>& buffer = buffers.emplace_back();
    selected_.append_regions(key_index, buffer);
    if (!client::can_receive_into(call_, buffer)) return false;
    const std::uint64_t bytes = selected_.held_bytes(key_index);
    const transport::Read::Item item{
        .key = selected_.keys()[key_index],
        .offset = selected_.offset_of(key_index, selected_.held_layers(key_index).first),
        .buffer_bytes = bytes,
        .needs_whole_value = bytes == selected_.stored_bytes(key_index)};
    reads.push_back({key_index, {item, buffer}});
    return true;
  });
  if (reads.empty()) return {};
  TIFFIN_TRY(client::read_remotely(call_, lookup_, reads));
  for (const auto& [key_index, read] : reads) {
    if (read.size == selected_.stored_bytes(key_index)) loaded[key_index] = true;
  }
  return {};
}

}  // namespace tiffin::kv
