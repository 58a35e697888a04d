#include "server/node/write_handler.h"

namespace tiffin::node {
namespace {

using FillState = Reservation::FillState;

Result<transport::Payload> payload_of(const store::ObjectTable& objects,
                                      const Reservation* reservation,
                                      const transport::Write& write) {
  if (reservation == nullptr) return invalid("the reservation has ended; reserve again");
  const std::size_t count = reservation->filled.size();
  if (write.first > count || write.sizes.size() > count - write.first) {
    return invalid("the reservation has no such values to fill");
  }
  transport::Payload payload;
  for (std::size_t i = 0; i < write.sizes.size(); ++i) {
    const std::span<std::byte> bytes = objects.bytes_of(reservation->put.slots[write.first + i]);
    if (write.sizes[i] != bytes.size())
      return invalid("a value is not of the size that was reserved");
    if (reservation->filled[write.first + i] != FillState::kEmpty)
      return invalid("a value is filled twice");
    payload.add(bytes);
  }
  return payload;
}

}  // namespace

Status serve_write(LockedStore& locked_store, const PendingWrites& writes,
                   transport::Connection& connection, const transport::Write& write) {
  StoreLock lock(locked_store);
  std::shared_ptr<Reservation> reservation = writes.find({write.session, write.reservation});
  const Result<transport::Payload> payload =
      payload_of(locked_store.objects(), reservation.get(), write);
  if (!payload.ok()) return connection.mark_broken(payload.error());
  const std::span<FillState> filled =
      std::span(reservation->filled).subspan(write.first, write.sizes.size());
  std::ranges::fill(filled, FillState::kInProgress);
  lock.unlock();
  const Status received = connection.receive_payload(*payload);
  lock.lock();
  if (received.ok()) std::ranges::fill(filled, FillState::kFilled);
  if (reservation.use_count() == 1) locked_store.wakeup().notify();
  reservation.reset();
  lock.unlock();
  TIFFIN_TRY(received);
  return connection.send(wire::NumberReply{});
}

}  // namespace tiffin::node
