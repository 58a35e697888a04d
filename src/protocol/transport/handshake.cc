#include "protocol/transport/handshake.h"

#include <poll.h>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/secret.h"
#include "protocol/transport/tls.h"

namespace tiffin::transport {
namespace {

// The largest frame that is read from an unauthenticated peer.
constexpr std::size_t kMaxHandshakeBytes = 1024;

template <class Message>
std::string body_of(const Message& message) {
  return wire::encode_frame(0, message).substr(sizeof(wire::FrameHeader));
}

// Identifies a connection over loopback, and is empty for any other. Both ends compute the same
// text only if there is no proxy between them. So another user who binds a free port and relays the
// handshake to a real node gets an encrypted connection, whose key it lacks.
std::string loopback_route(const IpAddress& caller, const IpAddress& node) {
  if (!caller.is_loopback() || !node.is_loopback()) return {};
  return fmt::format("{} {} {} {}", caller.host(), caller.port(), node.host(), node.port());
}

// A session is read only when its socket is readable, so its TLS must not read ahead.
Status start_tls(Connection& connection, std::string key, bool is_server, bool for_session) {
  TIFFIN_LET(tls, Tls::create(connection.socket().descriptor.get(), std::move(key), is_server));
  if (!for_session) tls->read_ahead();
  for (Tls::Step step = tls->continue_handshake(); step != Tls::Step::kDone;
       step = tls->continue_handshake()) {
    if (step == Tls::Step::kFailed) {
      return fail(
          Code::kUnavailable,
          "the TLS handshake with {} failed; check for a proxy or firewall between the hosts",
          connection.peer());
    }
    TIFFIN_TRY(connection.wait_for_events(step == Tls::Step::kWantsToRead ? POLLIN : POLLOUT));
  }
  connection.install(std::move(tls));
  return {};
}

Error reject(Connection& connection, std::string reason) {
  static_cast<void>(connection.send(wire::ErrorReply{Code::kUnavailable, reason}));
  return {Code::kUnavailable, std::move(reason)};
}

Status accept_node_without_token(const Connection& connection, const ConnectionOptions& options) {
  if (options.secret.empty() && options.insecure) return {};
  return fail(Code::kUnavailable,
              "the node at {} has no token, so it cannot prove who it is; check the address, give "
              "the node a token, or allow this with no token and insecure=True (TIFFIN_INSECURE=1)",
              connection.peer());
}

Error token_required_error(const Connection& connection, std::string_view detail) {
  return fail(Code::kUnavailable,
              "the node at {} wants a token; give the one in its --token-file{}", connection.peer(),
              detail);
}

Result<std::string> secret_for(const Connection& connection, const ConnectionOptions& options,
                               bool is_loopback) {
  if (!options.secret.empty()) return options.secret;
  if (!is_loopback) return token_required_error(connection, "");
  TIFFIN_LET(path, default_token_path(kNodeTokenName));
  const Result<std::string> token = read_private_token(path);
  if (token.ok()) return secret_of(*token);
  return token_required_error(connection, fmt::format(", or run as its user (no default token: {})",
                                                      token.error().message));
}

Status exchange_proofs(Connection& connection, const ConnectionOptions& options,
                       const std::string& secret, const std::string& transcript) {
  TIFFIN_TRY(connection.send(Proof{sign(secret, "caller", transcript), key_id_of(secret)}));
  TIFFIN_LET(message, connection.receive(kMaxHandshakeBytes));
  const Result<Proof> proof = decode_reply<Proof>(message, connection.peer());
  if (!proof.ok()) {
    return options.secret.empty()
               ? token_required_error(connection, ", since it refuses this user's default token")
               : proof.error();
  }
  if (is_same_signature(proof->signature, sign(secret, "node", transcript))) return {};
  return fail(Code::kUnavailable, "what listens on {} does not have the token; check the address",
              connection.peer());
}

bool needs_tls(const Connection& connection, const ConnectionOptions& options,
               const ClientHello& client_hello) {
  if (options.tls) return true;
  if (options.plaintext && client_hello.allows_plaintext) return false;
  return client_hello.route.empty() ||
         client_hello.route != loopback_route(peer_of(connection.socket().descriptor),
                                              address_of(connection.socket().descriptor));
}

}  // namespace

Result<bool> client_handshake(Connection& connection, const ConnectionOptions& options,
                              bool for_session) {
  TIFFIN_LET(nonce, make_nonce());
  const std::string route = loopback_route(address_of(connection.socket().descriptor),
                                           peer_of(connection.socket().descriptor));
  const ClientHello client_hello{.nonce = nonce,
                                 .for_session = for_session,
                                 .allows_plaintext = options.plaintext,
                                 .route = options.tls ? "" : route};
  TIFFIN_TRY(connection.send(client_hello));
  TIFFIN_LET(message, connection.receive(kMaxHandshakeBytes));
  const auto version = wire::decode<std::uint32_t>(message.body);
  if (message.type == Challenge::kType && version && *version != wire::kProtocolVersion) {
    return wire::version_mismatch(wire::kProtocolVersion, *version);
  }
  TIFFIN_LET(challenge, decode_reply<Challenge>(message, connection.peer()));
  if (!challenge.requires_token) {
    TIFFIN_TRY(accept_node_without_token(connection, options));
    return challenge.offers_ucx;
  }
  TIFFIN_LET(secret, secret_for(connection, options, !route.empty()));
  const std::string transcript = body_of(client_hello) + message.body;
  TIFFIN_TRY(exchange_proofs(connection, options, secret, transcript));
  if (challenge.requires_tls) {
    TIFFIN_TRY(start_tls(connection, sign(secret, "tls", transcript), false, for_session));
    return false;
  }
  if (client_hello.allows_plaintext || !client_hello.route.empty()) return challenge.offers_ucx;
  return fail(Code::kUnavailable,
              "the node at {} does not encrypt; give it --tls, or allow this with "
              "--plaintext (plaintext=True or TIFFIN_PLAINTEXT=1 for a client)",
              connection.peer());
}

Result<bool> server_handshake(Connection& connection, const ConnectionOptions& options,
                              const Keyring& keyring) {
  TIFFIN_LET(message, connection.receive(kMaxHandshakeBytes));
  const auto hello = wire::decode<wire::Hello>(message.body);
  const bool is_tiffin =
      message.type == ClientHello::kType && hello && hello->magic == wire::kMagic;
  if (is_tiffin && hello->version != wire::kProtocolVersion) {
    return reject(connection,
                  wire::version_mismatch(hello->version, wire::kProtocolVersion).message);
  }
  const auto client_hello = wire::decode<ClientHello>(message.body);
  if (!is_tiffin || !client_hello) {
    return reject(connection,
                  "this is a Tiffin node, and the first frame is not a Tiffin client's");
  }
  TIFFIN_LET(nonce, make_nonce());
  const bool tls = !keyring.is_empty() && needs_tls(connection, options, *client_hello);
  const Challenge challenge{wire::kProtocolVersion, nonce, !keyring.is_empty(), tls,
                            options.ucx && !tls};
  TIFFIN_TRY(connection.send(challenge));
  if (!challenge.requires_token) return client_hello->for_session;

  const std::string transcript = message.body + body_of(challenge);
  TIFFIN_LET(answer, connection.receive(kMaxHandshakeBytes));
  const Proof proof = wire::decode<Proof>(answer.body).value_or(Proof{});
  const Keyring::Entry* const entry =
      answer.type == Proof::kType ? keyring.find(proof.key_id) : nullptr;
  if (entry == nullptr ||
      !is_same_signature(proof.signature, sign(entry->secret, "caller", transcript))) {
    return reject(connection,
                  "the token is wrong; give the one in this node's --token-file, or a tenant's");
  }
  connection.set_caller({proof.key_id, entry->grant});
  TIFFIN_TRY(connection.send(Proof{sign(entry->secret, "node", transcript)}));
  if (tls)
    TIFFIN_TRY(start_tls(connection, sign(entry->secret, "tls", transcript), true,
                         client_hello->for_session));
  return client_hello->for_session;
}

}  // namespace tiffin::transport
