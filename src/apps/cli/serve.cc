// Implements `tiffin serve`, and `tiffin doctor`, which takes the same flags.
#include <fcntl.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <memory>
#include <optional>

#include "apps/cli/commands.h"
#include "apps/cli/findings.h"
#include "apps/cli/logging.h"
#include "apps/cli/metrics_port.h"
#include "apps/cli/reloader.h"
#include "apps/cli/serve_flags.h"
#include "apps/cli/user_nodes.h"
#include "protocol/wire/socket.h"
#include "tiffin/node.h"
#include "util/errors.h"
#include "util/log.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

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

// Returns the signal that asks the node to stop.
siginfo_t reload_until_stopped(const sigset_t& signals, Reloader& reloader,
                               bool reloads_on_change) {
  constexpr timespec kPollInterval{.tv_sec = 1, .tv_nsec = 0};
  for (;;) {
    siginfo_t received{};
    const int number =
        ::sigtimedwait(&signals, &received, reloads_on_change ? &kPollInterval : nullptr);
    if (number == SIGHUP) {
      reloader.reload();
    } else if (number > 0) {
      return received;
    } else if (reloads_on_change) {
      reloader.reload_if_changed();
    }
  }
}

Status serve(const ServeFlags& flags, CLI::App& command, Arguments arguments) {
  open_missing_standard_descriptors();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  const LogFormat format = flags.log_format == "json" ? LogFormat::kJson : LogFormat::kText;
  const LogSink sink(min_log_level(flags), make_stderr_log_handler(format));
  for (const std::string& warning : flags.sources->warnings) log_warning("{}", warning);
  TIFFIN_LET(options, parse_node_options(flags));
  TIFFIN_TRY(flags.http.add_default_disk(options));
  raise_descriptor_limit();
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) ::sigaddset(&signals, number);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);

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
  Reloader reloader(node, arguments, flags, given_settings(command));
  const siginfo_t received = reload_until_stopped(signals, reloader, flags.reloads_on_change);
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
  for (const std::string& warning : flags.sources->warnings) log_warning("{}", warning);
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

}  // namespace

void add_serve(CLI::App& app, Arguments arguments, Status& status) {
  CLI::App& command = *app.add_subcommand("serve", "Run a node until SIGTERM or SIGINT");
  command.callback([flags = add_serve_flags(command), &command, arguments, &status] {
    status = serve(*flags, command, arguments);
  });
}

void add_doctor(CLI::App& app, Status& status) {
  CLI::App& command = *app.add_subcommand(
      "doctor",
      "Examine the running node, or check whether this host can run `serve` with these flags");
  const CLI::Option* const json =
      command.add_flag("--json")->description("Print JSON")->configurable(false);
  command.callback([flags = add_serve_flags(command), json, &command, &status] {
    Settings given = given_settings(command);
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
