#include "protocol/transport/read_values.h"

#include "util/sizes.h"

namespace tiffin::transport {
namespace {

Status receive_in_place(Connection& connection, std::span<const ValueBuffer<std::byte>> values) {
  Payload payload;
  for (const auto& [regions, length] : values) payload.add(regions, length);
  return connection.receive_payload(payload);
}

}  // namespace

Status read_values(Connection& connection, const Scope& scope, std::span<ReadRequest* const> reads,
                   bool for_replication, const Receiver& receiver) {
  Read request{scope, {}, for_replication};
  for (const ReadRequest* read : reads) {
    request.items.push_back(read->item);
    request.needs_membership = request.needs_membership || read->needs_membership;
  }
  TIFFIN_TRY(connection.send(request));
  std::vector<bool> received(reads.size());
  for (bool last = false; !last;) {
    TIFFIN_LET(chunk, connection.receive_reply<ReadChunk>());
    std::vector<ValueBuffer<std::byte>> values;
    for (const ReadChunk::Item& item : chunk.items) {
      if (item.item_index >= reads.size() || received[item.item_index] ||
          item.size > kMaxValueBytes) {
        return connection.mark_broken(protocol_error(connection.peer()));
      }
      received[item.item_index] = true;
      values.push_back(
          {reads[item.item_index]->buffer, reads[item.item_index]->item.length(item.size)});
    }
    TIFFIN_TRY(receiver ? receiver(connection, values) : receive_in_place(connection, values));
    for (const ReadChunk::Item& item : chunk.items) {
      reads[item.item_index]->size = item.size;
      reads[item.item_index]->element_bytes = item.element_bytes;
      reads[item.item_index]->value_id = item.value_id;
      reads[item.item_index]->put_time = item.put_time;
    }
    if (chunk.wants_ack) TIFFIN_TRY(connection.send(wire::NumberReply{}));
    last = chunk.last;
  }
  return {};
}

}  // namespace tiffin::transport
