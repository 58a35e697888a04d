// Implements the Client calls that inspect or administer a cluster's nodes.
#include "client/call.h"
#include "client/parts.h"

namespace tiffin {
namespace {

template <class Request>
Result<std::vector<bool>> settle_hidden(const Client& client, std::span<const HiddenObject> objects,
                                        const CallOptions& call) {
  TIFFIN_LET(begun, client::Call::begin(client, call, objects.size()));
  std::vector<bool> settled;
  for (const std::span<const HiddenObject> part : client::parts_of(objects)) {
    Request request;
    for (const HiddenObject& object : part)
      request.items.push_back(
          {object.slot, object.space, object.kind, object.key, object.size, object.version});
    TIFFIN_LET(reply, begun.ask(request));
    if (reply.outcomes.size() != part.size()) return client::Channel::malformed_answer();
    for (const wire::Outcome outcome : reply.outcomes)
      settled.push_back(outcome == wire::Outcome::kYes);
  }
  return settled;
}

}  // namespace

Batch<std::vector<CopyInfo>> Client::locate_many(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(begun, client::Call::begin(*this, call, keys.size()));
  std::vector<Result<std::vector<CopyInfo>>> results(keys.size());
  std::vector<std::size_t> rows;
  for (std::size_t row = 0; row < keys.size(); ++row) {
    if (const Status valid = check_key(keys[row]); valid.ok()) {
      rows.push_back(row);
    } else {
      results[row] = valid.error();
    }
  }
  for (const std::span<std::size_t> part : client::parts_of(std::span(rows))) {
    wire::Find request{.keys = {begun.scope(), {}}, .verify = true, .describe = true};
    for (const std::size_t row : part) request.keys.keys.push_back(keys[row]);
    TIFFIN_LET(reply, begun.ask(request));
    if (reply.items.size() != part.size() || reply.copies.size() != part.size())
      return client::Channel::malformed_answer();
    for (std::size_t i = 0; i < part.size(); ++i) {
      const auto& [size, holders] = reply.items[i];
      const auto& copies = reply.copies[i].each;
      for (std::size_t nth = 0; nth < holders.size(); ++nth) {
        if (holders[nth] >= reply.nodes.size() || nth >= copies.size())
          return client::Channel::malformed_answer();
        results[part[i]]->push_back(
            {reply.nodes[holders[nth]], size, copies[nth].pin, copies[nth].in_memory});
      }
    }
  }
  return results;
}

Result<std::vector<NodeInfo>> Client::nodes(const CallOptions& call) const {
  TIFFIN_LET(begun, client::Call::begin(*this, call));
  TIFFIN_LET(reply, begun.ask(wire::ListNodes{}));
  return reply.nodes();
}

Result<DrainProgress> Client::drain(bool on, const CallOptions& call) const {
  TIFFIN_LET(begun, client::Call::begin(*this, call));
  TIFFIN_LET(reply, begun.ask(wire::Drain{on}));
  return DrainProgress(reply);
}

Result<std::vector<HiddenObject>> Client::hidden(const CallOptions& call) const {
  std::vector<HiddenObject> objects;
  for (wire::ListHidden request;;) {
    TIFFIN_LET(begun, client::Call::begin(*this, call));
    TIFFIN_LET(reply, begun.ask(request));
    if (reply.items.empty()) return objects;
    for (wire::Hidden& item : reply.items) {
      if (item.slot < request.first_slot || item.slot == UINT32_MAX)
        return client::Channel::malformed_answer();
      request.first_slot = item.slot + 1;
      objects.push_back({std::move(item.space), item.kind, std::move(item.key), item.size,
                         item.version, item.slot});
    }
  }
}

Result<std::vector<bool>> Client::restore_hidden(std::span<const HiddenObject> objects,
                                                 const CallOptions& call) const {
  return settle_hidden<wire::RestoreHidden>(*this, objects, call);
}

Result<std::vector<bool>> Client::discard_hidden(std::span<const HiddenObject> objects,
                                                 const CallOptions& call) const {
  return settle_hidden<wire::DiscardHidden>(*this, objects, call);
}

}  // namespace tiffin
