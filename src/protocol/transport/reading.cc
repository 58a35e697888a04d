#include "protocol/transport/reading.h"

#include "util/sizes.h"

namespace tiffin::net {
namespace {

Status receive_in_place(Link& link, std::span<const ValueBuffer<std::byte>> values) {
  Payload payload;
  for (const auto& [regions, length] : values) payload.add(regions, length);
  return link.receive_payload(payload);
}

}  // namespace

Status read_values(Link& link, const Scope& scope, std::span<Want* const> wants, bool for_copy,
                   const Receiver& receiver) {
  Read request{scope, {}, for_copy};
  for (const Want* want : wants) request.items.push_back(want->item);
  TIFFIN_TRY(link.send(request));
  std::vector<bool> came(wants.size());
  for (bool last = false; !last;) {
    TIFFIN_LET(parcel, link.await<Parcel>());
    std::vector<ValueBuffer<std::byte>> values;
    for (const Parcel::Item& item : parcel.items) {
      if (item.row >= wants.size() || came[item.row] || item.size > kMaxValueBytes) {
        return link.fail_for_good(malformed(link.peer()));
      }
      came[item.row] = true;
      values.push_back({wants[item.row]->buffer, wants[item.row]->item.length(item.size)});
    }
    TIFFIN_TRY(receiver ? receiver(link, values) : receive_in_place(link, values));
    for (const Parcel::Item& item : parcel.items) wants[item.row]->size = item.size;
    if (parcel.wants_receipt) TIFFIN_TRY(link.send(wire::Number{}));
    last = parcel.last;
  }
  return {};
}

}  // namespace tiffin::net
