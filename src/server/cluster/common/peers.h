// The RPC layer between members: it keeps the current view, sends requests and dispatches incoming
// ones. A node's calls to itself use the same handlers, without the network.
#pragma once

#include <map>
#include <set>

#include "protocol/transport/connection_pool.h"
#include "server/cluster/common/messages.h"
#include "server/cluster/common/view.h"
#include "server/locked_store.h"

namespace tiffin::cluster {

// The timeout for a call that another member could serve instead, or for which a miss will do.
inline constexpr std::chrono::seconds kShortTimeout{1};

struct RpcOptions {
  // Gives up on an unresponsive member early enough to try others before `deadline`.
  static RpcOptions with_short_timeout(Time deadline) {
    return {deadline, std::min<Clock::duration>(kShortTimeout, (deadline - Clock::now()) / 3)};
  }

  Time deadline;
  Clock::duration idle_timeout = kMaxTimeout;
  // Called for each wire::Progress message. Returns the new deadline.
  std::function<Time(Clock::duration extension)> on_progress = nullptr;
  // Runs after the request is sent and before the reply is read.
  std::function<void()> while_waiting = nullptr;
};

// KeysByNode assigns the indices of a batch's keys to the members that they concern.
using KeyIndices = std::vector<std::size_t>;
using KeysByNode = std::map<NodeIndex, KeyIndices>;

// Reports time spent on transferring payload, by which the caller extends its deadline.
using ProgressCallback = std::function<void(Clock::duration)>;

class Peers {
 public:
  // `on_view_mismatch` is called when a message suggests that another node has a different view.
  Peers(LockedStore& locked_store, transport::ConnectionOptions connection_options,
        std::function<void()> on_view_mismatch)
      : locked_store_(locked_store),
        connections_(std::move(connection_options)),
        on_view_mismatch_(std::move(on_view_mismatch)) {}

  // Null until the node has first joined.
  ViewPtr view() const;
  void set_view(ViewPtr view);
  bool is_current(const View& view) const { return this->view().get() == &view; }
  // Returns the current view, or fails if the sender's view differs.
  Result<ViewPtr> require_same_view(const Envelope& envelope) const;

  // Must be called before requests arrive. `handler` takes the request, and optionally a
  // ProgressCallback.
  template <class Request, class Callable>
  void register_handler(Callable handler) {
    handlers_[Request::kType] =
        [this, handler](std::string_view body,
                        const ProgressCallback& report_progress) -> Result<std::string> {
      const std::optional<Request> request = wire::decode<Request>(body);
      if (!request) return malformed_request();
      TIFFIN_TRY(check(request->envelope));
      Result<typename Request::Reply> reply;
      if constexpr (std::is_invocable_v<Callable, const Request&>) {
        reply = handler(*request);
      } else {
        reply = handler(*request, report_progress);
      }
      if (!reply.ok()) return reply.error();
      return wire::encode_frame(0, *reply);
    };
  }
  Status serve(transport::Connection& connection, const transport::Message& message);

  // Fails early if the member leaves the view.
  template <class Request>
  Result<typename Request::Reply> call(const View& view, NodeIndex node_index, Request request,
                                       const RpcOptions& rpc) {
    const membership::Member& member = view.members[node_index];
    request.envelope = {view.fingerprint, view.self_member().incarnation, member.incarnation};
    TIFFIN_LET(message,
               exchange(member, node_index == view.self, wire::encode_frame(0, request), rpc));
    return transport::decode_reply<typename Request::Reply>(message, member.address);
  }

  // Like call(), for a request whose reply must have `count` outcomes.
  template <class Request>
  Result<std::vector<Outcome>> call_per_key(const View& view, NodeIndex node_index, Request request,
                                            std::size_t count, const RpcOptions& rpc) {
    TIFFIN_LET(reply, call(view, node_index, std::move(request), rpc));
    if (reply.outcomes.size() != count)
      return transport::protocol_error(view.members[node_index].address);
    return std::move(reply.outcomes);
  }

  transport::ConnectionOptions connection_options() { return connections_.options(); }
  transport::ConnectionPool& connections() { return connections_; }
  transport::Health health(const View& view, NodeIndex node_index) {
    return node_index == view.self ? transport::Health::kHealthy
                                   : connections_.health(view.members[node_index].address);
  }
  bool is_healthy(const View& view, NodeIndex node_index) {
    return health(view, node_index) == transport::Health::kHealthy;
  }
  // Only a StopNotice proves that a member has stopped. A refused connection does not, since a
  // firewall can cause one too.
  void mark_stopped(std::uint64_t incarnation);
  bool has_stopped(const membership::Member& member) const;
  // Whether a member of the current view has sent a request to this incarnation.
  bool has_been_called_by(std::uint64_t incarnation) const;
  std::uint64_t errors() const { return errors_; }

  // Retries `attempt` with backoff, each time in the current view, until it succeeds, fails as
  // invalid or cancelled, or the deadline passes.
  Status retry_until(const Time& deadline, const std::function<Status(const View&)>& attempt);

 private:
  using Handler =
      std::function<Result<std::string>(std::string_view body, const ProgressCallback&)>;

  static Error malformed_request();
  Status check(const Envelope& envelope);
  Result<transport::Message> exchange(const membership::Member& member, bool is_self,
                                      std::string frame, const RpcOptions& rpc);

  LockedStore& locked_store_;
  transport::ConnectionPool connections_;
  std::function<void()> on_view_mismatch_;
  std::map<Type, Handler> handlers_;
  std::atomic<std::uint64_t> errors_ = 0;
  LogThrottle failure_log_throttle_{std::chrono::seconds(1)};
  mutable std::mutex mutex_;  // Guards the next three members.
  ViewPtr view_;
  std::set<std::uint64_t> stopped_;
  std::set<std::uint64_t> callers_;
};

// Runs `visit` for all nodes in parallel. Returns one of the errors, if there are any.
Status fan_out(const KeysByNode& by_node,
               const std::function<Status(NodeIndex, const KeyIndices&)>& visit);
Status fan_out(const KeysByNode& nodes, const std::function<Status(NodeIndex)>& visit);
// The same, for a `visit` that makes one short call with the options that it is given. A few such
// calls are pipelined on the calling thread, which avoids waking other threads.
Status fan_out(const View& view, const KeysByNode& by_node, const RpcOptions& rpc,
               const std::function<Status(NodeIndex, const KeyIndices&, const RpcOptions&)>& visit);
KeysByNode all_members(const View& view);
KeysByNode by_directory_node(const View& view, std::span<const DirectoryEntry> entries);
KeyIndices all_indices(std::size_t count);
wire::Keys keys_at(const wire::Keys& keys, const KeyIndices& indices);
std::uint32_t to_ms(Clock::duration time);

}  // namespace tiffin::cluster
