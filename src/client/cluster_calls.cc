// Implements the Client calls that inspect or administer a cluster's nodes.
#include "client/call.h"
#include "client/split_for_frames.h"

namespace tiffin {
namespace {

template <class Request>
Result<std::vector<bool>> resolve_hidden(const Client& client,
                                         std::span<const HiddenObject> objects,
                                         const CallOptions& call) {
  TIFFIN_LET(active_call, client::Call::begin(client, call, objects.size()));
  std::vector<bool> resolved;
  for (const std::span<const HiddenObject> part : client::split_for_frames(objects)) {
    Request request;
    for (const HiddenObject& object : part)
      request.items.push_back(
          {object.slot, object.space, object.kind, object.key, object.size, object.version});
    TIFFIN_LET(reply, active_call.send_request(request));
    if (reply.outcomes.size() != part.size()) return client::Channel::malformed_reply();
    for (const wire::Outcome outcome : reply.outcomes)
      resolved.push_back(outcome == wire::Outcome::kYes);
  }
  return resolved;
}

}  // namespace

Batch<std::vector<CopyInfo>> Client::locate_many(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(active_call, client::Call::begin(*this, call, keys.size()));
  std::vector<Result<std::vector<CopyInfo>>> results(keys.size());
  std::vector<std::size_t> valid = client::check_keys(keys, results);
  for (const std::span<std::size_t> part : client::split_for_frames(std::span(valid))) {
    wire::Find request{.keys = {active_call.scope(), {}}, .verify = true, .describe = true};
    for (const std::size_t key_index : part) request.keys.keys.push_back(keys[key_index]);
    TIFFIN_LET(reply, active_call.send_request(request));
    if (reply.items.size() != part.size() || reply.details.size() != part.size())
      return client::Channel::malformed_reply();
    for (std::size_t i = 0; i < part.size(); ++i) {
      const auto& [size, replicas] = reply.items[i];
      const auto& details = reply.details[i].replicas;
      for (std::size_t j = 0; j < replicas.size(); ++j) {
        if (replicas[j] >= reply.nodes.size() || j >= details.size())
          return client::Channel::malformed_reply();
        results[part[i]]->push_back(
            {reply.nodes[replicas[j]], size, details[j].pin, details[j].in_memory});
      }
    }
  }
  return results;
}

Result<std::vector<NodeInfo>> Client::nodes(const CallOptions& call) const {
  TIFFIN_LET(all, nodes_with_offline(call));
  std::erase_if(all, [](const NodeInfo& node) { return node.health == "offline"; });
  return std::move(all);
}

Result<std::vector<NodeInfo>> Client::nodes_with_offline(const CallOptions& call) const {
  TIFFIN_LET(active_call, client::Call::begin(*this, call));
  TIFFIN_LET(reply, active_call.send_request(wire::ListNodes{}));
  return reply.nodes();
}

Result<DrainProgress> Client::drain(bool on, const CallOptions& call) const {
  TIFFIN_LET(active_call, client::Call::begin(*this, call));
  TIFFIN_LET(reply, active_call.send_request(wire::Drain{on}));
  return DrainProgress(reply);
}

Result<std::vector<HiddenObject>> Client::hidden(const CallOptions& call) const {
  std::vector<HiddenObject> objects;
  for (wire::ListHidden request;;) {
    TIFFIN_LET(active_call, client::Call::begin(*this, call));
    TIFFIN_LET(reply, active_call.send_request(request));
    if (reply.items.empty()) return objects;
    for (wire::HiddenEntry& item : reply.items) {
      if (item.slot < request.first_slot || item.slot == UINT32_MAX)
        return client::Channel::malformed_reply();
      request.first_slot = item.slot + 1;
      objects.push_back({std::move(item.namespace_name), item.kind, std::move(item.key), item.size,
                         item.version, item.slot});
    }
  }
}

Result<std::vector<bool>> Client::restore_hidden(std::span<const HiddenObject> objects,
                                                 const CallOptions& call) const {
  return resolve_hidden<wire::RestoreHidden>(*this, objects, call);
}

Result<std::vector<bool>> Client::discard_hidden(std::span<const HiddenObject> objects,
                                                 const CallOptions& call) const {
  return resolve_hidden<wire::DiscardHidden>(*this, objects, call);
}

}  // namespace tiffin
