#include "server/node/peer_exit.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace tiffin::node {
namespace {

// SO_PEERPIDFD, from Linux 6.5; older C libraries lack the name.
constexpr int kPeerPidFd = 77;

// Returns a pidfd, or -1 with ESRCH if the process no longer exists.
int open_peer(const Fd& socket, pid_t pid) {
  if (pid != 0) return static_cast<int>(::syscall(SYS_pidfd_open, pid, 0));
  int process = -1;
  socklen_t length = sizeof process;
  ::getsockopt(socket.get(), SOL_SOCKET, kPeerPidFd, &process, &length);
  return process;
}

}  // namespace

PeerExit::PeerExit(const Fd& socket) : assumed_at_(Clock::now()) {
  ucred peer{};
  socklen_t length = sizeof peer;
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  // A client in the node's own process closed its socket normally, after waiting for its GPU.
  if (peer.pid == ::getpid()) return;
  bool is_gone = false;
  Result<Fd> process = Fd::open("watch a client's process", [&] {
    const int opened = open_peer(socket, peer.pid);
    is_gone = opened < 0 && errno == ESRCH;
    return opened;
  });
  if (process.ok()) process_ = std::move(*process);
  if (!is_gone) assumed_at_ += kFallbackDelay;
}

bool PeerExit::has_happened(Time now) const {
  if (!process_.valid()) return now >= assumed_at_;
  pollfd process{process_.get(), POLLIN, 0};
  return ::poll(&process, 1, 0) > 0;
}

}  // namespace tiffin::node
