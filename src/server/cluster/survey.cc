#include "server/cluster/survey.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

// A block without a record counts as a miss if more members than this could have it.
constexpr std::size_t kMaxGuessesForBlock = 16;

}  // namespace

Survey::Survey(Peers& peers, const View& view, const wire::Keys& keys,
               std::span<const Digest> digests, Options options, const Time& until)
    : peers_(peers),
      view_(view),
      keys_(keys),
      digests_(digests),
      options_(options),
      until_(until),
      named_(keys.scope.kind == KeyKind::kNamed),
      rows_(digests.size()) {}

// A value may move between the two steps, so a key counts as absent only after two rounds that
// return the same candidates.
Status Survey::run(Rows rows) {
  for (const std::size_t row : rows) rows_[row] = {};
  while (!rows.empty()) {
    TIFFIN_TRY(look(rows));
    std::erase_if(rows, [&](std::size_t row) {
      State& state = rows_[row];
      if (options_.depth != Depth::kRecords || !state.has_record) return state.leads.empty();
      for (const Lead& lead : state.leads) {
        if (lead.ticket != 0) state.holders.push_back({{lead.facts}, lead.seat});
      }
      return true;
    });
    probe(rows);
    for (const std::size_t row : rows) {
      if (options_.depth == Depth::kAll) TIFFIN_TRY(rows_[row].doubt);
      if (!rows_[row].holders.empty() || !named_) rows_[row].doubt = {};
    }
    std::erase_if(rows, [&](std::size_t row) {
      State& state = rows_[row];
      if (!state.holders.empty() || !state.doubt.ok() || (!named_ && !state.has_record) ||
          std::ranges::is_permutation(state.leads, state.earlier_leads)) {
        return true;
      }
      state.earlier_leads = state.leads;
      return false;
    });
    if (!rows.empty() && Clock::now() >= until_) {
      return named_ ? fail(Code::kUnavailable, "a key keeps moving between nodes; try again")
                    : Status();
    }
  }
  const auto rank = [&](const Holder& holder) {
    // Readers on different nodes start with different replicas.
    return std::pair(~holder.facts.version,
                     (holder.seat + view_.size() - view_.self) % view_.size());
  };
  for (State& state : rows_) std::ranges::sort(state.holders, {}, rank);
  return {};
}

Status Survey::look(const Rows& rows) {
  const bool from_both = options_.depth == Depth::kAll;
  for (const std::size_t row : rows) {
    State& state = rows_[row];
    view_.placement.prefetch(digests_[row]);
    state.leads.clear();
    state.has_record = state.answered = state.complete = state.pending = false;
  }
  for (std::size_t round = 0; round < (from_both ? 1 : 2); ++round) {
    Shares shares;
    for (const std::size_t row : rows) {
      const State& state = rows_[row];
      // While a new directory node is being synced, the other one still has a block's record.
      if (state.answered && (named_ || state.has_record || state.complete)) continue;
      Placement::Homes homes = view_.placement.homes(digests_[row]);
      if (homes[1] == view_.self) std::swap(homes[0], homes[1]);
      if (round == 0) shares[homes[0]].push_back(row);
      if ((from_both || round == 1) && homes[1] != homes[0]) shares[homes[1]].push_back(row);
    }
    const Status asked = fan_out(view_, shares, limit(),
                                 [&](Seat home, const Rows& share, const Limit& within) -> Status {
                                   const Status status = ask_home(home, share, within);
                                   return peers_.has_stopped(view_, home) ? Status() : status;
                                 });
    if (from_both) TIFFIN_TRY(asked);
  }
  for (const std::size_t row : rows) {
    if (rows_[row].answered || (!named_ && !from_both && view_.size() > kMaxGuessesForBlock))
      continue;
    for (Seat seat = 0; seat < view_.size(); ++seat) add_lead(rows_[row], {seat, 0, {}});
  }
  return {};
}

Status Survey::check_worth_asking(Seat seat) {
  if (options_.depth == Depth::kAll || peers_.health(view_, seat) != net::Health::kSilent)
    return {};
  return fail(Code::kUnavailable, "the node at {} does not answer; check it and the network",
              view_.members[seat].address);
}

Status Survey::ask_home(Seat home, const Rows& rows, const Limit& within) {
  TIFFIN_TRY(check_worth_asking(home));
  Look request{.strict = named_ || options_.depth == Depth::kAll,
               .writing = options_.writing,
               .watch = options_.watch};
  for (const std::size_t row : rows) {
    request.digests.push_back({digests_[row]});
    if (!options_.claims.empty()) request.claims.push_back(options_.claims[row]);
  }
  TIFFIN_LET(sightings, peers_.ask(view_, home, std::move(request), within));
  if (sightings.records.size() != rows.size()) return net::malformed(view_.members[home].address);
  take(sightings, rows);
  return {};
}

void Survey::take(const Sightings& sightings, const Rows& rows) {
  std::vector<Seat> guesses;
  for (Seat seat = 0; !sightings.same_view && seat < view_.size(); ++seat) guesses.push_back(seat);
  for (const std::uint64_t member : sightings.unsettled) {
    if (const auto seat = view_.seat_of(member); seat && sightings.same_view)
      guesses.push_back(*seat);
  }
  const bool complete = guesses.empty();
  if (!named_ && options_.depth != Depth::kAll && guesses.size() > kMaxGuessesForBlock)
    guesses.clear();
  const std::scoped_lock lock(mutex_);
  for (std::size_t at = 0; at < rows.size(); ++at) {
    State& state = rows_[rows[at]];
    state.answered = true;
    state.complete = complete;
    for (const Sightings::Record& record : sightings.records[at]) {
      if (const auto seat = view_.seat_of(record.holder))
        add_lead(state, {*seat, record.ticket, record.facts});
    }
    for (const Seat seat : guesses) add_lead(state, {seat, 0, {}});
  }
}

void Survey::add_lead(State& state, const Lead& lead) const {
  if (lead.seat == view_.self && !options_.claims.empty()) return;
  state.has_record = state.has_record || lead.ticket != 0;
  state.highest_version = std::max(state.highest_version, lead.facts.version);
  const auto known = std::ranges::find(state.leads, lead.seat, &Lead::seat);
  if (known == state.leads.end()) {
    state.leads.push_back(lead);
  } else if (known->ticket < lead.ticket) {
    *known = lead;
  }
}

void Survey::probe(const Rows& rows) {
  Shares shares;
  for (const std::size_t row : rows) {
    for (const Lead& lead : rows_[row].leads) shares[lead.seat].push_back(row);
  }
  static_cast<void>(fan_out(
      view_, shares, limit(), [&](Seat holder, const Rows& share, const Limit& within) -> Status {
        const Status status = ask_holder(holder, share, within);
        // A read treats a refused connection as a miss. A write needs a reply.
        if (status.ok() ||
            (options_.depth != Depth::kAll && peers_.health(view_, holder) == net::Health::kGone)) {
          return {};
        }
        const std::scoped_lock lock(mutex_);
        for (const std::size_t row : share) rows_[row].doubt = status;
        return {};
      }));
}

Status Survey::ask_holder(Seat holder, const Rows& rows, const Limit& within) {
  TIFFIN_TRY(check_worth_asking(holder));
  Probe request{
      .keys = keys_at(keys_, rows), .writing = options_.writing, .lookup = options_.lookup};
  TIFFIN_LET(findings, peers_.ask(view_, holder, std::move(request), within));
  if (findings.items.size() != rows.size()) return net::malformed(view_.members[holder].address);
  const std::scoped_lock lock(mutex_);
  for (std::size_t at = 0; at < rows.size(); ++at) {
    const Findings::Item& item = findings.items[at];
    State& state = rows_[rows[at]];
    state.pending = state.pending || item.pending;
    state.highest_version = std::max(state.highest_version, item.facts.version);
    if (item.facts.size > 0) state.holders.push_back({item, holder});
  }
  return {};
}

// A new replica is claimed before its bytes are read. So if it was read before its source was
// deleted, the next directory lookup shows it, and the loop deletes it too.
Status Survey::chase(Rows rows, std::span<const std::uint64_t> ceilings, bool force,
                     std::span<Outcome> outcomes) {
  options_.claims = {};
  std::vector<std::vector<Lead>> dropped(rows_.size());
  for (bool has_looked = false; !rows.empty(); has_looked = true) {
    Shares shares;
    std::erase_if(rows, [&](std::size_t row) {
      const std::size_t before = dropped[row].size();
      for (const Lead& lead : rows_[row].leads) {
        // A newer record may be only a claim, while the node still stores an old value.
        const bool is_old = lead.ticket != 0 && lead.facts.version < ceilings[row];
        const bool is_done = is_old ? std::ranges::count(dropped[row], lead) > 0
                                    : std::ranges::count(dropped[row], lead.seat, &Lead::seat) > 0;
        if (is_done) continue;
        dropped[row].push_back(lead);
        shares[lead.seat].push_back(row);
      }
      return has_looked && dropped[row].size() == before;
    });
    TIFFIN_TRY(fan_out(shares, [&](Seat holder, const Rows& share) -> Status {
      Drop request{.keys = keys_at(keys_, share), .force = force, .unasked = options_.unasked};
      for (const std::size_t row : share) request.ceilings.push_back(ceilings[row]);
      TIFFIN_LET(answers,
                 peers_.ask_each(view_, holder, std::move(request), share.size(), {until_}));
      const std::scoped_lock lock(mutex_);
      for (std::size_t at = 0; at < share.size(); ++at)
        outcomes[share[at]] = std::max(outcomes[share[at]], answers[at]);
      return {};
    }));
    TIFFIN_TRY(look(rows));
  }
  return {};
}

}  // namespace tiffin::cluster
