#include "apps/cli/serve_flags.h"

#include <charconv>

#include "apps/cli/tenants_file.h"
#include "apps/cli/user_nodes.h"
#include "protocol/transport/secret.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

// Reads a size flag that is given either once for all disks or once for each disk.
Result<std::uint64_t> size_for_disk(const std::vector<std::string>& values, std::string_view flag,
                                    std::size_t disk, std::size_t disks) {
  if (values.size() != 1 && values.size() != disks) {
    return invalid("give {} once for all disks, or once for each --disk", flag);
  }
  return parse_size(values[values.size() == 1 ? 0 : disk]);
}

Result<std::vector<DiskOptions>> parse_disks(const ServeFlags& flags) {
  const std::size_t count = flags.disks.size();
  if (count == 0 && !(flags.disk_sizes.empty() && flags.disk_write_budgets.empty())) {
    return invalid("a disk's size or budget is given, but no --disk; give its folder");
  }
  TIFFIN_LET(io, parse_disk_io(flags.disk_io));
  std::vector<DiskOptions> disks;
  for (const std::string& folder : flags.disks) {
    TIFFIN_LET(size, size_for_disk(flags.disk_sizes, "--disk-size", disks.size(), count));
    DiskOptions disk{.folder = folder, .size_bytes = size, .io = io};
    if (!flags.disk_write_budgets.empty()) {
      TIFFIN_LET(budget, size_for_disk(flags.disk_write_budgets, "--disk-write-budget",
                                       disks.size(), count));
      disk.write_budget_bytes = budget;
    }
    disks.push_back(std::move(disk));
  }
  return disks;
}

Result<NetworkOptions> parse_network(const ServeFlags& flags) {
  NetworkOptions network = flags.network;
  if (flags.token_file) {
    TIFFIN_LET(tokens, transport::read_tokens(*flags.token_file));
    network.token = tokens[0];
    network.other_tokens.assign(tokens.begin() + 1, tokens.end());
  }
  if (flags.etcd_password_file) {
    const Result<std::string> password = transport::read_token_file(*flags.etcd_password_file);
    if (!password.ok()) {
      return invalid("cannot read a password from '{}'; give a file that has it as its only line",
                     printable(*flags.etcd_password_file));
    }
    network.etcd.password = *password;
  }
  network.etcd.allow_plaintext |= network.insecure;
  network.transport = flags.transport == "ucx" ? Transport::kUcx : Transport::kTcp;
  if (!flags.force_join.empty())
    network.force_join = flags.force_join == "keep" ? ForceJoin::kKeep : ForceJoin::kHide;
  network.liveness = std::chrono::seconds(flags.liveness_seconds);
  return network;
}

Result<unsigned> parse_mode(const std::string& text) {
  unsigned mode = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, mode, 8);
  if (parsed.ec != std::errc() || parsed.ptr != end || mode > 0777) {
    return invalid("--socket-mode '{}' is not a mode; write it in octal, such as 660",
                   printable(text));
  }
  return mode;
}

void add_network_flags(CLI::App& command, ServeFlags& flags) {
  NetworkOptions& network = flags.network;
  CLI::Option_group& group = *command.add_option_group("Network");
  const auto add = [&](const char* name, auto& value, const char* type, const char* help) {
    return group.add_option(name, value, help)->type_name(type)->check(reject_empty);
  };
  add("--listen", network.listen, "HOST:PORT", "Address for other nodes and remote clients");
  add("--advertise", network.advertise, "HOST:PORT",
      "Address that they should connect to (default: --listen)");
  add("--token-file", flags.token_file, "FILE",
      "File with the tokens that they may present (default on loopback: the user's own)");
  add("--tenants", flags.tenants_file, "FILE", "TOML file with each tenant's tokens and limits");
  group.add_flag("--insecure", network.insecure,
                 "Allow unauthenticated or unencrypted connections beyond loopback");
  group.add_flag("--tls", network.tls, "Encrypt on loopback too, not only beyond it");
  group.add_flag("--plaintext", network.plaintext,
                 "Check the token but do not encrypt; for UCX, on a trusted network");
  group.add_option("--transport", flags.transport, "Transport for values")
      ->check(CLI::IsMember({"tcp", "ucx"}))
      ->capture_default_str();
  CLI::Option* const etcd = add("--etcd", network.etcd.urls, "URL[,URL]",
                                "Join the cluster whose membership is in this etcd")
                                ->delimiter(',');
  add("--etcd-ca", network.etcd.ca_file, "FILE", "CA certificate to verify etcd with")->needs(etcd);
  add("--etcd-cert", network.etcd.cert_file, "FILE", "Client certificate to present to etcd")
      ->needs(etcd);
  add("--etcd-key", network.etcd.key_file, "FILE", "Private key of that certificate")->needs(etcd);
  add("--etcd-user", network.etcd.user, "NAME", "Log in to etcd as this user")->needs(etcd);
  add("--etcd-password-file", flags.etcd_password_file, "FILE", "File with that user's password")
      ->needs(etcd);
  group.add_flag("--etcd-plaintext", network.etcd.allow_plaintext,
                 "Allow an http:// etcd beyond loopback");
  add("--cluster", network.cluster, "NAME", "Cluster name, so that clusters can share an etcd")
      ->needs(etcd)
      ->capture_default_str();
  group
      .add_option("--force-join", flags.force_join,
                  "Join with disks that the cluster has no record of, and hide or keep their data")
      ->check(CLI::IsMember({"hide", "keep"}))
      ->needs(etcd);
  add("--host-name", network.host, "NAME",
      "Replicas go to nodes with different host names (default: this host's)");
  add("--liveness", flags.liveness_seconds, "SECONDS",
      "Remove a node from the membership after it has been unreachable for this long")
      ->needs(etcd)
      ->capture_default_str();
}

void add_disk_flags(CLI::App& command, ServeFlags& flags) {
  command.add_option("--disk", flags.disks, "Folder for the disk tier; repeat for each drive")
      ->type_name("DIR");
  command
      .add_option("--disk-size", flags.disk_sizes,
                  "Space to use, such as 100GiB; give it once, or once for each --disk")
      ->type_name("SIZE");
  command
      .add_option("--disk-write-budget", flags.disk_write_budgets,
                  "Maximum bytes written to each drive per day (default: no limit)")
      ->type_name("SIZE");
  command.add_option("--disk-io", flags.disk_io, "I/O method: auto, threads or buffered")
      ->capture_default_str();
  command
      .add_option("--disk-admission", flags.disk_admission,
                  "KV blocks to write to a full disk or bucket: adaptive or all")
      ->capture_default_str();
  command.add_flag("--disk-compression", flags.disk_compression,
                   "Compress values losslessly on disk, at the cost of CPU time");
  command
      .add_option("--disk-min-speed", flags.disk_min_speed,
                  "Bytes per second below which unpinned puts do not wait for the drives")
      ->type_name("SIZE")
      ->capture_default_str();
}

}  // namespace

// A flag's type name determines how the config gives its value. See settings.h.
std::shared_ptr<ServeFlags> add_serve_flags(CLI::App& command) {
  auto flags = std::make_shared<ServeFlags>();
  flags->sources = add_settings(command);
  command.add_flag("--reload-on-change", flags->reloads_on_change,
                   "Reload when the config, tokens or tenants change, as on SIGHUP");
  command
      .add_option("--socket", flags->socket,
                  "Unix socket for local clients (default: this user's own)")
      ->type_name("PATH");
  command.add_option("--memory", flags->memory, "Memory for values, such as 4GiB")
      ->type_name("SIZE")
      ->capture_default_str();
  command
      .add_option("--socket-mode", flags->socket_mode,
                  "Socket permissions; without --tenants, whoever can connect has all data")
      ->type_name("OCTAL")
      ->capture_default_str();
  command
      .add_option("--numa-node", flags->numa_node,
                  "Allocate all of --memory on this NUMA node (default: spread over all)")
      ->type_name("N")
      ->check(reject_empty);
  command.add_option("--max-objects", flags->max_objects,
                     "Evict beyond this many objects (default: derived from --memory)");
  command.add_option(
      "--lookup-lease-ms", flags->lookup_lease_ms,
      "Protect a key from eviction and removal for this long after a lookup (default: 0)");
  add_disk_flags(command, *flags);
  command.add_option("--log-level", flags->log_level, "Lowest level of message to log")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}))
      ->capture_default_str();
  command.add_option("--log-format", flags->log_format, "Format of the log on standard error")
      ->check(CLI::IsMember({"text", "json"}))
      ->capture_default_str();
  command
      .add_option(
          "--metrics", flags->metrics,
          "Address of a read-only HTTP port, without a token, for metrics and health probes")
      ->type_name("HOST:PORT")
      ->check(reject_empty);
  flags->cache.add_to(command);
  flags->object_store.add_to(command);
  add_network_flags(command, *flags);
  flags->http.add_to(command);
  return flags;
}

Result<NodeOptions> parse_node_options(const ServeFlags& flags) {
  TIFFIN_LET(memory, parse_size(flags.memory));
  TIFFIN_LET(mode, parse_mode(flags.socket_mode));
  TIFFIN_LET(disks, parse_disks(flags));
  TIFFIN_LET(admission, parse_disk_admission(flags.disk_admission));
  TIFFIN_LET(min_speed, parse_size(flags.disk_min_speed));
  TIFFIN_LET(network, parse_network(flags));
  TIFFIN_LET(socket, flags.socket.empty() ? default_socket() : flags.socket);
  NodeOptions options{.memory_bytes = memory,
                      .disks = disks,
                      .socket_path = socket,
                      .socket_mode = mode,
                      .max_objects = flags.max_objects,
                      .lookup_lease = std::chrono::milliseconds(flags.lookup_lease_ms),
                      .disk_admission = admission,
                      .disk_compression = flags.disk_compression,
                      .disk_min_speed = min_speed,
                      .numa_node = flags.numa_node,
                      .network = network};
  TIFFIN_TRY(flags.cache.apply_to(options));
  if (flags.tenants_file) TIFFIN_TRY(read_tenants_file(*flags.tenants_file, options));
  TIFFIN_TRY(flags.object_store.apply_to(options));
  return options;
}

}  // namespace tiffin::cli
