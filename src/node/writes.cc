#include "node/writes.h"

#include <algorithm>
#include <unordered_set>

namespace tiffin::node {

using wire::Outcome;

store::PinRequest pin_request(const wire::PinSetting& setting) {
  const auto longest =
      static_cast<std::uint64_t>(std::chrono::milliseconds(kMaxSoftPinTtl).count());
  return {setting.pin, Clock::now() + std::chrono::milliseconds(std::min(setting.ttl_ms, longest))};
}

Status Writes::reserve(RequestId request, const wire::Reserve& reserve, std::string_view body) {
  TIFFIN_TRY(check(reserve));
  store_.hear_readers();
  if (try_answer(request, reserve)) return {};
  if (parked_.size() >= kMaxParked || parked_bytes_ + body.size() > kMaxParkedBytes) {
    return fail(Code::kStoreFull, "the store is full and too many puts wait for room; put later");
  }
  Parked& parked = parked_.emplace_back(Parked{request, {}, std::string(body)});
  parked.reserve = wire::decode<wire::Reserve>(parked.body).value_or(wire::Reserve{});
  parked_bytes_ += body.size();
  mailbox_.answer(request, wire::Parked{});
  return {};
}

Status Writes::commit(RequestId request, const wire::Commit& commit) {
  const auto taken = reservations_.extract({request.first, commit.reservation});
  if (taken.empty()) return invalid("the reservation has ended; reserve again");
  const Reservation& reservation = taken.mapped();
  wire::Outcomes reply;
  for (const bool stored :
       store_.commit(reservation.slots,
                     {reservation.overwrite, reservation.atomic, pin_request(reservation.pin)})) {
    reply.outcomes.push_back(stored ? Outcome::kYes : Outcome::kNo);
  }
  // A key's earlier value must be gone for good before its new one counts as stored.
  const store::Durability& durability = store_.disk().durability();
  const auto replaces = [&](store::Slot slot) {
    return store_.is_stored(slot) && durability.at_risk(store_.index().table().key_of(slot));
  };
  if (reservation.named && durability.any_at_risk() &&
      std::ranges::any_of(reservation.slots, replaces)) {
    store_.disk().after_erasures(mailbox_.later(request, std::move(reply)));
  } else {
    mailbox_.answer(request, reply);
  }
  waits_.on_commit(reservation.slots);
  return {};
}

void Writes::cancel(RequestId request) {
  if (const auto taken = reservations_.extract(request)) abort(taken.mapped().slots);
  unpark_if([&](const Parked& parked) { return parked.request == request; });
}

void Writes::cancel_parked(SessionId session) {
  unpark_if([&](const Parked& parked) { return parked.request.first == session; });
}

void Writes::end_session(SessionId session) {
  cancel_parked(session);
  for (auto [next, end] = requests_of(reservations_, session); next != end;) {
    abort(next->second.slots);
    next = reservations_.erase(next);
  }
}

Time Writes::retry_parked(Time now) {
  if (parked_.empty()) return Time::max();
  if (now < next_retry_) return next_retry_;
  store_.hear_readers();
  unpark_if([&](const Parked& parked) { return try_answer(parked.request, parked.reserve); });
  // Attempts that fail get at most a fifth of the node's time.
  next_retry_ = parked_.empty() ? now : now + 5 * (Clock::now() - now);
  return Time::max();
}

// Clients check the same, key by key; this guards the node against those that do not.
Status Writes::check(const wire::Reserve& reserve) const {
  TIFFIN_TRY(check_namespace(reserve.scope.space));
  const bool named = reserve.scope.kind == KeyKind::kNamed;
  if (!named && reserve.overwrite) return invalid("a block is immutable");
  for (const wire::Reserve::Item& item : reserve.items) {
    TIFFIN_TRY(check_key(item.key));
    if (item.parent.size() > (named ? 0 : kMaxKeyBytes)) return invalid("the parent is not valid");
    if (item.size == 0 || item.size > store_.capacity()) return invalid("the size is not valid");
  }
  return {};
}

bool Writes::try_answer(RequestId request, const wire::Reserve& reserve) {
  const auto has_no_room = [](const auto& item) { return item.outcome == Outcome::kNoRoom; };
  wire::Grants grants{std::vector<wire::Grants::Item>(reserve.items.size())};
  std::vector<store::Slot> slots;
  if (!reserve.atomic || group_may_fit(reserve)) grant(reserve, grants, slots);
  if (reserve.atomic && std::ranges::any_of(grants.items, has_no_room)) {
    // Two groups that each kept a part could wait for one another.
    abort(std::exchange(slots, {}));
    std::ranges::fill(grants.items, wire::Grants::Item{});
  }
  // Room that the disk is about to make is worth waiting for in any case.
  const bool may_wait = reserve.wait || store_.disk().writes().backlog_bytes() > 0;
  if (may_wait && !grants.items.empty() && std::ranges::all_of(grants.items, has_no_room))
    return false;

  if (!slots.empty()) {
    Reservation& reservation = reservations_[request];
    abort(reservation.slots);  // Only a faulty client uses an id twice.
    reservation = {std::move(slots), reserve.pin, reserve.overwrite, reserve.atomic,
                   reserve.scope.kind == KeyKind::kNamed};
  }
  mailbox_.answer(request, grants);
  return true;
}

void Writes::grant(const wire::Reserve& reserve, wire::Grants& grants,
                   std::vector<store::Slot>& slots) {
  // All at once: a prompt has a chain for each group, and none may grow at another's cost.
  store::Store::Spared parents(store_);
  for (const wire::Reserve::Item& item : reserve.items) {
    if (!item.parent.empty()) parents.add(reserve.scope, item.parent);
  }
  std::uint64_t too_large = store_.disk().writes().is_backlog_full() ? 0 : store_.capacity() + 1;
  // A later write of the same key, or a later block of a chain, may not overtake one that waits.
  std::unordered_set<std::string_view> put_off;
  for (std::size_t position = 0; position < reserve.items.size(); ++position) {
    const wire::Reserve::Item& item = reserve.items[position];
    if (!reserve.overwrite && store_.touch(reserve.scope, item.key)) {
      grants.items[position].outcome = Outcome::kNo;
      continue;
    }
    const bool starved = reserve.starved || !put_off.empty();
    if (item.size < too_large && !put_off.contains(item.key) && (item.parent.empty() || !starved)) {
      const store::Slot slot = store_.reserve(reserve.scope, item.key, item.parent, item.size);
      if (slot != store::kNoSlot) {
        slots.push_back(slot);
        grants.items[position] = {Outcome::kYes, store_.offset_of(slot)};
        continue;
      }
      too_large = item.size;
    }
    put_off.insert(item.key);
  }
}

bool Writes::group_may_fit(const wire::Reserve& reserve) {
  std::uint64_t bytes = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    if (reserve.overwrite || !store_.contains(reserve.scope, item.key)) {
      bytes += footprint(item.size);
    }
  }
  return store_.may_fit(bytes);
}

void Writes::abort(const std::vector<store::Slot>& slots) {
  for (const store::Slot slot : slots) store_.abort(slot);
}

void Writes::unpark_if(const std::function<bool(const Parked&)>& condition) {
  parked_.remove_if([&](const Parked& parked) {
    if (!condition(parked)) return false;
    parked_bytes_ -= parked.body.size();
    return true;
  });
}

}  // namespace tiffin::node
