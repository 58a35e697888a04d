#include "server/node/filling.h"

namespace tiffin::node {
namespace {

using Filled = Reservation::Filled;

Result<net::Payload> payload_of(const store::ObjectTable& objects, const Reservation* reservation,
                                const net::Fill& fill) {
  if (reservation == nullptr) return invalid("the reservation has ended; reserve again");
  const std::size_t count = reservation->filled.size();
  if (fill.first > count || fill.sizes.size() > count - fill.first) {
    return invalid("the reservation has no such values to fill");
  }
  net::Payload payload;
  for (std::size_t at = 0; at < fill.sizes.size(); ++at) {
    const std::span<std::byte> bytes = objects.bytes_of(reservation->put.slots[fill.first + at]);
    if (fill.sizes[at] != bytes.size())
      return invalid("a value is not of the size that was reserved");
    if (reservation->filled[fill.first + at] != Filled::kNo)
      return invalid("a value is filled twice");
    payload.add(bytes);
  }
  return payload;
}

}  // namespace

Status serve_fill(LockedStore& desk, const Writes& writes, net::Link& link, const net::Fill& fill) {
  StoreLock lock(desk);
  std::shared_ptr<Reservation> reservation = writes.find({fill.session, fill.reservation});
  const Result<net::Payload> payload = payload_of(desk.objects(), reservation.get(), fill);
  if (!payload.ok()) return link.fail_for_good(payload.error());
  const std::span<Filled> filled =
      std::span(reservation->filled).subspan(fill.first, fill.sizes.size());
  std::ranges::fill(filled, Filled::kUnderWay);
  lock.unlock();
  const Status received = link.receive_payload(*payload);
  lock.lock();
  if (received.ok()) std::ranges::fill(filled, Filled::kYes);
  if (reservation.use_count() == 1) desk.bell().ring();
  reservation.reset();
  lock.unlock();
  TIFFIN_TRY(received);
  return link.send(wire::Number{});
}

}  // namespace tiffin::node
