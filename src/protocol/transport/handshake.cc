#include "protocol/transport/handshake.h"

#include <poll.h>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/secret.h"
#include "protocol/transport/tls.h"

namespace tiffin::net {
namespace {

// The largest frame that is read from an unauthenticated peer.
constexpr std::size_t kMaxGreetingBytes = 1024;

template <class Message>
std::string body_of(const Message& message) {
  return wire::frame_of(0, message).substr(sizeof(wire::FrameHeader));
}

// Identifies a connection over loopback, and is empty for any other. Both ends compute the same
// text only if there is no proxy between them. So another user who binds a free port and relays the
// handshake to a real node gets an encrypted connection, whose key it lacks.
std::string loopback_route(const IpAddress& caller, const IpAddress& node) {
  if (!caller.is_loopback() || !node.is_loopback()) return {};
  return fmt::format("{} {} {} {}", caller.host(), caller.port(), node.host(), node.port());
}

// A session is read only when its socket is readable, so its TLS must not read ahead.
Status start_tls(Link& link, std::string key, bool is_server, bool for_session) {
  TIFFIN_LET(tls, Tls::create(link.socket().get(), std::move(key), is_server));
  if (!for_session) tls->read_ahead();
  for (Tls::Step step = tls->shake_hands(); step != Tls::Step::kDone; step = tls->shake_hands()) {
    if (step == Tls::Step::kFailed) {
      return fail(
          Code::kUnavailable,
          "the TLS handshake with {} failed; check for a proxy or firewall between the hosts",
          link.peer());
    }
    TIFFIN_TRY(link.sleep(step == Tls::Step::kWantsToRead ? POLLIN : POLLOUT));
  }
  link.use(std::move(tls));
  return {};
}

Error refuse(Link& link, std::string reason) {
  static_cast<void>(link.send(wire::Refusal{Code::kUnavailable, reason}));
  return {Code::kUnavailable, std::move(reason)};
}

Status accept_node_without_token(const Link& link, const Terms& terms) {
  if (terms.secret.empty() && terms.insecure) return {};
  return fail(Code::kUnavailable,
              "the node at {} has no token, so it cannot prove who it is; check the address, give "
              "the node a token, or allow this with no token and insecure=True (TIFFIN_INSECURE=1)",
              link.peer());
}

Error wants_token(const Link& link, std::string_view detail) {
  return fail(Code::kUnavailable,
              "the node at {} wants a token; give the one in its --token-file{}", link.peer(),
              detail);
}

Result<std::string> secret_for(const Link& link, const Terms& terms, bool is_loopback) {
  if (!terms.secret.empty()) return terms.secret;
  if (!is_loopback) return wants_token(link, "");
  TIFFIN_LET(path, default_token_path(kNodeTokenName));
  const Result<std::string> token = read_private_token(path);
  if (token.ok()) return secret_of(*token);
  return wants_token(
      link, fmt::format(", or run as its user (no default token: {})", token.error().message));
}

Status exchange_proofs(Link& link, const Terms& terms, const std::string& secret,
                       const std::string& transcript) {
  TIFFIN_TRY(link.send(Proof{sign(secret, "caller", transcript)}));
  TIFFIN_LET(letter, link.receive(kMaxGreetingBytes));
  const Result<Proof> proof = open_reply<Proof>(letter, link.peer());
  if (!proof.ok()) {
    return terms.secret.empty() ? wants_token(link, ", since it refuses this user's default token")
                                : proof.error();
  }
  if (is_same_signature(proof->signature, sign(secret, "node", transcript))) return {};
  return fail(Code::kUnavailable, "what listens on {} does not have the token; check the address",
              link.peer());
}

bool needs_tls(const Link& link, const Terms& terms, const Knock& knock) {
  if (terms.secret.empty()) return false;
  if (terms.tls) return true;
  if (terms.plaintext && knock.allows_plaintext) return false;
  return knock.route.empty() ||
         knock.route != loopback_route(peer_of(link.socket()), address_of(link.socket()));
}

}  // namespace

Result<bool> greet(Link& link, const Terms& terms, bool for_session) {
  TIFFIN_LET(nonce, make_nonce());
  const std::string route = loopback_route(address_of(link.socket()), peer_of(link.socket()));
  const Knock knock{.nonce = nonce,
                    .for_session = for_session,
                    .allows_plaintext = terms.plaintext,
                    .route = terms.tls ? "" : route};
  TIFFIN_TRY(link.send(knock));
  TIFFIN_LET(letter, link.receive(kMaxGreetingBytes));
  const auto version = wire::decode<std::uint32_t>(letter.body);
  if (letter.type == Challenge::kType && version && *version != wire::kProtocolVersion) {
    return wire::version_mismatch(wire::kProtocolVersion, *version);
  }
  TIFFIN_LET(challenge, open_reply<Challenge>(letter, link.peer()));
  if (!challenge.wants_token) {
    TIFFIN_TRY(accept_node_without_token(link, terms));
    return challenge.offers_ucx;
  }
  TIFFIN_LET(secret, secret_for(link, terms, !route.empty()));
  const std::string transcript = body_of(knock) + letter.body;
  TIFFIN_TRY(exchange_proofs(link, terms, secret, transcript));
  if (challenge.wants_tls) {
    TIFFIN_TRY(start_tls(link, sign(secret, "tls", transcript), false, for_session));
    return false;
  }
  if (knock.allows_plaintext || !knock.route.empty()) return challenge.offers_ucx;
  return fail(Code::kUnavailable,
              "the node at {} does not encrypt; give it --tls, or allow this with "
              "--plaintext (plaintext=True or TIFFIN_PLAINTEXT=1 for a client)",
              link.peer());
}

Result<bool> admit(Link& link, const Terms& terms) {
  TIFFIN_LET(letter, link.receive(kMaxGreetingBytes));
  const auto hello = wire::decode<wire::Hello>(letter.body);
  const bool is_tiffin = letter.type == Knock::kType && hello && hello->magic == wire::kMagic;
  if (is_tiffin && hello->version != wire::kProtocolVersion) {
    return refuse(link, wire::version_mismatch(hello->version, wire::kProtocolVersion).message);
  }
  const auto knock = wire::decode<Knock>(letter.body);
  if (!is_tiffin || !knock) {
    return refuse(link, "this is a Tiffin node, and the first frame is not a Tiffin client's");
  }
  TIFFIN_LET(nonce, make_nonce());
  const bool tls = needs_tls(link, terms, *knock);
  const Challenge challenge{wire::kProtocolVersion, nonce, !terms.secret.empty(), tls,
                            terms.ucx && !tls};
  TIFFIN_TRY(link.send(challenge));
  if (!challenge.wants_token) return knock->for_session;

  const std::string transcript = letter.body + body_of(challenge);
  TIFFIN_LET(answer, link.receive(kMaxGreetingBytes));
  const auto proof = wire::decode<Proof>(answer.body);
  if (answer.type != Proof::kType || !proof ||
      !is_same_signature(proof->signature, sign(terms.secret, "caller", transcript))) {
    return refuse(link, "the token is wrong; give the one in this node's --token-file");
  }
  TIFFIN_TRY(link.send(Proof{sign(terms.secret, "node", transcript)}));
  if (tls)
    TIFFIN_TRY(start_tls(link, sign(terms.secret, "tls", transcript), true, knock->for_session));
  return knock->for_session;
}

}  // namespace tiffin::net
