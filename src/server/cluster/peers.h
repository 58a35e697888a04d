// The RPC layer between members: it keeps the current view, sends requests and dispatches incoming
// ones. A node's calls to itself use the same handlers, without the network.
#pragma once

#include <map>
#include <set>

#include "protocol/transport/links.h"
#include "server/cluster/messages.h"
#include "server/cluster/view.h"
#include "server/locked_store.h"

namespace tiffin::cluster {

// The timeout for a call that another member could serve instead, or for which a miss will do.
inline constexpr std::chrono::seconds kBrief{1};

struct Limit {
  // Gives up on an unresponsive member early enough to try others before `deadline`.
  static Limit brief(Time until) {
    return {until, std::min<Clock::duration>(kBrief, (until - Clock::now()) / 3)};
  }

  Time until;
  Clock::duration silence = kMaxTimeout;
  // Called for each wire::Progress message. Returns the new deadline.
  std::function<Time(Clock::duration credit)> on_progress = nullptr;
  // Runs after the request is sent and before the reply is read.
  std::function<void()> meanwhile = nullptr;
};

// KeysByNode assigns the indices of a batch's keys to the members that they concern.
using Rows = std::vector<std::size_t>;
using Shares = std::map<Seat, Rows>;

// Reports time spent on transferring payload, by which the caller extends its deadline.
using Report = std::function<void(Clock::duration)>;

class Peers {
 public:
  // `on_view_mismatch` is called when a message suggests that another node has a different view.
  Peers(LockedStore& desk, net::Terms terms, std::function<void()> on_doubt)
      : desk_(desk), links_(std::move(terms)), on_doubt_(std::move(on_doubt)) {}

  // Null until the node has first joined.
  ViewPtr view() const;
  void set_view(ViewPtr view);
  bool is_current(const View& view) const { return this->view().get() == &view; }
  // Returns the current view, or fails if the sender's view differs.
  Result<ViewPtr> shared_view(const Envelope& envelope) const;

  // Must be called before requests arrive. `handler` takes the request, and optionally a
  // ProgressCallback.
  template <class Request, class Answer>
  void on(Answer handler) {
    handlers_[Request::kType] = [this, handler](std::string_view body,
                                                const Report& report) -> Result<std::string> {
      const std::optional<Request> request = wire::decode<Request>(body);
      if (!request) return malformed_request();
      TIFFIN_TRY(check(request->envelope));
      Result<typename Request::Reply> reply;
      if constexpr (std::is_invocable_v<Answer, const Request&>) {
        reply = handler(*request);
      } else {
        reply = handler(*request, report);
      }
      if (!reply.ok()) return reply.error();
      return wire::frame_of(0, *reply);
    };
  }
  Status serve(net::Link& link, const net::Letter& letter);

  // Fails early if the member leaves the view.
  template <class Request>
  Result<typename Request::Reply> ask(const View& view, Seat seat, Request request,
                                      const Limit& limit) {
    const roster::Member& member = view.members[seat];
    request.envelope = {view.fingerprint, view.me().incarnation, member.incarnation};
    TIFFIN_LET(letter, exchange(member, seat == view.self, wire::frame_of(0, request), limit));
    return net::open_reply<typename Request::Reply>(letter, member.address);
  }

  // Like call(), for a request whose reply must have `count` outcomes.
  template <class Request>
  Result<std::vector<Outcome>> ask_each(const View& view, Seat seat, Request request,
                                        std::size_t count, const Limit& limit) {
    TIFFIN_LET(reply, ask(view, seat, std::move(request), limit));
    if (reply.outcomes.size() != count) return net::malformed(view.members[seat].address);
    return std::move(reply.outcomes);
  }

  net::Links& links() { return links_; }
  net::Health health(const View& view, Seat seat) {
    return seat == view.self ? net::Health::kWell : links_.health(view.members[seat].address);
  }
  // Only a StopNotice proves that a member has stopped. A refused connection does not, since a
  // firewall can cause one too.
  void note_stop(std::uint64_t incarnation);
  bool has_stopped(const View& view, Seat seat) const;
  std::uint64_t errors() const { return errors_; }

  // Retries `attempt` with backoff, each time in the current view, until it succeeds, fails as
  // invalid or cancelled, or the deadline passes.
  Status persist(const Time& until, const std::function<Status(const View&)>& attempt);

 private:
  using Handler = std::function<Result<std::string>(std::string_view body, const Report&)>;

  static Error malformed_request();
  Status check(const Envelope& envelope) const;
  Result<net::Letter> exchange(const roster::Member& member, bool is_self, std::string frame,
                               const Limit& limit);

  LockedStore& desk_;
  net::Links links_;
  std::function<void()> on_doubt_;
  std::map<Type, Handler> handlers_;
  std::atomic<std::uint64_t> errors_ = 0;
  mutable std::mutex mutex_;  // Guards the next two members.
  ViewPtr view_;
  std::set<std::uint64_t> stopped_;
};

// Runs `visit` for all nodes in parallel. Returns one of the errors, if there are any.
Status fan_out(const Shares& shares, const std::function<Status(Seat, const Rows&)>& visit);
// The same, for a `visit` that makes one short call with the options that it is given. A few such
// calls are pipelined on the calling thread, which avoids waking other threads.
Status fan_out(const View& view, const Shares& shares, const Limit& limit,
               const std::function<Status(Seat, const Rows&, const Limit&)>& visit);
Shares everyone(const View& view);
Shares by_home(const View& view, std::span<const Entry> entries);
Rows all_rows(std::size_t count);
wire::Keys keys_at(const wire::Keys& keys, const Rows& rows);
std::uint32_t to_ms(Clock::duration time);

}  // namespace tiffin::cluster
