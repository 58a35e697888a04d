#include "server/cluster/finder.h"

#include <algorithm>

#include "server/cluster/shipping.h"

namespace tiffin::cluster {
namespace {

constexpr std::chrono::seconds kLendPatience{10};

bool is_grouped(const Survey::Row& found) {
  return std::ranges::any_of(found.holders,
                             [](const Survey::Holder& holder) { return holder.facts.grouped; });
}

// Keys are not queried at one instant, so one key of an atomic put may be missed and another found.
// If any found key belongs to an atomic put, the missed keys are queried again.
Status complete_groups(Survey& survey, std::size_t count) {
  for (Rows rows = all_rows(count); !rows.empty();) {
    TIFFIN_TRY(survey.run(rows));
    if (std::ranges::none_of(rows, [&](std::size_t row) { return is_grouped(survey[row]); })) break;
    std::erase_if(rows, [&](std::size_t row) { return !survey[row].holders.empty(); });
  }
  return {};
}

Result<wire::Whereabouts> whereabouts_of(const View& view, const Survey& survey, std::size_t count,
                                         bool describe) {
  wire::Whereabouts reply{{view.me().address}, {}};
  std::map<Seat, std::uint16_t> numbers{{view.self, 0}};
  for (std::size_t row = 0; row < count; ++row) {
    TIFFIN_TRY(survey[row].doubt);
    wire::Whereabouts::Item& item = reply.items.emplace_back();
    if (describe) reply.copies.emplace_back();
    for (const Survey::Holder& holder : survey[row].holders) {
      if (describe) reply.copies.back().each.push_back({holder.pin, holder.in_memory});
      if (item.holders.empty()) item.size = holder.facts.size;
      const auto [known, is_new] =
          numbers.try_emplace(holder.seat, static_cast<std::uint16_t>(numbers.size()));
      if (is_new) reply.nodes.push_back(view.members[holder.seat].address);
      item.holders.push_back(known->second);
    }
  }
  return reply;
}

}  // namespace

Finder::Finder(const Site& site) : site_(site) {
  site.peers.on<Share>([this](const Share& request) { return lend(request); });
}

Result<wire::Whereabouts> Finder::find(const wire::Find& request, bool shares_memory,
                                       const Time& until) {
  const wire::Keys& keys = request.keys;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  const std::size_t count = digests.size();
  wire::Whereabouts reply;
  TIFFIN_TRY(site_.peers.persist(until, [&](const View& view) -> Status {
    TIFFIN_TRY(site_.check_fence(keys.scope));
    Survey hints(site_.peers, view, keys, digests, {.depth = Survey::Depth::kRecords}, until);
    Survey verified(site_.peers, view, keys, digests,
                    {.depth = Survey::Depth::kAny, .lookup = !request.describe}, until);
    if (!request.verify) TIFFIN_TRY(hints.run());
    const bool verifies =
        request.verify || (count > 1 && std::ranges::any_of(all_rows(count), [&](std::size_t row) {
                             return is_grouped(hints[row]);
                           }));
    if (verifies) TIFFIN_TRY(complete_groups(verified, count));
    TIFFIN_LET(found, whereabouts_of(view, verifies ? verified : hints, count, request.describe));
    reply = std::move(found);
    if (shares_memory && !request.verify && keys.scope.kind == KeyKind::kBlock) {
      note_reads(view, keys, digests, verifies ? verified : hints);
    }
    return site_.check_fence(keys.scope);
  }));
  return reply;
}

void Finder::note_reads(const View& view, const wire::Keys& keys, std::span<const Digest> digests,
                        const Survey& survey) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t row = 0; row < digests.size() && wanted_count_ < kMaxWanted; ++row) {
    if (survey[row].holders.empty() || survey[row].holders[0].seat == view.self) continue;
    std::uint64_t& remembered = read_once_[digests[row].high % kRememberedReads];
    if (std::exchange(remembered, digests[row].low) != digests[row].low) continue;
    remembered = 0;
    wanted_[view.members[survey[row].holders[0].seat].incarnation].add(keys.scope,
                                                                       std::string(keys.keys[row]));
    ++wanted_count_;
  }
  if (wanted_count_ > 0) chore_.wake();
}

Time Finder::borrow() {
  std::unique_lock lock(mutex_);
  const std::map<std::uint64_t, Lots> wanted = std::exchange(wanted_, {});
  wanted_count_ = 0;
  lock.unlock();
  const ViewPtr view = site_.peers.view();
  for (const auto& [holder, lots] : wanted) {
    const std::optional<Seat> seat = view->seat_of(holder);
    for (wire::Keys& keys : lots.batches()) {
      if (!seat || site_.peers.health(*view, *seat) != net::Health::kWell) break;
      const auto lent = site_.peers.ask(*view, *seat, Share{.keys = std::move(keys)},
                                        {Clock::now() + (6 * kLendPatience)});
      if (lent.ok()) borrowed_ += lent->value;
    }
  }
  return Time::max();
}

Result<wire::Number> Finder::lend(const Share& request) const {
  if (request.keys.scope.kind != KeyKind::kBlock) return invalid("only blocks can be requested");
  TIFFIN_LET(view, site_.peers.shared_view(request.envelope));
  std::vector<Shipment> shipments;
  std::unordered_set<std::string_view> seen;
  for (const std::string_view key : request.keys.keys) {
    if (seen.insert(key).second) shipments.push_back({.key = key});
  }
  Budget budget(kLendPatience);
  static_cast<void>(ship(site_, *view, request.keys.scope, shipments,
                         {.borrower = view->seat_of(request.envelope.from)}, budget));
  return wire::Number{static_cast<std::uint64_t>(std::ranges::count_if(
      shipments, [](const Shipment& shipment) { return !shipment.holders.empty(); }))};
}

}  // namespace tiffin::cluster
