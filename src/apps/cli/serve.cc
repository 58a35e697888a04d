// `tiffin serve`, and `tiffin doctor`, which takes the same flags.
#include <sys/resource.h>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <memory>
#include <optional>

#include "apps/cli/cache_flags.h"
#include "apps/cli/commands.h"
#include "apps/cli/findings.h"
#include "apps/cli/http_flags.h"
#include "apps/cli/settings.h"
#include "protocol/transport/secret.h"
#include "tiffin/node.h"
#include "util/errors.h"
#include "util/log.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

struct ServeFlags {
  std::string socket;
  std::string memory = "1GiB";
  std::string socket_mode = "600";
  std::optional<unsigned> numa_node;
  std::uint64_t max_objects = 0;
  std::uint32_t lookup_lease_ms = 0;
  std::vector<std::string> disks;
  std::vector<std::string> disk_sizes;
  std::vector<std::string> disk_write_budgets;
  std::string disk_io = "auto";
  NetworkOptions network;
  std::optional<std::string> token_file;
  std::optional<std::string> etcd_password_file;
  std::string transport = "tcp";
  std::string force_join;
  unsigned liveness_seconds = static_cast<unsigned>(network.liveness.count());
  CacheFlags cache;
  HttpFlags http;
};

// A flag that is given once for all disks, or once for each.
Result<std::uint64_t> size_for_disk(const std::vector<std::string>& given, std::string_view flag,
                                    std::size_t disk, std::size_t disks) {
  if (given.size() != 1 && given.size() != disks) {
    return invalid("give {} once for all disks, or once for each --disk", flag);
  }
  return parse_size(given[given.size() == 1 ? 0 : disk]);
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
  TIFFIN_LET(token, flags.token_file ? net::read_token_file(*flags.token_file) : std::string());
  network.token = token;
  if (flags.etcd_password_file) {
    const Result<std::string> password = net::read_token_file(*flags.etcd_password_file);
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

// A closed or full pipe must not end the node, so failures to print are ignored.
void print_line(std::FILE* stream, std::string_view text) {
  std::fputs(fmt::format("tiffin: {}\n", text).c_str(), stream);
  std::fflush(stream);
}

// Each client takes two descriptors.
void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

Result<NodeOptions> parse_node_options(const ServeFlags& flags) {
  TIFFIN_LET(memory, parse_size(flags.memory));
  TIFFIN_LET(mode, parse_mode(flags.socket_mode));
  TIFFIN_LET(disks, parse_disks(flags));
  TIFFIN_LET(network, parse_network(flags));
  NodeOptions options{.memory_bytes = memory,
                      .disks = disks,
                      .socket_path = flags.socket,
                      .socket_mode = mode,
                      .max_objects = flags.max_objects,
                      .lookup_lease = std::chrono::milliseconds(flags.lookup_lease_ms),
                      .numa_node = flags.numa_node,
                      .network = network};
  TIFFIN_TRY(flags.cache.apply_to(options));
  return options;
}

Status serve(const ServeFlags& flags) {
  const LogSink sink(LogLevel::kInfo,
                     [](LogLevel /*level*/, std::string_view text) { print_line(stderr, text); });
  if (flags.socket.empty()) {
    return invalid("a socket is required; give --socket PATH, TIFFIN_SOCKET or the config's key");
  }
  TIFFIN_LET(options, parse_node_options(flags));
  TIFFIN_TRY(flags.http.add_default_disk(options));
  raise_descriptor_limit();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  sigset_t stop_signals;
  ::sigemptyset(&stop_signals);
  ::sigaddset(&stop_signals, SIGTERM);
  ::sigaddset(&stop_signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  TIFFIN_LET(http_server, flags.http.bind(options.network));
  TIFFIN_LET(node, Node::start(options));
  std::string addresses = printable(node.address());
  if (!node.network_address().empty()) addresses += " and " + node.network_address();
  if (http_server) {
    TIFFIN_TRY(flags.http.start(*http_server, node, options));
    addresses += " and " + http_server->url();
  }
  print_line(stdout, fmt::format("ready on {} with {} of memory", addresses,
                                 format_size(options.memory_bytes)));
  if (http_server) print_line(stdout, "the page is at " + flags.http.page_address(*http_server));
  int received = 0;
  ::sigwait(&stop_signals, &received);
  http_server.reset();
  return node.stop();
}

Status run_doctor(const ServeFlags& flags, bool json) {
  TIFFIN_LET(options, parse_node_options(flags));
  TIFFIN_TRY(flags.http.add_default_disk(options));
  const auto try_http = [&]() -> Result<std::string> {
    TIFFIN_LET(server, flags.http.bind(options.network));
    return server ? server->url() : std::string();
  };
  return print_findings(doctor::examine(options, try_http), json);
}

void add_network_flags(CLI::App& command, ServeFlags& flags) {
  NetworkOptions& network = flags.network;
  CLI::Option_group& group = *command.add_option_group("Network");
  const auto text = [&](const char* name, auto& value, const char* type, const char* help) {
    return group.add_option(name, value, help)->type_name(type)->check(refuse_empty);
  };
  text("--listen", network.listen, "HOST:PORT", "Where other nodes and remote clients connect");
  text("--advertise", network.advertise, "HOST:PORT", "What they dial (default: --listen)");
  text("--token-file", flags.token_file, "FILE",
       "Has the secret that callers must know (default on loopback: the user's own)");
  group.add_flag("--insecure", network.insecure,
                 "Allow no token, or one in clear, beyond loopback");
  group.add_flag("--tls", network.tls, "Encrypt on loopback too, not only beyond it");
  group.add_flag("--plaintext", network.plaintext,
                 "Check the token but do not encrypt; for UCX, on a trusted network");
  group.add_option("--transport", flags.transport, "What carries the values")
      ->check(CLI::IsMember({"tcp", "ucx"}))
      ->capture_default_str();
  CLI::Option* const etcd =
      text("--etcd", network.etcd.urls, "URL[,URL]", "Join the cluster that this etcd lists")
          ->delimiter(',');
  text("--etcd-ca", network.etcd.ca_file, "FILE", "Who signed etcd's certificate")->needs(etcd);
  text("--etcd-cert", network.etcd.cert_file, "FILE", "The certificate to show to etcd")
      ->needs(etcd);
  text("--etcd-key", network.etcd.key_file, "FILE", "Its key")->needs(etcd);
  text("--etcd-user", network.etcd.user, "NAME", "Logs in to etcd as this user")->needs(etcd);
  text("--etcd-password-file", flags.etcd_password_file, "FILE", "Has that user's password")
      ->needs(etcd);
  group.add_flag("--etcd-plaintext", network.etcd.allow_plaintext,
                 "Allow an http:// etcd beyond loopback");
  text("--cluster", network.cluster, "NAME", "Tells apart the clusters of one etcd")
      ->needs(etcd)
      ->capture_default_str();
  group
      .add_option("--force-join", flags.force_join,
                  "Join with disks that the cluster does not know, and hide or keep their data")
      ->check(CLI::IsMember({"hide", "keep"}))
      ->needs(etcd);
  text("--host-name", network.host, "NAME", "Replicas avoid sharing one (default: the host's)");
  text("--liveness", flags.liveness_seconds, "SECONDS",
       "A node that is silent for so long is expelled")
      ->needs(etcd)
      ->capture_default_str();
}

// The type names matter: see settings.h.
std::shared_ptr<ServeFlags> add_serve_flags(CLI::App& command) {
  auto flags = std::make_shared<ServeFlags>();
  add_settings(command);
  command.add_option("--socket", flags->socket, "Where clients connect")->type_name("PATH");
  command.add_option("--memory", flags->memory, "Memory for values, such as 4GiB")
      ->type_name("SIZE")
      ->capture_default_str();
  command
      .add_option("--socket-mode", flags->socket_mode, "Who may connect, and so read and spoil all")
      ->type_name("OCTAL")
      ->capture_default_str();
  command
      .add_option("--numa-node", flags->numa_node,
                  "Take all of --memory from this NUMA node, not from each")
      ->type_name("N")
      ->check(refuse_empty);
  command.add_option("--max-objects", flags->max_objects,
                     "Evict beyond this many objects (default: by the memory)");
  command.add_option("--lookup-lease-ms", flags->lookup_lease_ms,
                     "Protect each key for so long after it was looked up (default: 0)");
  command
      .add_option("--disk", flags->disks, "A folder to keep the cache in; repeat it for each drive")
      ->type_name("DIR");
  command.add_option("--disk-size", flags->disk_sizes, "Such as 100GiB; once, or for each --disk")
      ->type_name("SIZE");
  command
      .add_option("--disk-write-budget", flags->disk_write_budgets,
                  "The most to write to a drive in a day (default: no limit)")
      ->type_name("SIZE");
  command.add_option("--disk-io", flags->disk_io, "auto, threads or buffered")
      ->capture_default_str();
  flags->cache.add_to(command);
  add_network_flags(command, *flags);
  flags->http.add_to(command);
  return flags;
}

}  // namespace

void add_serve(CLI::App& app, Status& status) {
  CLI::App& command = *app.add_subcommand("serve", "Run a node until SIGTERM or SIGINT");
  command.callback([flags = add_serve_flags(command), &status] { status = serve(*flags); });
}

void add_doctor(CLI::App& app, Status& status) {
  CLI::App& command = *app.add_subcommand("doctor", "Check this host for what `serve` would run");
  const CLI::Option* const json =
      command.add_flag("--json")->description("As JSON")->configurable(false);
  command.callback([flags = add_serve_flags(command), json, &status] {
    status = run_doctor(*flags, json->as<bool>());
  });
}

}  // namespace tiffin::cli
