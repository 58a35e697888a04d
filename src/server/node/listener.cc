#include "server/node/listener.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>

#include "protocol/wire/socket.h"
#include "util/random.h"

namespace tiffin::node {
namespace {

// A stopping node removes its lock file, possibly after this one opened it and before it locked it.
bool is_still_at(const Fd& file, const std::string& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.get(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

// Another user may have created the file, to hold the lock or to redirect the write elsewhere.
bool is_own_plain_file(const Fd& file) {
  struct stat status{};
  return ::fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink <= 1 &&
         (status.st_uid == ::geteuid() || ::geteuid() == 0);
}

}  // namespace

Result<std::unique_ptr<Listener>> Listener::open(const std::string& path, unsigned mode) {
  auto listener = std::make_unique<Listener>();
  listener->address_ = path.empty() ? fmt::format("@tiffin-{:016x}", random_uint64()) : path;
  const std::string action = fmt::format("listen on '{}'", printable(listener->address_));
  TIFFIN_LET(address, wire::SocketAddress::parse(listener->address_));
  if (!address.is_abstract()) TIFFIN_TRY(listener->claim_path());

  TIFFIN_LET(socket, wire::make_socket());
  if (::bind(socket.get(), address.get(), address.length) != 0) return errno_error(action);
  listener->made_socket_file_ = !address.is_abstract();
  // No client can connect before listen(), so the default mode is never exposed. In a folder that
  // other users can write to, a symbolic link may have replaced the socket.
  if (listener->made_socket_file_ &&
      ::fchmodat(AT_FDCWD, path.c_str(), mode, AT_SYMLINK_NOFOLLOW) != 0)
    return errno_error(action);
  if (::listen(socket.get(), SOMAXCONN) != 0) return errno_error(action);
  listener->socket_ = std::move(socket);
  return listener;
}

Listener::~Listener() {
  if (made_socket_file_) ::unlink(absolute_path_.c_str());
  if (lock_.valid()) ::unlink((absolute_path_ + ".lock").c_str());
}

Status Listener::claim_path() {
  const std::string shown = printable(address_);
  std::error_code ignored;
  absolute_path_ = std::filesystem::absolute(address_, ignored);
  const std::filesystem::file_status status = std::filesystem::symlink_status(address_, ignored);
  if (std::filesystem::exists(status) && !std::filesystem::is_socket(status)) {
    return invalid("'{}' exists and is not a socket; remove it or choose another path", shown);
  }

  const std::string lock_path = absolute_path_ + ".lock";
  auto lock = Fd::open(fmt::format("create '{}.lock'", shown), [&] {
    return ::open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  });
  if (!lock.ok()) {
    return invalid("{}; put the socket in a folder that exists and that you can write to",
                   lock.error().message);
  }
  if (!is_own_plain_file(*lock)) {
    return invalid("'{}.lock' is not a plain file of this user; remove it or choose another path",
                   shown);
  }
  if (::flock(lock->get(), LOCK_EX | LOCK_NB) != 0 || !is_still_at(*lock, lock_path)) {
    pid_t owner_pid = 0;
    std::ifstream(lock_path) >> owner_pid;
    return fail(Code::kUnavailable,
                "another node (pid {}) serves '{}'; connect to it, stop it or choose another path",
                owner_pid, shown);
  }
  lock_ = std::move(*lock);
  const std::string pid = fmt::format("{:<10}\n", ::getpid());
  if (::write(lock_.get(), pid.data(), pid.size()) < 0) return errno_error("write the lock file");

  if (wire::connect_to(address_, /*trust_any_user=*/true).ok()) {
    return fail(Code::kUnavailable, "another program listens on '{}'; choose another path", shown);
  }
  if (::unlink(absolute_path_.c_str()) == 0 || errno == ENOENT) return {};
  return invalid("{}; choose a path in a folder of your own, such as $XDG_RUNTIME_DIR",
                 errno_error(fmt::format("replace the socket '{}'", shown)).message);
}

Result<Fd> Listener::accept() const {
  ForkLock lock;
  const int client = ::accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (client >= 0) return Fd(client, lock);
  if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) return Fd();
  return errno_error("accept a client");
}

bool Listener::admits(const Fd& client) const {
  return made_socket_file_ || wire::peer_is_same_user(client);
}

}  // namespace tiffin::node
