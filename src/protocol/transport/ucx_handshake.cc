#include "protocol/transport/ucx_handshake.h"

namespace tiffin::transport {
namespace {

constexpr std::chrono::milliseconds kMaxUcxTestTime{1000};

Result<std::unique_ptr<UcxTransport>> make_transport_for(const Connection& connection,
                                                         const UcxSource& source) {
  if (!source || connection.is_encrypted())
    return invalid("UCX was not offered on this connection");
  TIFFIN_LET(ucx, source(address_of(connection.socket().descriptor)));
  return make_ucx_transport(ucx);
}

Error failure_of(const UcxTestResult& remote) {
  constexpr std::size_t kMaxShownBytes = 512;
  return fail(Code::kUnavailable, "at the other end, {}",
              printable(remote.failure.substr(0, kMaxShownBytes)));
}

// UCX connects lazily, so only a message shows whether the fabric works.
Status test_and_select(Connection& connection, std::unique_ptr<UcxTransport> owned,
                       const UseUcx& remote, std::chrono::milliseconds time) {
  UcxTransport& transport = *owned;
  connection.install(std::move(owned));
  const auto attempt = [&]() -> Status {
    Status local = transport.connect(remote);
    if (local.ok()) local = transport.test(connection, Clock::now() + time);
    if (connection.is_broken()) return local;
    const Result<UcxTestResult> other =
        connection.send_request(UcxTestResult{local.ok() ? "" : local.error().message});
    if (!other.ok()) return connection.mark_broken(other.error());
    if (other->failure.empty() || !local.ok()) return local;
    return failure_of(*other);
  };
  Status agreed = attempt();
  if (!agreed.ok()) connection.install(make_tcp_transport());
  return agreed;
}

}  // namespace

Status request_ucx(Connection& connection, const UcxSource& source) {
  Result<std::unique_ptr<UcxTransport>> transport = make_transport_for(connection, source);
  if (!transport.ok()) {
    TIFFIN_TRY(connection.send(UcxTestResult{transport.error().message}));
    return transport.error();
  }
  // A test that fails must leave the call enough time to go on over TCP.
  const auto time =
      std::clamp(std::chrono::ceil<std::chrono::milliseconds>(connection.time_left() / 2),
                 std::chrono::milliseconds(0), kMaxUcxTestTime);
  UseUcx local = (*transport)->local_endpoint();
  local.test_ms = static_cast<std::uint32_t>(time.count());
  TIFFIN_LET(remote, connection.send_request(local));
  return test_and_select(connection, std::move(*transport), remote, time);
}

Status accept_ucx(Connection& connection, const UcxSource& source, const Message& message) {
  if (const Result<UcxTestResult> outcome = decode_reply<UcxTestResult>(message, connection.peer());
      outcome.ok())
    return failure_of(*outcome);
  const Result<UseUcx> remote = decode_reply<UseUcx>(message, connection.peer());
  if (!remote.ok()) return connection.mark_broken(remote.error());
  Result<std::unique_ptr<UcxTransport>> transport = make_transport_for(connection, source);
  if (!transport.ok()) {
    TIFFIN_TRY(
        connection.send(wire::ErrorReply{transport.error().code, transport.error().message}));
    return transport.error();
  }
  TIFFIN_TRY(connection.send((*transport)->local_endpoint()));
  return test_and_select(connection, std::move(*transport), *remote,
                         std::min(std::chrono::milliseconds(remote->test_ms), kMaxUcxTestTime));
}

}  // namespace tiffin::transport
