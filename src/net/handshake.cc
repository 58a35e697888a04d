#include "net/handshake.h"

#include <poll.h>

#include "net/endpoint.h"
#include "net/secret.h"
#include "net/tls.h"

namespace tiffin::net {
namespace {

// All that is read from someone who has proved nothing.
constexpr std::size_t kMaxGreetingBytes = 1024;

template <class Message>
std::string body_of(const Message& message) {
  return wire::frame_of(0, message).substr(sizeof(wire::FrameHeader));
}

Status start_tls(Link& link, const Terms& terms, std::string_view transcript, bool is_server) {
  TIFFIN_LET(tls,
             Tls::create(link.socket().get(), sign(terms.secret, "tls", transcript), is_server));
  for (Tls::Step step = tls->shake_hands(); step != Tls::Step::kDone; step = tls->shake_hands()) {
    if (step == Tls::Step::kFailed) {
      return fail(Code::kUnavailable, "TLS with {} failed; check what lies between", link.peer());
    }
    TIFFIN_TRY(link.sleep(step == Tls::Step::kWantsToRead ? POLLIN : POLLOUT));
  }
  link.use(std::move(tls));
  return {};
}

// The link stays on TCP if either end cannot.
Status try_ucx(Link& link, const Terms& terms) {
  const Result<std::shared_ptr<Ucx>> ucx = terms.ucx(address_of(link.socket()).is_loopback());
  if (!ucx.ok()) return {};
  Result<std::unique_ptr<UcxCarrier>> carrier = make_ucx_carrier(*ucx);
  if (!carrier.ok()) return {};
  const Result<UseUcx> theirs = link.ask((*carrier)->introduction());
  if (!theirs.ok()) return link.is_broken() ? theirs.error() : Status();
  TIFFIN_TRY((*carrier)->connect(*theirs));
  link.use(std::move(*carrier));
  return {};
}

Error refuse(Link& link, std::string reason) {
  static_cast<void>(link.send(wire::Refusal{Code::kUnavailable, reason}));
  return {Code::kUnavailable, std::move(reason)};
}

}  // namespace

Status greet(Link& link, const Terms& terms, bool for_session) {
  TIFFIN_LET(nonce, make_nonce());
  const Knock knock{.nonce = nonce, .for_session = for_session};
  TIFFIN_TRY(link.send(knock));
  TIFFIN_LET(letter, link.receive(kMaxGreetingBytes));
  TIFFIN_LET(challenge, open_reply<Challenge>(letter, link.peer()));
  if (challenge.wants_token == terms.secret.empty()) {
    return fail(Code::kUnavailable, "the node at {} {}", link.peer(),
                challenge.wants_token
                    ? "wants a token; give the one in its --token-file"
                    : "has no token, so it cannot prove who it is; give none, or give it one");
  }
  if (challenge.wants_token) {
    const std::string transcript = body_of(knock) + letter.body;
    TIFFIN_LET(proof, link.ask(Proof{sign(terms.secret, "caller", transcript)}));
    if (!is_same_signature(proof.signature, sign(terms.secret, "node", transcript))) {
      return fail(Code::kUnavailable,
                  "what listens on {} does not know the token; check the address", link.peer());
    }
    if (challenge.wants_tls) return start_tls(link, terms, transcript, false);
  }
  return challenge.offers_ucx && terms.ucx && !for_session ? try_ucx(link, terms) : Status();
}

Result<bool> admit(Link& link, const Terms& terms) {
  TIFFIN_LET(letter, link.receive(kMaxGreetingBytes));
  const auto knock = wire::decode<Knock>(letter.body);
  if (letter.type != Knock::kType || !knock || knock->magic != wire::kMagic) {
    return refuse(link, "this is a Tiffin node, and the first frame is not a Tiffin client's");
  }
  const std::uint32_t version = std::min(knock->newest, kNewestVersion);
  if (version < std::max(knock->oldest, kOldestVersion)) {
    return refuse(link, fmt::format("the caller speaks versions {} to {} and this node {} to {}; "
                                    "upgrade the older one",
                                    knock->oldest, knock->newest, kOldestVersion, kNewestVersion));
  }
  TIFFIN_LET(nonce, make_nonce());
  const Challenge challenge{version, nonce, !terms.secret.empty(), terms.tls, terms.ucx != nullptr};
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
  if (terms.tls) TIFFIN_TRY(start_tls(link, terms, transcript, true));
  return knock->for_session;
}

Status switch_to_ucx(Link& link, const Terms& terms, const UseUcx& theirs) {
  if (!terms.ucx) return invalid("this node does not use UCX");
  TIFFIN_LET(ucx, terms.ucx(address_of(link.socket()).is_loopback()));
  TIFFIN_LET(carrier, make_ucx_carrier(ucx));
  TIFFIN_TRY(carrier->connect(theirs));
  TIFFIN_TRY(link.send(carrier->introduction()));
  link.use(std::move(carrier));
  return {};
}

}  // namespace tiffin::net
