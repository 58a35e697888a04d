#include <sys/resource.h>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <memory>

#include "base/errors.h"
#include "base/sizes.h"
#include "cli/commands.h"
#include "tiffin/node.h"

namespace tiffin::cli {
namespace {

struct Flags {
  std::string socket;
  std::string memory = "1GiB";
  std::string socket_mode = "600";
  std::uint64_t max_objects = 0;
};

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

Status serve(const Flags& flags) {
  if (flags.socket.empty()) return invalid("--socket is empty; give a path");
  TIFFIN_LET(memory, parse_size(flags.memory));
  TIFFIN_LET(mode, parse_mode(flags.socket_mode));
  raise_descriptor_limit();
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t stop_signals;
  ::sigemptyset(&stop_signals);
  ::sigaddset(&stop_signals, SIGTERM);
  ::sigaddset(&stop_signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  TIFFIN_LET(node, Node::start({.memory_bytes = memory,
                                .socket_path = flags.socket,
                                .socket_mode = mode,
                                .max_objects = flags.max_objects,
                                .log = [](std::string_view text) { print_line(stderr, text); }}));
  print_line(stdout, fmt::format("ready on {} with {} of memory", printable(node.address()),
                                 format_size(memory)));
  int received = 0;
  ::sigwait(&stop_signals, &received);
  return {};
}

}  // namespace

void add_serve(CLI::App& app, Status& status) {
  auto flags = std::make_shared<Flags>();
  CLI::App& command = *app.add_subcommand("serve", "Run a node until SIGTERM or SIGINT");
  command.add_option("--socket", flags->socket, "Where clients connect")
      ->type_name("PATH")
      ->envname("TIFFIN_SOCKET")
      ->required();
  command.add_option("--memory", flags->memory, "Memory for values, such as 4GiB")
      ->type_name("SIZE")
      ->capture_default_str();
  command
      .add_option("--socket-mode", flags->socket_mode, "Who may connect, and so read and spoil all")
      ->type_name("OCTAL")
      ->capture_default_str();
  command.add_option("--max-objects", flags->max_objects,
                     "Evict beyond this many objects (default: by the memory)");
  command.callback([flags, &status] { status = serve(*flags); });
}

}  // namespace tiffin::cli
