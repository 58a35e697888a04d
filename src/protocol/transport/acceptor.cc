#include "protocol/transport/acceptor.h"

#include <poll.h>

#include <array>
#include <cerrno>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/ucx_handshake.h"
#include "util/thread.h"

namespace tiffin::net {
namespace {

constexpr std::chrono::seconds kGreetingTime{5};
constexpr std::chrono::seconds kIdleLife{60};
// A caller that stalls during a transfer is disconnected, which releases the values that it uses.
constexpr std::chrono::seconds kMaxStall{30};

Result<Letter> next_request(Link& link) {
  link.be_patient({.silence = kIdleLife});
  Result<Letter> letter = link.receive();
  link.be_patient({.silence = kMaxStall});
  return letter;
}

}  // namespace

Status Acceptor::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  if (::listen(listener_.get(), SOMAXCONN) != 0) return errno_error("listen on the network");
  TIFFIN_LET(bell, Bell::create());
  stop_ = std::move(bell);
  TIFFIN_LET(thread, start_thread("tiffin-accept", [this] { accept_all(); }));
  thread_ = std::move(thread);
  return {};
}

void Acceptor::stop() {
  if (!thread_.joinable()) return;
  stop_.ring();
  thread_.join();
  listener_ = Fd();
  {
    const std::scoped_lock lock(mutex_);
    for (const Guest& guest : guests_) ::shutdown(guest.socket, SHUT_RDWR);
  }
  for (Guest& guest : guests_) guest.thread.join();
  guests_.clear();
}

void Acceptor::accept_all() {
  constexpr int kTidyEveryMs = 1000;
  constexpr int kPauseMs = 100;
  std::array<pollfd, 2> watched{{{stop_.fd().get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}}};
  while (::poll(watched.data(), watched.size(), kTidyEveryMs), watched[0].revents == 0) {
    {
      const std::scoped_lock lock(mutex_);
      guests_.remove_if([](Guest& guest) {
        if (guest.done) guest.thread.join();
        return guest.done;
      });
    }
    if (watched[1].revents == 0) continue;
    IpAddress peer;
    Result<Fd> socket = Fd::open("accept", [&] {
      return ::accept4(listener_.get(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.length,
                       SOCK_NONBLOCK | SOCK_CLOEXEC);
    });
    if (socket.ok()) {
      take(std::move(*socket), peer.host());
    } else {
      ::poll(watched.data(), 1, kPauseMs);  // Descriptors may have run out.
    }
  }
}

void Acceptor::take(Fd socket, std::string peer) {
  tune(socket);
  const auto link = std::make_shared<Link>(std::move(socket), std::move(peer));
  const std::scoped_lock lock(mutex_);
  if (guests_.size() >= kMaxLinks || strangers_ >= kMaxStrangers) return;
  Guest& guest = guests_.emplace_back();
  guest.socket = link->socket().get();
  Result<std::thread> thread = start_thread("tiffin-conn", [this, &guest, link] {
    Link own = std::move(*link);
    host(guest, own);
    const std::scoped_lock ending(mutex_);
    guest.socket = -1;
    guest.done = true;
  });
  if (!thread.ok()) return guests_.pop_back();
  guest.thread = std::move(*thread);
  ++strangers_;
}

void Acceptor::host(Guest& guest, Link& link) {
  link.be_patient({.until = Clock::now() + kGreetingTime});
  const Result<bool> for_session = admit(link, terms_);
  {
    const std::scoped_lock lock(mutex_);
    --strangers_;
    if (!for_session.ok()) return complain(link, for_session.error());
    if (*for_session) guest.socket = -1;
  }
  if (*for_session) return handlers_.on_session(std::move(link).into_stream());
  serve(link);
}

void Acceptor::serve(Link& link) const {
  Result<Letter> letter = choose_carrier(link);
  for (; letter.ok(); letter = next_request(link)) {
    const Status served = handlers_.on_request(link, *letter);
    if (!served.ok()) {
      link.be_patient({.silence = link.is_broken() ? Clock::duration() : kMaxStall});
      static_cast<void>(link.send(wire::Refusal{served.error().code, served.error().message}));
    }
    if (link.is_broken()) return;
  }
}

Result<Letter> Acceptor::choose_carrier(Link& link) const {
  TIFFIN_LET(first, next_request(link));
  if (first.type != UseUcx::kType && first.type != UcxOutcome::kType) {
    count_carrier(link, invalid("the caller did not ask for UCX; a node needs --transport ucx, and "
                                "a client plaintext=True or TIFFIN_PLAINTEXT=1"));
    return std::move(first);
  }
  const Status uses_ucx = answer_about_ucx(link, terms_.ucx, first);
  if (link.is_broken()) return uses_ucx.error();
  count_carrier(link, uses_ucx);
  return next_request(link);
}

void Acceptor::count_carrier(const Link& link, const Status& uses_ucx) const {
  if (terms_.ucx_monitor) terms_.ucx_monitor->count(link.peer(), uses_ucx);
}

// A caller that disconnected or timed out during the handshake is not logged.
void Acceptor::complain(const Link& link, const Error& error) {
  if (link.is_broken() || !refusal_log_throttle_.allow()) return;
  log_warning("a caller from {} is refused: {}", link.peer(), error.message);
}

}  // namespace tiffin::net
