#include "server/cluster/peers.h"

#include <numeric>
#include <thread>

#include "util/random.h"
#include "util/workers.h"

namespace tiffin::cluster {

using std::chrono::milliseconds;

ViewPtr Peers::view() const {
  const std::scoped_lock lock(mutex_);
  return view_;
}

void Peers::set_view(ViewPtr view) {
  const std::scoped_lock lock(mutex_);
  view_.swap(view);
  std::erase_if(stopped_, [&](std::uint64_t member) { return !view_->contains(member); });
}

void Peers::note_stop(std::uint64_t incarnation) {
  const std::scoped_lock lock(mutex_);
  if (view_->contains(incarnation)) stopped_.insert(incarnation);
}

bool Peers::has_stopped(const View& view, Seat seat) const {
  const std::scoped_lock lock(mutex_);
  return stopped_.contains(view.members[seat].incarnation);
}

Result<ViewPtr> Peers::shared_view(const Envelope& envelope) const {
  ViewPtr current = view();
  if (current->fingerprint != envelope.view || !current->contains(envelope.from))
    return other_view();
  return current;
}

Error Peers::malformed_request() { return {Code::kCancelled, "the request is malformed"}; }

Status Peers::check(const Envelope& envelope) const {
  const ViewPtr current = view();
  if (!current) return other_view();
  if (envelope.view != current->fingerprint) on_doubt_();
  return envelope.to == current->me().incarnation ? Status() : other_view();
}

Status Peers::serve(net::Link& link, const net::Letter& letter) {
  const auto handler = handlers_.find(letter.type);
  if (handler == handlers_.end()) return invalid("it does not know this request; upgrade it");
  Result<std::string> frame = handler->second(letter.body, [&](Clock::duration credit) {
    static_cast<void>(link.send(wire::Progress{to_ms(credit)}));
  });
  if (frame.ok()) return link.send_frame(std::move(*frame));
  return frame.error().message == malformed_request().message ? link.fail_for_good(frame.error())
                                                              : frame.error();
}

Result<net::Letter> Peers::exchange(const roster::Member& member, bool is_self, std::string frame,
                                    const Limit& limit) {
  constexpr std::size_t kHead = sizeof(wire::FrameHeader);
  const auto type_of = [](const std::string& encoded) {
    wire::FrameHeader header{};
    std::memcpy(&header, encoded.data(), kHead);
    return header.type;
  };
  if (is_self) {
    TIFFIN_LET(reply, handlers_.at(type_of(frame))(std::string_view(frame).substr(kHead),
                                                   [&](Clock::duration credit) {
                                                     if (limit.on_progress)
                                                       limit.on_progress(credit);
                                                   }));
    return net::Letter{type_of(reply), reply.substr(kHead)};
  }
  net::Patience patience{limit.until, limit.silence, [&] {
                           return desk_.is_stopping() || !view()->contains(member.incarnation);
                         }};
  net::Letter answer;
  const Status status = links_.with(member.address, patience, [&](net::Link& link) -> Status {
    TIFFIN_TRY(link.send_frame(std::move(frame)));
    if (limit.meanwhile) limit.meanwhile();
    while (true) {
      TIFFIN_LET(letter, link.receive());
      answer = std::move(letter);
      if (answer.type != Type::kProgress) return {};
      const auto progress = wire::decode<wire::Progress>(answer.body).value_or(wire::Progress{});
      if (limit.on_progress) patience.until = limit.on_progress(milliseconds(progress.credit_ms));
      link.be_patient(patience);
    }
  });
  if (status.ok() && answer.type == Type::kRefusal) on_doubt_();
  if (status.ok()) return answer;
  ++errors_;
  if (status.error().code != Code::kCancelled)
    return Error{Code::kUnavailable, status.error().message};
  return fail(Code::kUnavailable, "the node at {} has left the cluster; try again", member.address);
}

Status Peers::persist(const Time& until, const std::function<Status(const View&)>& attempt) {
  constexpr std::chrono::microseconds kLongestPause{50'000};
  for (std::chrono::microseconds pause{500};; pause = std::min(2 * pause, kLongestPause)) {
    const ViewPtr current = view();
    const Status status = attempt(*current);
    if (status.ok() || status.error().code == Code::kInvalidArgument ||
        status.error().code == Code::kCancelled)
      return status;
    // The jitter keeps two writers that conflicted from conflicting again.
    const auto sleep = pause + (pause * static_cast<int>(random_word() % 256) / 256);
    if (desk_.is_stopping() || Clock::now() + sleep >= until) return status;
    std::this_thread::sleep_for(sleep);
  }
}

Status fan_out(const Shares& shares, const std::function<Status(Seat, const Rows&)>& visit) {
  std::vector<const Shares::value_type*> visits;
  for (const auto& share : shares) visits.push_back(&share);
  std::vector<Status> outcomes(visits.size());
  in_parallel(visits.size(),
              [&](std::size_t at) { outcomes[at] = visit(visits[at]->first, visits[at]->second); });
  for (const Status& outcome : outcomes) TIFFIN_TRY(outcome);
  return {};
}

Status fan_out(const View& view, const Shares& shares, const Limit& limit,
               const std::function<Status(Seat, const Rows&, const Limit&)>& visit) {
  // In a pipeline, a slow connection attempt delays the calls after it.
  constexpr std::size_t kMostInTurn = 4;
  if (shares.size() > kMostInTurn) {
    return fan_out(shares, [&](Seat seat, const Rows& rows) { return visit(seat, rows, limit); });
  }
  // Taken from the back. This node is last, so it works while the others do.
  std::vector<Seat> left;
  for (const auto& [seat, rows] : shares)
    left.insert(seat == view.self ? left.begin() : left.end(), seat);
  Status outcome;
  Limit nested = limit;
  nested.meanwhile = [&] {
    while (!left.empty()) {
      const Seat seat = left.back();
      left.pop_back();
      if (Status status = visit(seat, shares.at(seat), nested); !status.ok())
        outcome = std::move(status);
    }
  };
  nested.meanwhile();
  return outcome;
}

Shares everyone(const View& view) {
  Shares shares;
  for (Seat seat = 0; seat < view.size(); ++seat) shares[seat];
  return shares;
}

Shares by_home(const View& view, std::span<const Entry> entries) {
  for (const Entry& entry : entries) view.placement.prefetch(entry.digest);
  Shares shares;
  for (std::size_t row = 0; row < entries.size(); ++row) {
    const auto [first, second] = view.placement.homes(entries[row].digest);
    shares[first].push_back(row);
    if (second != first) shares[second].push_back(row);
  }
  return shares;
}

Rows all_rows(std::size_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), std::size_t{0});
  return rows;
}

wire::Keys keys_at(const wire::Keys& keys, const Rows& rows) {
  wire::Keys some{keys.scope, {}};
  for (const std::size_t row : rows) some.keys.push_back(keys.keys[row]);
  return some;
}

std::uint32_t to_ms(Clock::duration time) {
  return static_cast<std::uint32_t>(
      std::clamp<std::int64_t>(std::chrono::ceil<milliseconds>(time).count(), 1, UINT32_MAX));
}

}  // namespace tiffin::cluster
