// Implements `tiffin stop`.
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <memory>

#include "apps/cli/commands.h"
#include "apps/cli/node_flags.h"
#include "protocol/wire/socket.h"
#include "util/blocking.h"
#include "util/stats.h"

namespace tiffin::cli {
namespace {

struct StopFlags {
  NodeFlags node;
  bool force = false;
  unsigned wait_seconds = 600;
};

Status check_keeps_pins(const NodeFlags& flags) {
  const Result<Client> client = flags.connect();
  const Result<Stats> stats = client.ok() ? client->stats() : client.error();
  if (!stats.ok()) return fail(Code::kUnavailable, "{}, or give --force", stats.error().message);
  const auto pins = get_stat<std::uint64_t>(*stats, "hard_pinned_objects");
  if (pins == 0 || get_stat<std::uint64_t>(*stats, "disk_capacity_bytes") > 0 ||
      get_stat<std::uint64_t>(*stats, "cluster_nodes") > 1)
    return {};
  return fail(Code::kUnavailable,
              "the node has {} hard-pinned objects, and neither a disk nor another node to keep "
              "them; remove them first, or give --force to lose them",
              pins);
}

// The kernel names the process, so this also works for a node of another protocol version.
Result<pid_t> find_process(const std::string& address) {
  TIFFIN_LET(socket, wire::connect_to(address));
  const pid_t pid = wire::peer_of(socket).pid;
  if (pid == 0) return invalid("the node runs in another container; stop that container");
  std::string program;
  std::getline(std::ifstream(fmt::format("/proc/{}/comm", pid)), program);
  if (program == "tiffin") return pid;
  return invalid("the node runs inside the program '{}' (pid {}); stop that program",
                 printable(program), pid);
}

Status stop(StopFlags& flags) {
  TIFFIN_LET(address, flags.node.find_address());
  if (address.find("://") != std::string::npos)
    return invalid("a node cannot be stopped over the network; run this command on its host");
  flags.node.address = address;
  TIFFIN_LET(pid, find_process(address));
  TIFFIN_LET(process, Fd::open("find the node's process", [&] {
               return static_cast<int>(::syscall(SYS_pidfd_open, pid, 0));
             }));
  if (!flags.force) TIFFIN_TRY(check_keeps_pins(flags.node));
  if (::syscall(SYS_pidfd_send_signal, process.get(), SIGTERM, nullptr, 0) != 0)
    return fail(Code::kUnavailable, "{}; run as the node's user",
                errno_error("signal the node").message);
  pollfd exit{process.get(), POLLIN, 0};
  for (const Time deadline = Clock::now() + std::chrono::seconds(flags.wait_seconds);
       exit.revents == 0;) {
    if (Clock::now() >= deadline) {
      return fail(Code::kTimeout, "the node (pid {}) is still stopping after {} s; see its log",
                  pid, flags.wait_seconds);
    }
    poll_until({&exit, 1}, deadline);
  }
  fmt::print("stopped the node on {}\n", printable(address));
  return {};
}

}  // namespace

void add_stop(CLI::App& app, Status& status) {
  auto flags = std::make_shared<StopFlags>();
  CLI::App& command = *app.add_subcommand("stop", "Stop a node, and wait until it has flushed");
  flags->node.add_to(command);
  command.add_flag("--force", flags->force,
                   "Stop it even if it would lose hard pins, or cannot be asked about them");
  command.add_option("--wait", flags->wait_seconds, "Seconds to wait for it to exit")
      ->check(CLI::Range(1U, 86400U))
      ->capture_default_str();
  command.callback([flags, &status] { status = stop(*flags); });
}

}  // namespace tiffin::cli
