#include "server/node/network.h"

#include <unistd.h>

#include <array>
#include <climits>

#include "protocol/transport/connection_pool.h"
#include "protocol/transport/endpoint.h"
#include "protocol/transport/secret.h"
#include "util/blocking.h"

namespace tiffin::node {
namespace {

constexpr std::chrono::seconds kMinLiveness{2};  // The shortest lease that etcd grants.
constexpr std::chrono::seconds kMaxLiveness{600};
constexpr std::chrono::seconds kEtcdTimeout{5};
constexpr std::size_t kMaxHostBytes = 253;

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "localhost";
}

bool listens(const NetworkOptions& options) {
  return !options.listen.empty() || options.is_pooled() || options.tenants;
}

Status check(const NetworkOptions& options) {
  if (options.liveness < kMinLiveness || options.liveness > kMaxLiveness) {
    return invalid("the liveness is {} s; give {} to {}", options.liveness.count(),
                   kMinLiveness.count(), kMaxLiveness.count());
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
  const bool needs_port =
      options.tls || options.transport == Transport::kUcx || !options.advertise.empty();
  if (needs_port && !listens(options)) {
    return invalid("TLS, UCX and --advertise apply to the network; give --listen");
  }
  return {};
}

// The token is empty only if the operator has turned authentication off.
Result<std::string> choose_token(const NetworkOptions& options, const transport::Endpoint& endpoint,
                                 bool is_loopback) {
  if (!options.token.empty()) return options.token;
  if (is_loopback) {
    TIFFIN_LET(path, transport::default_token_path(transport::kNodeTokenName));
    return transport::read_or_create_token(path);
  }
  if (options.tls) return invalid("TLS takes its key from the token; give --token-file");
  if (options.insecure) return "";
  return invalid(
      "whoever reaches {} could read and change all that is stored; give --token-file, or "
      "--insecure",
      endpoint.text());
}

Result<transport::ConnectionOptions> choose_connection_options(const NetworkOptions& options,
                                                               const std::string& secret) {
  transport::ConnectionOptions connection_options{.secret = secret,
                                                  .tls = options.tls,
                                                  .plaintext = options.plaintext || secret.empty(),
                                                  .insecure = secret.empty()};
  if (options.transport == Transport::kUcx && !connection_options.plaintext) {
    return invalid(
        "UCX neither encrypts nor authenticates, so whoever reaches it could read and change the "
        "node's memory; on a network that you trust, add --plaintext");
  }
  return connection_options;
}

// Checks that the members accept this node's connection options. A member that the others cannot
// connect to would block their writes.
Status check_members_accept(const membership::Snapshot& snapshot,
                            const transport::ConnectionOptions& connection_options) {
  constexpr std::size_t kMaxMembersTried = 3;
  transport::ConnectionPool connections(connection_options);
  for (std::size_t i = 0; i < std::min(snapshot.members.size(), kMaxMembersTried); ++i) {
    const std::string& address = snapshot.members[i].address;
    const auto connection = connections.dial(
        address, {.deadline = Clock::now() + std::chrono::milliseconds(500)}, false);
    if (connection.ok()) break;
    if (connections.health(address) == transport::Health::kIncompatible)
      return invalid("cannot join the cluster: {}", connection.error().message);
  }
  return {};
}

// This retries for a while, because etcd may be starting at the same time.
Result<std::shared_ptr<membership::MembershipStore>> connect_to_membership_store(
    const NetworkOptions& options, const transport::ConnectionOptions& connection_options) {
  std::shared_ptr<membership::MembershipStore> membership_store = options.membership_store;
  if (!membership_store) {
    TIFFIN_LET(etcd, membership::make_etcd_membership_store(options.etcd, options.cluster));
    membership_store = std::move(etcd);
  }
  for (const Time deadline = Clock::now() + kEtcdTimeout;;) {
    const Result<membership::Snapshot> snapshot = membership_store->read();
    if (snapshot.ok()) {
      TIFFIN_TRY(check_members_accept(*snapshot, connection_options));
      return membership_store;
    }
    if (Clock::now() > deadline || snapshot.error().code == Code::kInvalidArgument)
      return snapshot.error();
    sleep_for(std::chrono::milliseconds(100));
  }
}

Result<std::string> address_to_advertise(const NetworkOptions& options, transport::Endpoint own,
                                         const transport::IpAddress& bound) {
  if (bound.is_wildcard()) own.host = host_name();
  own.port = bound.port();
  if (options.advertise.empty()) return own.text();
  TIFFIN_LET(given, transport::Endpoint::parse(options.advertise));
  if (given.port == 0) given.port = own.port;
  return given.text();
}

}  // namespace

Result<Network> Network::prepare(const NetworkOptions& options, std::span<std::byte> arena) {
  TIFFIN_TRY(check(options));
  TIFFIN_TRY(transport::secret_of(options.token));
  Network network{.identity = {.host = options.host.empty() ? host_name() : options.host,
                               .has_tenants = options.tenants.has_value(),
                               .ucx = std::make_shared<transport::UcxMonitor>()}};
  if (!listens(options)) return network;

  TIFFIN_LET(endpoint,
             transport::Endpoint::parse(options.listen.empty() ? "127.0.0.1:0" : options.listen));
  TIFFIN_LET(candidates, transport::resolve(endpoint));
  network.endpoint = endpoint;
  network.is_loopback = candidates[0].is_loopback();
  TIFFIN_LET(token, choose_token(options, endpoint, network.is_loopback));
  TIFFIN_LET(credentials, Credentials::create(token, options));
  network.credentials = credentials;
  TIFFIN_LET(connection_options, choose_connection_options(options, credentials.secret));
  TIFFIN_LET(socket, transport::Network::current().bind(candidates[0], endpoint));
  TIFFIN_LET(address, address_to_advertise(options, endpoint, socket->address()));
  network.identity.address = address;
  network.identity.tls = connection_options.tls;
  network.identity.plaintext = connection_options.plaintext;
  network.connection_options = connection_options;
  if (options.transport == Transport::kUcx) {
    TIFFIN_LET(ucx, transport::open_ucx(arena, candidates[0]));
    network.connection_options.ucx = [ucx](const transport::IpAddress& /*local*/) { return ucx; };
    network.connection_options.ucx_monitor = network.identity.ucx;
  }
  network.acceptor =
      std::make_unique<transport::Acceptor>(std::move(socket), network.connection_options);
  network.acceptor->set_keyring(credentials.accepted);
  if (options.is_pooled()) {
    TIFFIN_LET(membership_store, connect_to_membership_store(options, connection_options));
    network.membership_store = std::move(membership_store);
  }
  return network;
}

Result<Credentials> Network::renewed_credentials(const NetworkOptions& options) const {
  if (options.tenants.has_value() != identity.has_tenants)
    return invalid("tenants cannot be turned on or off in a running node; restart it");
  if (!acceptor) return credentials;
  TIFFIN_LET(token, choose_token(options, endpoint, is_loopback));
  if (token.empty() != credentials.secret.empty())
    return invalid("the token cannot be turned on or off in a running node; restart it");
  return Credentials::create(token, options);
}

}  // namespace tiffin::node
