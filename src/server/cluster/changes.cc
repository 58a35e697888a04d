#include "server/cluster/changes.h"

#include <algorithm>

#include "server/cluster/survey.h"
#include "util/random.h"

namespace tiffin::cluster {
namespace {

constexpr std::chrono::seconds kLongestFreeze{10};

Result<wire::Outcomes> repin_here(const Site& site, const Repin& request) {
  const StoreLock lock(site.desk);
  wire::Outcomes reply;
  for (const std::string_view key : request.keys.keys) {
    const bool found = site.desk.store().set_pin(request.keys.scope, key, pin_request(request.pin));
    reply.outcomes.push_back(found ? Outcome::kYes : Outcome::kNo);
  }
  site.desk.bell().ring();
  return reply;
}

Result<wire::Number> void_here(const Site& site, const Void& request) {
  TIFFIN_TRY(check_namespace(request.space));
  StoreLock lock(site.desk);
  TIFFIN_TRY(site.peers.shared_view(request.envelope));
  if (request.freeze_ms > 0) {
    const auto time =
        std::min<Clock::duration>(std::chrono::milliseconds(request.freeze_ms), 2 * kLongestFreeze);
    site.desk.freeze(request.id, request.space, Clock::now() + time);
    return wire::Number{};
  }
  const wire::Number count{site.desk.store().invalidate(request.space)};
  site.desk.thaw(request.id);
  site.desk.bell().ring();
  TIFFIN_TRY(site.desk.await_erasures(Clock::now() + kDiskPatience));
  return count;
}

Status repin_holders(const Site& site, const View& view, const wire::SetPin& request,
                     const Survey& survey, const Time& until) {
  Shares shares;
  for (std::size_t row = 0; row < request.keys.keys.size(); ++row) {
    for (const Survey::Holder& holder : survey[row].holders) shares[holder.seat].push_back(row);
  }
  return fan_out(shares, [&](Seat holder, const Rows& rows) -> Status {
    TIFFIN_TRY(site.peers.ask(
        view, holder, Repin{.keys = keys_at(request.keys, rows), .pin = request.pin}, {until}));
    return {};
  });
}

}  // namespace

void serve_changes(const Site& site) {
  site.peers.on<Repin>([site](const Repin& request) { return repin_here(site, request); });
  site.peers.on<Void>([site](const Void& request) { return void_here(site, request); });
}

Result<wire::Outcomes> remove(const Site& site, const wire::Remove& request, const Time& until) {
  const wire::Keys& keys = request.keys;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  std::vector<Outcome> outcomes(digests.size(), Outcome::kNo);
  TIFFIN_TRY(site.peers.persist(until, [&](const View& view) -> Status {
    TIFFIN_TRY(site.prepare_to_write(view, keys.scope));
    const Survey::Options options{.depth = Survey::Depth::kAll,
                                  .writing = keys.scope.kind == KeyKind::kNamed};
    Survey survey(site.peers, view, keys, digests, options, until);
    TIFFIN_TRY(survey.run());
    Rows rows;
    std::vector<std::uint64_t> ceilings;
    std::unordered_set<Digest, Digest::Hash> seen;
    std::vector<LoggedWrite> removals;
    for (std::size_t row = 0; row < digests.size(); ++row) {
      const Survey::Row& found = survey[row];
      ceilings.push_back(found.highest_version + 1);
      if (!request.force && std::ranges::any_of(found.holders, &Findings::Item::leased)) {
        outcomes[row] = Outcome::kLeased;
        continue;
      }
      removals.push_back({.digest = digests[row].low, .replaces = true});
      if ((!found.holders.empty() || found.pending) && seen.insert(digests[row]).second)
        rows.push_back(row);
    }
    if (options.writing) TIFFIN_TRY(site.absentees.log(view, removals));
    return survey.chase(rows, ceilings, request.force, outcomes);
  }));
  return wire::Outcomes{outcomes};
}

// A replica that was being created gets the old pin, so the replicas are checked again afterwards.
Result<wire::Outcomes> set_pin(const Site& site, const wire::SetPin& request, const Time& until) {
  const wire::Keys& keys = request.keys;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  const auto lags = [&](const Survey::Holder& holder) {
    return holder.leaving || (holder.pin == Pin::kHard) != (request.pin.pin == Pin::kHard);
  };
  wire::Outcomes reply;
  TIFFIN_TRY(site.peers.persist(until, [&](const View& view) -> Status {
    TIFFIN_TRY(site.check_fence(keys.scope));
    Survey survey(site.peers, view, keys, digests, {.depth = Survey::Depth::kAll}, until);
    TIFFIN_TRY(survey.run());
    TIFFIN_TRY(repin_holders(site, view, request, survey, until));
    TIFFIN_TRY(survey.run());
    reply.outcomes.clear();
    for (std::size_t row = 0; row < digests.size(); ++row) {
      const Survey::Row& found = survey[row];
      if (std::ranges::any_of(found.holders, lags) || (found.pending && !found.holders.empty())) {
        return fail(Code::kUnavailable, "'{}' keeps changing; try again",
                    printable(keys.keys[row]));
      }
      reply.outcomes.push_back(found.holders.empty() ? Outcome::kNo : Outcome::kYes);
    }
    return {};
  }));
  return reply;
}

Result<wire::Number> invalidate(const Site& site, std::string_view space, const Time& until) {
  TIFFIN_TRY(check_namespace(space));
  std::atomic<std::uint64_t> count = 0;
  const std::uint64_t id = random_word();
  TIFFIN_TRY(site.peers.persist(until, [&](const View& view) -> Status {
    TIFFIN_TRY(site.membership.check_fence());
    TIFFIN_TRY(site.absentees.warn_of_invalidation(view, space));
    const Time end = std::min(until, Clock::now() + kLongestFreeze);
    for (const std::uint32_t freeze_ms : {to_ms(end - Clock::now() + kBrief), 0U}) {
      TIFFIN_TRY(fan_out(everyone(view), [&](Seat seat, const Rows& /*rows*/) -> Status {
        TIFFIN_LET(voided,
                   site.peers.ask(view, seat,
                                  Void{.space = space, .id = id, .freeze_ms = freeze_ms}, {end}));
        count += voided.value;
        return {};
      }));
    }
    return {};
  }));
  return wire::Number{count};
}

}  // namespace tiffin::cluster
