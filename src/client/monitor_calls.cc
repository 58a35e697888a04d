// Implements the Client calls for metrics, namespaces and events, which the call statistics omit.
#include <array>
#include <charconv>

#include "client/call.h"

namespace tiffin {
namespace {

// Removes a number and `separator` from the front of `text`.
template <class Number>
bool consume_number(std::string_view& text, Number& number, int base, std::string_view separator) {
  const auto parsed = std::from_chars(text.begin(), text.end(), number, base);
  text = {parsed.ptr, text.end()};
  if (parsed.ec != std::errc() || !text.starts_with(separator)) return false;
  text.remove_prefix(separator.size());
  return true;
}

Result<std::vector<NamespaceInfo>> list_namespaces(const Client& client, bool sums_cluster,
                                                   const CallOptions& options) {
  TIFFIN_LET(call, client::Call::begin(client, options));
  TIFFIN_LET(reply, call.send_request(wire::ListNamespaces{call.session().tenant(), sums_cluster}));
  return std::vector<NamespaceInfo>(reply.items.begin(), reply.items.end());
}

}  // namespace

std::string_view name_of(EventType type) {
  constexpr std::array<std::string_view, 5> kNames{"stored", "removed", "cleared", "gap", "synced"};
  return kNames.at(static_cast<std::size_t>(type));
}

Result<EventCursor> EventCursor::parse(std::string_view text) {
  EventCursor cursor;
  std::string_view left = text;
  if (text.empty() || (consume_number(left, cursor.epoch, 16, "-") &&
                       consume_number(left, cursor.sequence, 10, "-") &&
                       consume_number(left, cursor.listing, 10, "") && left.empty())) {
    return cursor;
  }
  return invalid(
      "'{}' is not an event cursor; give one that came with events, or none to start now",
      printable(text.substr(0, 80)));
}

std::string EventCursor::text() const {
  return epoch == 0 ? "" : fmt::format("{:016x}-{}-{}", epoch, sequence, listing);
}

Result<std::string> Client::metrics(const CallOptions& call) const {
  TIFFIN_LET(active_call, client::Call::begin(*this, call));
  TIFFIN_LET(reply, active_call.send_request(wire::GetMetrics{}));
  return std::move(reply.text);
}

Result<std::vector<NamespaceInfo>> Client::namespaces(const CallOptions& call) const {
  return list_namespaces(*this, false, call);
}

Result<std::vector<NamespaceInfo>> Client::cluster_namespaces(const CallOptions& call) const {
  return list_namespaces(*this, true, call);
}

Status Client::report_saved_time(std::chrono::microseconds time, const CallOptions& call) const {
  if (time.count() < 0) return invalid("the saved time is negative; give 0 or more");
  TIFFIN_LET(active_call, client::Call::begin(*this, call));
  active_call.session().channel().send(
      wire::Count{.namespace_name = namespace_name_,
                  .saved_microseconds = static_cast<std::uint64_t>(time.count())});
  return {};
}

Result<EventBatch> Client::events(const EventCursor& cursor, const EventOptions& options,
                                  const CallOptions& call) const {
  if (options.wait.count() < 0 || options.wait > kMaxEventWait) {
    return invalid("a wait of {} ms for events is out of range; give 0 to {} s, and ask again",
                   options.wait.count(), kMaxEventWait.count());
  }
  TIFFIN_LET(active_call, client::Call::begin(*this, call));
  active_call.extend(options.wait);
  const wire::ReadEvents request{{cursor},
                                 options.resync,
                                 static_cast<std::uint32_t>(options.wait.count()),
                                 active_call.session().tenant()};
  client::CancelGuard cancel_guard(active_call.session());
  TIFFIN_LET(reply, active_call.session().channel().send_request(cancel_guard.id(), request,
                                                                 active_call.deadline()));
  cancel_guard.dismiss();
  EventBatch batch{{}, reply.next};
  for (const std::string& encoded : reply.items) {
    std::optional<wire::EventRecord> event = wire::decode<wire::EventRecord>(encoded);
    if (!event) return client::Channel::malformed_reply();
    batch.events.push_back(std::move(*event));
  }
  return batch;
}

}  // namespace tiffin
