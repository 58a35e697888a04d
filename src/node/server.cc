#include "node/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace tiffin::node {
namespace {

// A session's socket has the token 2 * id, and its bell the next one. Ids start at 1.
constexpr std::uint64_t kListenerToken = 0;
constexpr std::uint64_t kStopToken = 1;
constexpr std::uint64_t kDiskToken = UINT64_MAX;

// The node stops reading from a client that leaves this much unread.
constexpr std::size_t kMaxUnsentBytes = 8 * kMiB;
constexpr std::chrono::milliseconds kAcceptPause{250};

}  // namespace

Server::Server(store::Store& store, const memory::Arena& arena, const Listener& listener,
               Poller poller, Log log)
    : store_(store),
      arena_(arena),
      listener_(listener),
      poller_(std::move(poller)),
      log_(log ? std::move(log) : [](std::string_view) {}),
      requests_(
          store, [this](SessionId id, std::string_view frame) { deliver(id, frame); },
          [this] { return stats(); }) {}

Status Server::watch(const Bell& stop) {
  TIFFIN_TRY(poller_.add(listener_.socket(), kListenerToken, EPOLLIN));
  TIFFIN_TRY(poller_.add(store_.disk().bell().fd(), kDiskToken, EPOLLIN));
  return poller_.add(stop.fd(), kStopToken, EPOLLIN);
}

void Server::run() {
  Time due = Clock::now();
  while (true) {
    for (const epoll_event& event : poller_.wait(std::min(due, resume_accepting_))) {
      const std::uint64_t token = event.data.u64;
      if (token == kStopToken) return;
      if (token == kListenerToken) {
        accept_clients();
      } else if (token == kDiskToken) {
        store_.disk().bell().clear();
      } else if (token % 2 == 0) {
        on_socket(token / 2, event.events);
      } else {
        store_.hear_readers();
      }
    }
    if (resume_accepting_ != Time::max() && resume_accepting_ <= Clock::now()) {
      resume_accepting_ = Time::max();
      poller_.change(listener_.socket(), kListenerToken, EPOLLIN);
    }
    due = requests_.maintain();
    flush_sessions();
  }
}

void Server::hang_up() {
  ::shutdown(listener_.socket().get(), SHUT_RDWR);
  for (const auto& [id, session] : sessions_) ::shutdown(session.stream.socket().get(), SHUT_RDWR);
}

void Server::accept_clients() {
  Result<Fd> client = listener_.accept();
  if (!client.ok()) {
    log_(client.error().message);
    poller_.change(listener_.socket(), kListenerToken, 0);
    resume_accepting_ = Clock::now() + kAcceptPause;
    return;
  }
  if (!client->valid()) return;

  const SessionId id = ++last_session_;
  Status admitted;
  if (!listener_.admits(*client)) {
    admitted =
        fail(Code::kUnavailable, "this node serves its own user only; give it a socket path");
  } else if (sessions_.size() >= kMaxSessions) {
    admitted =
        fail(Code::kUnavailable, "the node has {} clients, its limit; close some", kMaxSessions);
  } else {
    admitted = poller_.add(*client, id * 2, EPOLLIN);
  }
  Session session{wire::Stream(std::move(*client))};
  if (admitted.ok()) {
    sessions_.emplace(id, std::move(session));
  } else {
    dismiss(id, session, admitted.error());
  }
}

void Server::on_socket(SessionId id, std::uint32_t events) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return;
  Session& session = found->second;
  // A client that only closed its sending side still has its mappings, so only a hang-up counts.
  if ((events & (EPOLLHUP | EPOLLERR)) != 0) {
    // Its last words may end another client's lease.
    if (session.reader && session.stream.receive()) serve_frames(id, session);
    close(id, session);
    return;
  }
  if ((events & EPOLLIN) != 0 && !session.stream.receive()) {
    dismiss(id, session, fail(Code::kUnavailable, "the client stopped sending"));
  }
  session.stream.flush();
  serve_frames(id, session);
  deliver(id, {});
}

void Server::serve_frames(SessionId id, Session& session) {
  while (!session.dismissed && session.stream.queued_bytes() < kMaxUnsentBytes) {
    const std::optional<wire::Frame> frame = session.stream.next_frame();
    Status served;
    if (!frame) {
      if (!session.stream.oversized()) return;
      served = invalid("a frame exceeds {}", format_size(wire::kMaxBodyBytes));
    } else if (!session.reader) {
      served = welcome(id, session, *frame);
    } else if (!requests_.handle(id, *frame)) {
      served = invalid("a frame of type {} is malformed", static_cast<std::uint32_t>(frame->type));
    }
    if (!served.ok()) dismiss(id, session, served.error());
  }
}

Status Server::welcome(SessionId id, Session& session, const wire::Frame& hello) {
  const auto greeting = wire::decode<wire::Hello>(hello.body);
  if (hello.type != wire::Type::kHello || !greeting || greeting->magic != wire::kMagic) {
    return invalid("this is a Tiffin node, and the first frame is not a Tiffin client's");
  }
  if (greeting->version != wire::kProtocolVersion) {
    return fail(Code::kUnavailable,
                "the client speaks protocol version {} and the node (Tiffin {}) speaks version {}; "
                "install the same release on both",
                greeting->version, TIFFIN_VERSION, wire::kProtocolVersion);
  }
  const index::Writer& index = store_.index();
  const std::size_t table_size = index::ReaderTable::file_size(index.table().header().max_slots);
  TIFFIN_LET(table, SharedMemory::create("tiffin-reader", table_size, Access::kReadWrite));
  TIFFIN_LET(bell, Bell::create());
  // Edge-triggered and never read, since the client could make a read block.
  TIFFIN_TRY(poller_.add(bell.fd(), (id * 2) + 1, EPOLLIN | EPOLLET));

  const std::array<int, wire::Welcome::kDescriptors> descriptors{
      arena_.file().get(), index.file().get(), table.file.get(), bell.fd().get()};
  session.reader = std::make_unique<index::ReaderTable>(std::move(table.mapping), std::move(bell));
  store_.attach(*session.reader);
  session.stream.queue(hello.id, wire::Welcome{.capacity = store_.capacity()});
  if (!session.stream.flush(descriptors) || session.stream.queued_bytes() > 0) {
    return errno_error("hand the shared memory to a client");
  }
  return {};
}

void Server::dismiss(SessionId id, Session& session, const Error& reason) {
  if (std::exchange(session.dismissed, true)) return;
  log_(fmt::format("client {} is dismissed: {}", id, reason.message));
  requests_.dismiss(id);
  if (session.reader) session.reader->dismiss();
  session.stream.queue(0, wire::Refusal{reason.code, reason.message});
  session.stream.flush();
}

void Server::close(SessionId id, Session& session) {
  requests_.end_session(id);
  poller_.remove(session.stream.socket());
  if (session.reader) {
    poller_.remove(session.reader->bell().fd());
    store_.detach(*session.reader);
  }
  sessions_.erase(id);
}

void Server::deliver(SessionId id, std::string_view frame) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return;  // It left while the disk worked.
  Session& session = found->second;
  session.stream.queue_encoded(frame);
  if (!std::exchange(session.unflushed, true)) unflushed_.push_back(id);
}

void Server::flush_sessions() {
  for (const SessionId id : unflushed_) {
    const auto found = sessions_.find(id);
    if (found == sessions_.end()) continue;
    Session& session = found->second;
    session.unflushed = false;
    // After a pause for a full queue there may be frames to serve, which EPOLLOUT comes back to.
    const bool paused = session.stream.queued_bytes() >= kMaxUnsentBytes;
    const bool writable = session.stream.flush();
    std::uint32_t events = paused || session.dismissed ? 0U : EPOLLIN;
    if (writable && (paused || session.stream.queued_bytes() > 0)) events |= EPOLLOUT;
    if (std::exchange(session.events, events) != events) {
      poller_.change(session.stream.socket(), id * 2, events);
    }
  }
  unflushed_.clear();
}

Stats Server::stats() const {
  const auto uptime = std::chrono::duration_cast<std::chrono::seconds>(Clock::now() - started_);
  return {
      {"version", TIFFIN_VERSION},
      {"pid", static_cast<std::uint64_t>(::getpid())},
      {"uptime_seconds", static_cast<std::uint64_t>(uptime.count())},
      {"clients", sessions_.size()},
      {"memory_prefaulted_bytes", arena_.prefaulted_bytes()},
      {"memory_huge_page_bytes", arena_.huge_page_bytes()},
  };
}

}  // namespace tiffin::node
