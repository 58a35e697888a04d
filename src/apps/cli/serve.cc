// Implements `tiffin serve`, and `tiffin doctor`, which takes the same flags.
#include <fcntl.h>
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
#include "apps/cli/logging.h"
#include "apps/cli/metrics_port.h"
#include "apps/cli/object_store_flags.h"
#include "apps/cli/settings.h"
#include "apps/cli/user_nodes.h"
#include "protocol/transport/secret.h"
#include "protocol/wire/socket.h"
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
  std::string disk_admission = "adaptive";
  bool disk_compression = false;
  std::string disk_min_speed = "64MiB";
  NetworkOptions network;
  std::optional<std::string> token_file;
  std::optional<std::string> etcd_password_file;
  std::string transport = "tcp";
  std::string force_join;
  unsigned liveness_seconds = static_cast<unsigned>(network.liveness.count());
  std::string metrics;
  std::string log_level = "info";
  std::string log_format = "text";
  std::shared_ptr<const std::vector<std::string>> warnings;  // From reading the environment.
  CacheFlags cache;
  ObjectStoreFlags object_store;
  HttpFlags http;
};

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
  TIFFIN_LET(token,
             flags.token_file ? transport::read_token_file(*flags.token_file) : std::string());
  network.token = token;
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

// Ignores write errors, so that a closed pipe does not end the node.
void print_line(std::FILE* stream, std::string_view text) {
  std::fputs(fmt::format("tiffin: {}\n", text).c_str(), stream);
  std::fflush(stream);
}

// If a standard descriptor were left closed, a file of the node would get its number, and the log
// would be written into that file.
void open_missing_standard_descriptors() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(descriptor, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

LogLevel min_log_level(const ServeFlags& flags) {
  if (flags.log_level == "debug") return LogLevel::kDebug;
  if (flags.log_level == "info") return LogLevel::kInfo;
  return flags.log_level == "warning" ? LogLevel::kWarning : LogLevel::kError;
}

// The node needs two descriptors for each client.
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
  TIFFIN_TRY(flags.object_store.apply_to(options));
  return options;
}

Status serve(const ServeFlags& flags) {
  open_missing_standard_descriptors();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  const LogFormat format = flags.log_format == "json" ? LogFormat::kJson : LogFormat::kText;
  const LogSink sink(min_log_level(flags), make_stderr_log_handler(format));
  for (const std::string& warning : *flags.warnings) log_warning("{}", warning);
  TIFFIN_LET(options, parse_node_options(flags));
  TIFFIN_TRY(flags.http.add_default_disk(options));
  raise_descriptor_limit();
  sigset_t stop_signals;
  ::sigemptyset(&stop_signals);
  ::sigaddset(&stop_signals, SIGTERM);
  ::sigaddset(&stop_signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  TIFFIN_LET(http_server, flags.http.bind(options.network));
  TIFFIN_LET(metrics_server, bind_metrics_port(flags.metrics));
  TIFFIN_LET(node, Node::start(options));
  const NodeLink link(node.address());
  std::string addresses = printable(node.address());
  if (!node.network_address().empty()) addresses += " and " + node.network_address();
  if (http_server) {
    TIFFIN_TRY(flags.http.start(*http_server, node, options));
    addresses += " and " + http_server->url();
  }
  if (metrics_server) {
    TIFFIN_TRY(serve_metrics(*metrics_server, node));
    log_info("metrics are at {}/metrics", metrics_server->url());
  }
  log_info("Tiffin {} (pid {}) serves {}", TIFFIN_VERSION, ::getpid(), addresses);
  print_line(stdout, fmt::format("ready on {} with {} of memory", addresses,
                                 format_size(options.memory_bytes)));
  if (http_server) print_line(stdout, "the page is at " + flags.http.page_url(*http_server));
  siginfo_t received{};
  while (::sigwaitinfo(&stop_signals, &received) < 0) {
  }
  log_info("stopping, on SIG{} from pid {}", ::sigabbrev_np(received.si_signo), received.si_pid);
  http_server.reset();
  metrics_server.reset();
  TIFFIN_TRY(node.stop());
  log_info("stopped");
  return {};
}

// Returns the address of the running node that the flags refer to, or an empty string.
std::string node_to_examine(const ServeFlags& flags, bool describes_node) {
  const Result<std::string> socket = !flags.socket.empty() ? flags.socket
                                     : describes_node      ? default_socket()
                                                           : find_user_node();
  if (!socket.ok()) return "";
  const bool is_remote = socket->starts_with("tcp://") && !describes_node;
  return is_remote || wire::connect_to(*socket, /*trust_any_user=*/true).ok() ? *socket : "";
}

// `describes_node` is false if the flags only say where a node is.
Status run_doctor(const ServeFlags& flags, bool describes_node, bool json) {
  // The log flags are accepted so that `serve`'s config works here, but they apply only to `serve`.
  const LogSink sink(LogLevel::kInfo,
                     [](LogLevel /*level*/, std::string_view text) { print_line(stderr, text); });
  for (const std::string& warning : *flags.warnings) log_warning("{}", warning);
  TIFFIN_LET(options, parse_node_options(flags));
  doctor::Findings findings;
  const std::string running = node_to_examine(flags, describes_node);
  if (!running.empty())
    findings =
        doctor::examine_node(Client::connect(running, {.token = options.network.token}), running);
  if (!running.empty() && !describes_node) {
    findings.push_back(doctor::check_cuda());
    return print_findings(findings, json);
  }
  TIFFIN_TRY(flags.http.add_default_disk(options));
  const auto url_of =
      [](const Result<std::unique_ptr<http::Server>>& server) -> Result<std::string> {
    TIFFIN_TRY(server);
    return *server ? (*server)->url() : std::string();
  };
  doctor::HttpPorts ports;
  ports["http"] = url_of(flags.http.bind(options.network));
  ports["metrics"] = url_of(bind_metrics_port(flags.metrics));
  std::ranges::move(doctor::run_checks(options, ports), std::back_inserter(findings));
  return print_findings(findings, json);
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
      "File with the token that they must present (default on loopback: the user's own)");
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

// A flag's type name determines how the config gives its value. See settings.h.
std::shared_ptr<ServeFlags> add_serve_flags(CLI::App& command) {
  auto flags = std::make_shared<ServeFlags>();
  flags->warnings = add_settings(command);
  command
      .add_option("--socket", flags->socket,
                  "Unix socket for local clients (default: this user's own)")
      ->type_name("PATH");
  command.add_option("--memory", flags->memory, "Memory for values, such as 4GiB")
      ->type_name("SIZE")
      ->capture_default_str();
  command
      .add_option("--socket-mode", flags->socket_mode,
                  "Socket permissions; whoever can connect can read and change all data")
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

}  // namespace

void add_serve(CLI::App& app, Status& status) {
  CLI::App& command = *app.add_subcommand("serve", "Run a node until SIGTERM or SIGINT");
  command.callback([flags = add_serve_flags(command), &status] { status = serve(*flags); });
}

void add_doctor(CLI::App& app, Status& status) {
  CLI::App& command = *app.add_subcommand(
      "doctor",
      "Examine the running node, or check whether this host can run `serve` with these flags");
  const CLI::Option* const json =
      command.add_flag("--json")->description("Print JSON")->configurable(false);
  command.callback([flags = add_serve_flags(command), json, &command, &status] {
    std::set<std::string> given = given_settings(command);
    for (const char* const name : {"socket", "token-file", "log-level", "log-format"})
      given.erase(name);
    status = run_doctor(*flags, !given.empty(), json->as<bool>());
  });
}

void print_fatal_error(const CLI::App& app, std::string_view message) {
  // Parsing may have failed before the flag's variable was assigned, so use its raw values.
  const CLI::results_t& formats =
      app.get_subcommand("serve")->get_option("--log-format")->results();
  if (!formats.empty() && formats.back() == "json") {
    make_stderr_log_handler(LogFormat::kJson)(LogLevel::kError, message);
  } else {
    print_line(stderr, message);
  }
}

}  // namespace tiffin::cli
