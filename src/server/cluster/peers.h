// Requests among members: asking one or several, and answering. A node asks itself in the same way.
#pragma once

#include <map>
#include <set>

#include "protocol/transport/links.h"
#include "server/cluster/messages.h"
#include "server/cluster/view.h"
#include "server/locked_store.h"

namespace tiffin::cluster {

// How long to wait for a member when another could answer instead, or a miss would do.
inline constexpr std::chrono::seconds kBrief{1};

struct Limit {
  // Leaves time to try others.
  static Limit brief(Time until) {
    return {until, std::min<Clock::duration>(kBrief, (until - Clock::now()) / 3)};
  }

  Time until;
  Clock::duration silence = kMaxTimeout;
  // Told of each wire::Progress. It gives the new `until`.
  std::function<Time(Clock::duration credit)> on_progress = nullptr;
  // Runs between the request and its answer.
  std::function<void()> meanwhile = nullptr;
};

// For each member, the rows of a batch that concern it.
using Rows = std::vector<std::size_t>;
using Shares = std::map<Seat, Rows>;

// Tells the asker that so much time went into moving payload.
using Report = std::function<void(Clock::duration)>;

class Peers {
 public:
  // `on_doubt` is called when another node seems to have another view.
  Peers(LockedStore& desk, net::Terms terms, std::function<void()> on_doubt)
      : desk_(desk), links_(std::move(terms)), on_doubt_(std::move(on_doubt)) {}

  // Null until the node has first joined.
  ViewPtr view() const;
  void set_view(ViewPtr view);
  bool is_current(const View& view) const { return this->view().get() == &view; }
  // The current view, if it is the sender's too.
  Result<ViewPtr> shared_view(const Envelope& envelope) const;

  // Before any request comes. `answer` takes the request, and may take a Report too.
  template <class Request, class Answer>
  void on(Answer answer) {
    handlers_[Request::kType] = [this, answer](std::string_view body,
                                               const Report& report) -> Result<std::string> {
      const std::optional<Request> request = wire::decode<Request>(body);
      if (!request) return malformed_request();
      TIFFIN_TRY(check(request->envelope));
      Result<typename Request::Reply> reply;
      if constexpr (std::is_invocable_v<Answer, const Request&>) {
        reply = answer(*request);
      } else {
        reply = answer(*request, report);
      }
      if (!reply.ok()) return reply.error();
      return wire::frame_of(0, *reply);
    };
  }
  Status serve(net::Link& link, const net::Letter& letter);

  // Ends early if the member leaves the view.
  template <class Request>
  Result<typename Request::Reply> ask(const View& view, Seat seat, Request request,
                                      const Limit& limit) {
    const roster::Member& member = view.members[seat];
    request.envelope = {view.fingerprint, view.me().incarnation, member.incarnation};
    TIFFIN_LET(letter, exchange(member, seat == view.self, wire::frame_of(0, request), limit));
    return net::open_reply<typename Request::Reply>(letter, member.address);
  }

  // For a request that has an outcome for each of `count` items.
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
  // Only a member's own word shows that it is not running: a firewall can refuse connections too.
  void note_stop(std::uint64_t incarnation);
  bool has_stopped(const View& view, Seat seat) const;
  std::uint64_t errors() const { return errors_; }

  // Repeats `attempt`, in the view of the moment, until it works, is invalid or cancelled, or the
  // time is up.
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
  mutable std::mutex mutex_;  // Guards the next two.
  ViewPtr view_;
  std::set<std::uint64_t> stopped_;
};

// Runs `visit` for all shares at once. Gives one of their errors, if there is any.
Status fan_out(const Shares& shares, const std::function<Status(Seat, const Rows&)>& visit);
// The same, for visits that make one short request under the limit that they are given. A few are
// made from this thread, which saves waking others.
Status fan_out(const View& view, const Shares& shares, const Limit& limit,
               const std::function<Status(Seat, const Rows&, const Limit&)>& visit);
Shares everyone(const View& view);
Shares by_home(const View& view, std::span<const Entry> entries);
Rows all_rows(std::size_t count);
wire::Keys keys_at(const wire::Keys& keys, const Rows& rows);
std::uint32_t to_ms(Clock::duration time);

}  // namespace tiffin::cluster
