#include "server/cluster/common/peers.h"

#include <numeric>

#include "util/blocking.h"
#include "util/fiber/fiber_pool.h"
#include "util/random.h"
#include "util/thread_pool.h"

namespace tiffin::cluster {

using std::chrono::milliseconds;

ViewPtr Peers::view() const {
  const std::scoped_lock lock(mutex_);
  return view_;
}

void Peers::set_view(ViewPtr view) {
  const std::scoped_lock lock(mutex_);
  view_.swap(view);
  if (view && view->self_member().incarnation != view_->self_member().incarnation) callers_.clear();
  std::erase_if(callers_, [&](std::uint64_t member) { return !view_->contains(member); });
  // A member that has just left is kept for one more view, so that its departure can be explained.
  std::erase_if(stopped_, [&](std::uint64_t member) {
    return !view_->contains(member) && !(view && view->contains(member));
  });
}

void Peers::mark_stopped(std::uint64_t incarnation) {
  const std::scoped_lock lock(mutex_);
  if (view_->contains(incarnation)) stopped_.insert(incarnation);
}

bool Peers::has_stopped(const membership::Member& member) const {
  const std::scoped_lock lock(mutex_);
  return stopped_.contains(member.incarnation);
}

bool Peers::has_been_called_by(std::uint64_t incarnation) const {
  const std::scoped_lock lock(mutex_);
  return callers_.contains(incarnation);
}

Result<ViewPtr> Peers::require_same_view(const Envelope& envelope) const {
  ViewPtr current = view();
  if (current->fingerprint != envelope.view_fingerprint || !current->contains(envelope.from))
    return view_mismatch();
  return current;
}

Error Peers::malformed_request() { return {Code::kCancelled, "the request is malformed"}; }

Status Peers::check(const Envelope& envelope) {
  std::unique_lock lock(mutex_);
  if (!view_) return view_mismatch();
  const bool is_same_view = envelope.view_fingerprint == view_->fingerprint;
  const bool is_for_this_node = envelope.to == view_->self_member().incarnation;
  if (is_for_this_node && view_->contains(envelope.from)) callers_.insert(envelope.from);
  lock.unlock();
  if (!is_same_view) on_view_mismatch_();
  return is_for_this_node ? Status() : view_mismatch();
}

Status Peers::serve(transport::Connection& connection, const transport::Message& message) {
  const auto handler = handlers_.find(message.type);
  if (handler == handlers_.end()) return invalid("it does not know this request; upgrade it");
  Result<std::string> frame = handler->second(message.body, [&](Clock::duration extension) {
    static_cast<void>(connection.send(wire::Progress{to_ms(extension)}));
  });
  if (frame.ok()) return connection.send_frame(std::move(*frame));
  return frame.error().message == malformed_request().message
             ? connection.mark_broken(frame.error())
             : frame.error();
}

Result<transport::Message> Peers::exchange(const membership::Member& member, bool is_self,
                                           std::string frame, const RpcOptions& rpc) {
  constexpr std::size_t kHeaderBytes = sizeof(wire::FrameHeader);
  const auto type_of = [](const std::string& encoded) {
    wire::FrameHeader header{};
    std::memcpy(&header, encoded.data(), kHeaderBytes);
    return header.type;
  };
  if (is_self) {
    TIFFIN_LET(reply, handlers_.at(type_of(frame))(std::string_view(frame).substr(kHeaderBytes),
                                                   [&](Clock::duration extension) {
                                                     if (rpc.on_progress)
                                                       rpc.on_progress(extension);
                                                   }));
    return transport::Message{type_of(reply), reply.substr(kHeaderBytes)};
  }
  transport::Timeouts timeouts{
      rpc.deadline, rpc.idle_timeout,
      [&] { return locked_store_.is_stopping() || !view()->contains(member.incarnation); }};
  transport::Message response;
  const Status status = connections_.with_connection(
      member.address, timeouts, [&](transport::Connection& connection) -> Status {
        TIFFIN_TRY(connection.send_frame(std::move(frame)));
        if (rpc.while_waiting) rpc.while_waiting();
        while (true) {
          TIFFIN_LET(message, connection.receive());
          response = std::move(message);
          if (response.type != Type::kProgress) return {};
          const auto progress =
              wire::decode<wire::Progress>(response.body).value_or(wire::Progress{});
          if (rpc.on_progress)
            timeouts.deadline = rpc.on_progress(milliseconds(progress.credit_ms));
          connection.set_timeouts(timeouts);
        }
      });
  if (status.ok() && response.type == Type::kErrorReply) on_view_mismatch_();
  if (status.ok()) return response;
  ++errors_;
  if (status.error().code != Code::kCancelled) {
    if (!has_stopped(member) && failure_log_throttle_.allow())
      log_warning("a request to another member has failed: {}", status.error().message);
    return Error{Code::kUnavailable, status.error().message};
  }
  return fail(Code::kUnavailable, "the node at {} has left the cluster; try again", member.address);
}

Status Peers::retry_until(const Time& deadline, const std::function<Status(const View&)>& attempt) {
  constexpr std::chrono::microseconds kMaxBackoff{50'000};
  for (std::chrono::microseconds backoff{500};; backoff = std::min(2 * backoff, kMaxBackoff)) {
    const ViewPtr current = view();
    const Status status = attempt(*current);
    if (status.ok() || status.error().code == Code::kInvalidArgument ||
        status.error().code == Code::kCancelled)
      return status;
    // The jitter keeps two writers that conflicted from conflicting again.
    const auto sleep = backoff + (backoff * static_cast<int>(random_uint64() % 256) / 256);
    if (locked_store_.is_stopping() || Clock::now() + sleep >= deadline) return status;
    sleep_for(sleep);
  }
}

Status fan_out(const KeysByNode& by_node,
               const std::function<Status(NodeIndex, const KeyIndices&)>& visit) {
  std::vector<const KeysByNode::value_type*> visits;
  for (const auto& entry : by_node) visits.push_back(&entry);
  std::vector<Status> outcomes(visits.size());
  const auto visit_all = [&] {
    in_parallel(visits.size(),
                [&](std::size_t i) { outcomes[i] = visit(visits[i]->first, visits[i]->second); });
  };
  // From a background thread, in_parallel() would take a thread for each node.
  if (visits.size() > 1 && Fiber::current() == nullptr) {
    run_on_fiber(visit_all);
  } else {
    visit_all();
  }
  for (const Status& outcome : outcomes) TIFFIN_TRY(outcome);
  return {};
}

Status fan_out(const KeysByNode& nodes, const std::function<Status(NodeIndex)>& visit) {
  return fan_out(nodes, [&](NodeIndex node_index, const KeyIndices&) { return visit(node_index); });
}

Status fan_out(
    const View& view, const KeysByNode& by_node, const RpcOptions& rpc,
    const std::function<Status(NodeIndex, const KeyIndices&, const RpcOptions&)>& visit) {
  // In a pipeline, a slow connection attempt delays the calls after it.
  constexpr std::size_t kMaxPipelinedCalls = 4;
  if (by_node.size() > kMaxPipelinedCalls) {
    return fan_out(by_node, [&](NodeIndex node_index, const KeyIndices& indices) {
      return visit(node_index, indices, rpc);
    });
  }
  // Taken from the back. This node is last, so it works while the others do.
  std::vector<NodeIndex> remaining;
  for (const auto& [node_index, indices] : by_node)
    remaining.insert(node_index == view.self ? remaining.begin() : remaining.end(), node_index);
  Status outcome;
  RpcOptions nested = rpc;
  nested.while_waiting = [&] {
    while (!remaining.empty()) {
      const NodeIndex node_index = remaining.back();
      remaining.pop_back();
      if (Status status = visit(node_index, by_node.at(node_index), nested); !status.ok())
        outcome = std::move(status);
    }
  };
  nested.while_waiting();
  return outcome;
}

KeysByNode all_members(const View& view) {
  KeysByNode by_node;
  for (NodeIndex node_index = 0; node_index < view.size(); ++node_index) by_node[node_index];
  return by_node;
}

KeysByNode by_directory_node(const View& view, std::span<const DirectoryEntry> entries) {
  for (const DirectoryEntry& entry : entries) view.placement.prefetch(entry.digest);
  KeysByNode by_node;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const auto [first, second] = view.placement.directory_nodes(entries[index].digest);
    by_node[first].push_back(index);
    if (second != first) by_node[second].push_back(index);
  }
  return by_node;
}

KeyIndices all_indices(std::size_t count) {
  KeyIndices indices(count);
  std::iota(indices.begin(), indices.end(), std::size_t{0});
  return indices;
}

wire::Keys keys_at(const wire::Keys& keys, const KeyIndices& indices) {
  wire::Keys selected{keys.scope, {}};
  for (const std::size_t index : indices) selected.keys.push_back(keys.keys[index]);
  return selected;
}

std::uint32_t to_ms(Clock::duration time) {
  return static_cast<std::uint32_t>(
      std::clamp<std::int64_t>(std::chrono::ceil<milliseconds>(time).count(), 1, UINT32_MAX));
}

}  // namespace tiffin::cluster
