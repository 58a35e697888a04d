#include "apps/cli/user_nodes.h"

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <csignal>
#include <filesystem>
#include <set>

#include "protocol/wire/socket.h"
#include "util/errors.h"

namespace tiffin::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kServiceSocket = "/run/tiffin/tiffin.sock";
constexpr std::string_view kLinkExtension = ".link";

Result<fs::path> private_folder() {
  std::error_code error;
  const fs::path temporary = fs::temp_directory_path(error);
  fs::path folder = (error ? "/tmp" : temporary) / fmt::format("tiffin-{}", ::geteuid());
  struct stat status{};
  if ((::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) ||
      ::lstat(folder.c_str(), &status) != 0) {
    return invalid("{}; give --socket",
                   errno_error("create '" + printable(folder.native()) + "'").message);
  }
  if (S_ISDIR(status.st_mode) && status.st_uid == ::geteuid() && (status.st_mode & 077U) == 0)
    return folder;
  return invalid("'{}' is not private to this user; remove it, or give --socket",
                 printable(folder.native()));
}

// A link is named after its node's pid. This removes those that killed nodes have left.
std::set<std::string> linked_sockets(const fs::path& folder) {
  std::set<std::string> sockets;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() != kLinkExtension) continue;
    const std::string name = entry.path().stem();
    pid_t pid = 0;
    std::from_chars(name.data(), name.data() + name.size(), pid);
    if (pid > 0 && ::kill(pid, 0) == 0) {
      sockets.insert(fs::read_symlink(entry.path(), ignored));
    } else {
      fs::remove(entry.path(), ignored);
    }
  }
  return sockets;
}

bool is_served(const std::string& socket) { return wire::connect_to(socket).ok(); }

}  // namespace

Result<std::string> default_socket() {
  TIFFIN_LET(folder, private_folder());
  return (folder / "node.sock").native();
}

Result<std::string> find_user_node() {
  TIFFIN_LET(socket, default_socket());
  if (is_served(socket)) return socket;
  std::vector<std::string> served;
  for (const std::string& linked : linked_sockets(fs::path(socket).parent_path())) {
    if (is_served(linked)) served.push_back(linked);
  }
  if (served.size() == 1) return served[0];
  if (served.size() > 1) {
    for (std::string& each : served) each = printable(each);
    return invalid("this user runs {} nodes; choose one with --socket: {}", served.size(),
                   fmt::join(served, ", "));
  }
  if (is_served(kServiceSocket)) return kServiceSocket;
  return fail(Code::kUnavailable,
              "this user runs no node on this host; start one with `tiffin serve`, or name another "
              "with --socket");
}

NodeLink::NodeLink(const std::string& socket) {
  const Result<fs::path> folder = private_folder();
  if (!folder.ok()) return;
  linked_sockets(*folder);
  path_ = *folder / fmt::format("{}{}", ::getpid(), kLinkExtension);
  std::error_code ignored;
  fs::remove(path_, ignored);
  fs::create_symlink(socket.starts_with('@') ? fs::path(socket) : fs::absolute(socket, ignored),
                     path_, ignored);
}

NodeLink::~NodeLink() {
  if (!path_.empty()) ::unlink(path_.c_str());
}

}  // namespace tiffin::cli
