// Runs all checks in order, and implements those of the socket, the ports and etcd.
#include "apps/doctor/doctor.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <limits>

#include "apps/doctor/checks.h"
#include "protocol/transport/endpoint.h"
#include "protocol/wire/socket.h"
#include "server/node/network.h"
#include "tiffin/client.h"
#include "util/shared_memory.h"

namespace tiffin::doctor {
namespace {

Result<RunningNode> query_running_node(const std::string& socket) {
  TIFFIN_LET(client, Client::connect(socket));
  TIFFIN_LET(stats, client.stats());
  return RunningNode{std::get<std::uint64_t>(stats["pid"]),
                     std::get<std::uint64_t>(stats["memory_prefaulted_bytes"])};
}

Finding check_socket(CheckContext& context) {
  const std::string& path = context.options.socket_path;
  const auto failure = [](const Error& error, const char* remedy) {
    return make_finding("socket", Level::kFailure, error, remedy);
  };
  const std::string shown = printable(path);
  const auto address = wire::SocketAddress::parse(path);
  if (!address.ok()) return failure(address.error(), "choose another path");
  if (path.starts_with(transport::kScheme))
    return failure(invalid("'{}' is a client's address", shown), "give a path");
  if (wire::connect_to(path, /*trust_any_user=*/true).ok()) {
    const Result<RunningNode> node = query_running_node(path);
    if (!node.ok()) return failure(node.error(), "stop what listens there, or choose another path");
    context.running_node = *node;
    return {"socket", Level::kOk,
            fmt::format("a node (pid {}) serves '{}', so the rest is checked for its restart",
                        node->pid, shown)};
  }
  if (!address->is_abstract()) {
    struct stat found{};
    if (::lstat(path.c_str(), &found) == 0 && !S_ISSOCK(found.st_mode))
      return failure(invalid("'{}' is not a socket", shown), "remove it, or choose another path");
    const std::string folder = std::filesystem::path(path).parent_path() / ".";
    if (::access(folder.c_str(), W_OK | X_OK) != 0) {
      return failure(errno_error(fmt::format("create '{}'", shown)),
                     "put the socket in a folder that exists and that you can write to");
    }
  }
  return {"socket", Level::kOk, fmt::format("'{}' is free", shown)};
}

// Runs the node's network setup without etcd. It binds the port but does not listen on it.
Result<std::string> try_network(const CheckContext& context) {
  NetworkOptions network = context.options.network;
  if (network.is_pooled() && network.listen.empty()) network.listen = "127.0.0.1:0";
  network.etcd = {};
  if (context.running_node && !network.listen.empty()) {
    TIFFIN_LET(endpoint, transport::Endpoint::parse(network.listen));
    network.listen = transport::Endpoint{endpoint.host, 0}.text();
  }
  TIFFIN_LET(arena, SharedMemory::create("tiffin-doctor", kHugePageBytes, Access::kRead));
  TIFFIN_TRY(node::Network::prepare(network, {arena.mapping.data(), arena.mapping.size()}));
  return context.options.network.listen;
}

void add_port_finding(const char* check, const Result<std::string>& address, Findings& findings) {
  if (!address.ok()) {
    findings.push_back(make_finding(check, Level::kFailure, address.error()));
  } else if (!address->empty()) {
    findings.push_back({check, Level::kOk, "the node can listen on " + printable(*address)});
  }
}

Result<std::size_t> count_members(NetworkOptions network, const std::string& url) {
  network.etcd.urls = {url};
  TIFFIN_LET(store, membership::make_etcd_membership_store(network.etcd, network.cluster));
  TIFFIN_LET(snapshot, store->read());
  // A full etcd or a read-only role fails only on writes, so attempt one. It is conditional on a
  // revision that no node record has, so nothing is ever written.
  const membership::NodeRecord unmatched_record{.revision =
                                                    std::numeric_limits<std::int64_t>::max()};
  TIFFIN_TRY(store->update_record("doctor", unmatched_record, false));
  return snapshot.members.size();
}

// Checks each URL separately, because a node's failover would hide a dead one.
void check_etcd(const NetworkOptions& network, Findings& findings) {
  if (!network.is_pooled())
    return findings.push_back({"etcd", Level::kOk, "none is given, so the node runs standalone"});
  std::vector<Error> errors;
  for (const std::string& url : network.etcd.urls) {
    const Result<std::size_t> members = count_members(network, url);
    if (!members.ok()) {
      errors.push_back(members.error());
      continue;
    }
    findings.push_back({"etcd", Level::kOk,
                        fmt::format("{} answers; members of the cluster '{}': {}", printable(url),
                                    network.cluster, *members)});
  }
  for (const Error& error : errors) {
    const bool fatal =
        errors.size() == network.etcd.urls.size() || error.code == Code::kInvalidArgument;
    findings.push_back(make_finding("etcd", fatal ? Level::kFailure : Level::kWarning, error));
  }
}

}  // namespace

Finding make_finding(std::string check, Level level, const Error& error, std::string remedy) {
  const std::size_t split = error.message.rfind("; ");
  if (split != std::string::npos) remedy = error.message.substr(split + 2);
  return {std::move(check), level, error.message.substr(0, split), std::move(remedy)};
}

Findings run_checks(const NodeOptions& options, const HttpPorts& http_ports) {
  CheckContext context{options, std::nullopt};
  Findings findings{check_socket(context)};
  findings.insert(findings.end(), {check_memory(context), check_huge_pages(), check_numa(context),
                                   check_io_uring(options)});
  check_disks(context, findings);
  findings.push_back(check_cuda());
  add_port_finding("network", try_network(context), findings);
  // A running node has the port, so ignore a failure to bind. Invalid flags are detected earlier.
  for (const auto& [check, url] : http_ports) {
    if (url.ok() || !context.running_node || url.error().code == Code::kInvalidArgument)
      add_port_finding(check.c_str(), url, findings);
  }
  check_etcd(options.network, findings);
  if (!options.object_store.url.empty())
    findings.push_back(check_object_store(options.object_store));
  return findings;
}

}  // namespace tiffin::doctor
