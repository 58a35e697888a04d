#include "server/node/network.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <thread>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/links.h"
#include "protocol/transport/secret.h"

namespace tiffin::node {
namespace {

constexpr std::chrono::seconds kShortestLiveness{2};  // The shortest lease that etcd grants.
constexpr std::chrono::seconds kLongestLiveness{600};
constexpr std::chrono::seconds kRosterPatience{5};
constexpr std::size_t kMaxHostBytes = 253;

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

Status check(const NetworkOptions& options) {
  if (options.liveness < kShortestLiveness || options.liveness > kLongestLiveness) {
    return invalid("the liveness is {} s; give {} to {}", options.liveness.count(),
                   kShortestLiveness.count(), kLongestLiveness.count());
  }
  if (options.host.size() > kMaxHostBytes || printable(options.host) != options.host) {
    return invalid("'{}' cannot name a host; give up to {} bytes of text", printable(options.host),
                   kMaxHostBytes);
  }
  if (options.tls && options.plaintext)
    return invalid("--tls turns encryption on and --plaintext off; give one of the two");
  if (options.tls && options.transport == Transport::kUcx) {
    return invalid("UCX would bypass TLS and send values unencrypted; give one of the two");
  }
  const bool has_use_for_port =
      options.tls || options.transport == Transport::kUcx || !options.advertise.empty();
  if (has_use_for_port && options.listen.empty() && !options.is_pooled()) {
    return invalid("TLS, UCX and --advertise apply to the network; give --listen");
  }
  return {};
}

// The token is empty only if the operator has turned authentication off.
Result<std::string> choose_token(const NetworkOptions& options, const net::Endpoint& endpoint,
                                 bool is_loopback) {
  if (!options.token.empty()) return options.token;
  if (is_loopback) {
    TIFFIN_LET(path, net::default_token_path(net::kNodeTokenName));
    return net::read_or_create_token(path);
  }
  if (options.tls) return invalid("TLS takes its key from the token; give --token-file");
  if (options.insecure) return "";
  return invalid(
      "whoever reaches {} could read and change all that is stored; give --token-file, or "
      "--insecure",
      endpoint.text());
}

Result<net::Terms> choose_terms(const NetworkOptions& options, const net::Endpoint& endpoint,
                                bool is_loopback) {
  TIFFIN_LET(token, choose_token(options, endpoint, is_loopback));
  TIFFIN_LET(secret, net::secret_of(token));
  net::Terms terms{.secret = secret,
                   .tls = options.tls,
                   .plaintext = options.plaintext || secret.empty(),
                   .insecure = secret.empty()};
  if (options.transport == Transport::kUcx && !terms.plaintext) {
    return invalid(
        "UCX neither encrypts nor authenticates, so whoever reaches it could read and change the "
        "node's memory; on a network that you trust, add --plaintext");
  }
  return terms;
}

// Checks that the members accept this node's connection options. A member that the others cannot
// connect to would block their writes.
Status check_welcome(const roster::Snapshot& snapshot, const net::Terms& terms) {
  constexpr std::size_t kMostAsked = 3;
  net::Links links(terms);
  for (std::size_t at = 0; at < std::min(snapshot.members.size(), kMostAsked); ++at) {
    const std::string& address = snapshot.members[at].address;
    const auto link =
        links.dial(address, {.until = Clock::now() + std::chrono::milliseconds(500)}, false);
    if (link.ok()) break;
    if (links.health(address) == net::Health::kForeign)
      return invalid("cannot join the cluster: {}", link.error().message);
  }
  return {};
}

// This retries for a while, because etcd may be starting at the same time.
Result<std::unique_ptr<roster::Roster>> reach_roster(const NetworkOptions& options,
                                                     const net::Terms& terms) {
  TIFFIN_LET(roster, roster::make_etcd_roster(options.etcd, options.cluster));
  for (const Time give_up = Clock::now() + kRosterPatience;;) {
    const Result<roster::Snapshot> snapshot = roster->read();
    if (snapshot.ok()) {
      TIFFIN_TRY(check_welcome(*snapshot, terms));
      return std::move(roster);
    }
    if (Clock::now() > give_up || snapshot.error().code == Code::kInvalidArgument)
      return snapshot.error();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

Result<std::string> address_to_advertise(const NetworkOptions& options, net::Endpoint own,
                                         const net::IpAddress& bound) {
  if (bound.is_wildcard()) own.host = host_name();
  own.port = bound.port();
  if (options.advertise.empty()) return own.text();
  TIFFIN_LET(given, net::Endpoint::parse(options.advertise));
  if (given.port == 0) given.port = own.port;
  return given.text();
}

}  // namespace

Result<Network> Network::prepare(const NetworkOptions& options, std::span<std::byte> arena) {
  TIFFIN_TRY(check(options));
  TIFFIN_TRY(net::secret_of(options.token));
  Network network{.identity = {.host = options.host.empty() ? host_name() : options.host,
                               .ucx = std::make_shared<net::UcxMonitor>()}};
  if (options.listen.empty() && !options.is_pooled()) return network;

  TIFFIN_LET(endpoint,
             net::Endpoint::parse(options.listen.empty() ? "127.0.0.1:0" : options.listen));
  TIFFIN_LET(candidates, net::resolve(endpoint));
  TIFFIN_LET(terms, choose_terms(options, endpoint, candidates[0].is_loopback()));
  TIFFIN_LET(socket, net::bind_to(candidates[0], endpoint));
  TIFFIN_LET(address, address_to_advertise(options, endpoint, net::address_of(socket)));
  network.identity.address = address;
  network.identity.secret = terms.secret;
  network.identity.tls = terms.tls;
  network.identity.plaintext = terms.plaintext;
  network.terms = terms;
  if (options.transport == Transport::kUcx) {
    TIFFIN_LET(ucx, net::open_ucx(arena, candidates[0]));
    network.terms.ucx = [ucx](const net::IpAddress& /*local*/) { return ucx; };
    network.terms.ucx_monitor = network.identity.ucx;
  }
  network.acceptor = std::make_unique<net::Acceptor>(std::move(socket), network.terms);
  if (options.is_pooled()) {
    TIFFIN_LET(roster, reach_roster(options, terms));
    network.roster = std::move(roster);
  }
  return network;
}

}  // namespace tiffin::node
