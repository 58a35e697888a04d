#include "protocol/transport/ucx_handshake.h"

namespace tiffin::net {
namespace {

constexpr std::chrono::milliseconds kLongestTest{1000};

Result<std::unique_ptr<UcxCarrier>> carrier_for(const Link& link, const UcxSource& source) {
  if (!source || link.is_encrypted()) return invalid("UCX was not offered on this connection");
  TIFFIN_LET(ucx, source(address_of(link.socket())));
  return make_ucx_carrier(ucx);
}

Error failure_of(const UcxOutcome& theirs) {
  constexpr std::size_t kMaxShownBytes = 512;
  return fail(Code::kUnavailable, "at the other end, {}",
              printable(theirs.failure.substr(0, kMaxShownBytes)));
}

// UCX connects lazily, so only a message shows whether the fabric works.
Status test_and_agree(Link& link, std::unique_ptr<UcxCarrier> owned, const UseUcx& theirs,
                      std::chrono::milliseconds time) {
  UcxCarrier& carrier = *owned;
  link.use(std::move(owned));
  const auto attempt = [&]() -> Status {
    Status ours = carrier.connect(theirs);
    if (ours.ok()) ours = carrier.test(link, Clock::now() + time);
    if (link.is_broken()) return ours;
    const Result<UcxOutcome> other = link.ask(UcxOutcome{ours.ok() ? "" : ours.error().message});
    if (!other.ok()) return link.fail_for_good(other.error());
    if (other->failure.empty() || !ours.ok()) return ours;
    return failure_of(*other);
  };
  Status agreed = attempt();
  if (!agreed.ok()) link.use(make_tcp_carrier());
  return agreed;
}

}  // namespace

Status request_ucx(Link& link, const UcxSource& source) {
  Result<std::unique_ptr<UcxCarrier>> carrier = carrier_for(link, source);
  if (!carrier.ok()) {
    TIFFIN_TRY(link.send(UcxOutcome{carrier.error().message}));
    return carrier.error();
  }
  // A test that fails must leave the call enough time to go on over TCP.
  const auto time = std::clamp(std::chrono::ceil<std::chrono::milliseconds>(link.time_left() / 2),
                               std::chrono::milliseconds(0), kLongestTest);
  UseUcx ours = (*carrier)->introduction();
  ours.test_ms = static_cast<std::uint32_t>(time.count());
  TIFFIN_LET(theirs, link.ask(ours));
  return test_and_agree(link, std::move(*carrier), theirs, time);
}

Status answer_about_ucx(Link& link, const UcxSource& source, const Letter& letter) {
  if (const Result<UcxOutcome> outcome = open_reply<UcxOutcome>(letter, link.peer()); outcome.ok())
    return failure_of(*outcome);
  const Result<UseUcx> theirs = open_reply<UseUcx>(letter, link.peer());
  if (!theirs.ok()) return link.fail_for_good(theirs.error());
  Result<std::unique_ptr<UcxCarrier>> carrier = carrier_for(link, source);
  if (!carrier.ok()) {
    TIFFIN_TRY(link.send(wire::Refusal{carrier.error().code, carrier.error().message}));
    return carrier.error();
  }
  TIFFIN_TRY(link.send((*carrier)->introduction()));
  return test_and_agree(link, std::move(*carrier), *theirs,
                        std::min(std::chrono::milliseconds(theirs->test_ms), kLongestTest));
}

}  // namespace tiffin::net
