#include "server/node/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "protocol/wire/socket.h"
#include "server/cluster/operations/read_handler.h"
#include "server/node/authorization.h"
#include "server/node/write_handler.h"
#include "storage/memory/headroom.h"
#include "util/log.h"
#include "util/random.h"

namespace tiffin::node {
namespace {

// A session's socket has the token 2 * id, and its EventFd the next one. Ids start at 1.
constexpr std::uint64_t kListenerToken = 0;
constexpr std::uint64_t kStopToken = 1;
constexpr std::uint64_t kDiskToken = UINT64_MAX;
// Odd, so it is handled like a session's EventFd.
constexpr std::uint64_t kWakeupToken = UINT64_MAX - 2;

// The node stops reading from a client that has this many response bytes queued.
constexpr std::size_t kMaxUnsentBytes = 8 * kMiB;
constexpr std::chrono::milliseconds kAcceptPause{250};
constexpr std::chrono::seconds kOpenTimeout{4};
// After this long, a client's further requests wait until the other clients have had their turns.
constexpr std::chrono::microseconds kSessionTurn{25};
constexpr std::chrono::microseconds kNotificationInterval{200};
// A put that overtakes the pre-faulting is several times slower, so a node that can finish it this
// soon does so before it serves. A larger node serves at once.
constexpr std::chrono::seconds kMaxPrefaultWait{5};

Error revoked_error() {
  return {Code::kUnavailable,
          "the node no longer accepts this client's token; give it a current one"};
}

}  // namespace

Server::Server(LockedStore& locked_store, cluster::ClusterMember* cluster_member,
               object_store::ObjectStoreTier* object_store, const Identity& identity,
               metrics::Monitor& monitor, const memory::Arena& arena, const Listener& listener,
               Poller poller)
    : locked_store_(locked_store),
      cluster_member_(cluster_member),
      identity_(identity),
      arena_(arena),
      listener_(listener),
      poller_(std::move(poller)),
      responder_(
          [this](SessionId id, std::string_view frame) {
            store_mutex.assert_held();
            deliver(id, frame);
          },
          [this] {
            store_mutex.assert_held();
            flush_sessions();
          }),
      dispatcher_(locked_store, cluster_member, object_store, identity, monitor, responder_,
                  [this] {
                    store_mutex.assert_held();
                    return stats();
                  }) {}

Status Server::watch(const EventFd& stop) {
  const StoreLock lock(locked_store_);
  TIFFIN_TRY(poller_.add(locked_store_.disk().event_fd().fd(), kDiskToken, EPOLLIN));
  TIFFIN_TRY(poller_.add(locked_store_.wakeup().fd(), kWakeupToken, EPOLLIN | EPOLLET));
  return poller_.add(stop.fd(), kStopToken, EPOLLIN);
}

Status Server::open() {
  arena_.prefault_within(kMaxPrefaultWait);
  const StoreLock lock(locked_store_);
  is_open_ = true;
  locked_store_.notify_all();
  return poller_.add(listener_.socket(), kListenerToken, EPOLLIN);
}

void Server::run() {
  for (Time due = Clock::now(), next_notification = due;;) {
    const std::span<const epoll_event> events = poller_.wait(due);
    const StoreLock lock(locked_store_);
    const std::vector<SessionId> unserved = std::exchange(unserved_, {});
    for (const epoll_event& event : events) {
      if (!on_event(event)) return;
    }
    for (const SessionId id : unserved) {
      if (const auto found = sessions_.find(id); found != sessions_.end())
        serve_session(id, found->second);
    }
    if (resume_accepting_ != Time::max() && resume_accepting_ <= Clock::now()) {
      resume_accepting_ = Time::max();
      poller_.change(listener_.socket(), kListenerToken, EPOLLIN);
    }
    due = std::min(dispatcher_.maintain(), resume_accepting_);
    // A request that the dispatcher had postponed has no session's turn to continue in.
    for (const auto rest = responder_.take_continuation(); rest && !rest();) {
    }
    if (!unserved_.empty()) due = Clock::now();
    flush_sessions();
    // Each thread that is woken checks its condition under the lock, so turns that follow each
    // other without a pause share one notification.
    if (const Time now = Clock::now(); due > now || now >= next_notification) {
      locked_store_.notify_all();
      next_notification = now + kNotificationInterval;
    }
  }
}

bool Server::on_event(const epoll_event& event) {
  const std::uint64_t token = event.data.u64;
  if (token == kStopToken) return false;
  if (token == kListenerToken) {
    accept_clients();
  } else if (token == kDiskToken) {
    locked_store_.disk().event_fd().clear();
  } else if (token % 2 == 0) {
    on_socket(token / 2, event.events);
  } else {
    locked_store_.store().drain_some_hits();
  }
  return true;
}

void Server::set_credentials(const Credentials& credentials) {
  const StoreLock lock(locked_store_);
  if (std::exchange(credentials_, credentials).secret != credentials.secret)
    locked_store_.index_header().secret_epoch.set(locked_store_.index_header().secret_epoch.get() +
                                                  1);
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    auto& [id, session] = *next++;
    if (!is_on_network(id) || credentials.accepted->still_accepts(session.caller)) continue;
    // A request that is partly served ends first, since it may hold a part of a reservation.
    while (session.continuation && !session.continuation()) {
    }
    reject(id, session, revoked_error());
    close(id, session);
  }
  locked_store_.wakeup().notify();
}

void Server::add_network_session(wire::Stream stream, const transport::Caller& caller) {
  const SessionId id = kNetworkSessionBit | (random_uint64() % kNetworkSessionBit);
  StoreLock lock(locked_store_);
  // A member that has not joined serves only local clients, which check for invalidations first.
  const auto is_open = [&]() TIFFIN_REQUIRES(store_mutex) {
    return is_open_ && (cluster_member_ == nullptr || cluster_member_->has_joined());
  };
  for (const Time deadline = Clock::now() + kOpenTimeout;
       !is_open() && locked_store_.wait_for_change(deadline);) {
  }
  Status admitted;
  if (!is_open()) admitted = fail(Code::kUnavailable, "the node is starting; try again");
  // The credentials may have changed since the handshake.
  if (!credentials_.accepted->still_accepts(caller)) admitted = revoked_error();
  add_session(id, {std::move(stream), caller}, admitted);
}

Status Server::serve(transport::Connection& connection, const transport::Message& message) {
  if (const Status allowed = authorize(connection.caller().grant, message); !allowed.ok()) {
    // A Write's payload follows it, and would be taken for the next request.
    return message.type == transport::Write::kType ? connection.mark_broken(allowed.error())
                                                   : allowed;
  }
  if (message.type == transport::Read::kType) {
    if (const auto read = wire::decode<transport::Read>(message.body))
      return cluster::serve_read(locked_store_, {arena_.file().get(), arena_.data()}, connection,
                                 *read);
  } else if (message.type == transport::Write::kType) {
    if (const auto write = wire::decode<transport::Write>(message.body))
      return serve_write(locked_store_, dispatcher_.writes(), connection, *write);
  } else {
    return cluster_member_ != nullptr
               ? cluster_member_->serve(connection, message)
               : invalid("it is in no cluster, or does not know this request");
  }
  return connection.mark_broken(invalid("the request is malformed"));
}

void Server::end_wait(RequestId request) {
  const StoreLock lock(locked_store_);
  responder_.respond(request, wire::NumberReply{});
  responder_.flush();
}

void Server::shut_down_sockets() {
  ::shutdown(listener_.socket().get(), SHUT_RDWR);
  for (const auto& [id, session] : sessions_) ::shutdown(session.stream.socket().get(), SHUT_RDWR);
}

void Server::accept_clients() {
  Result<Fd> client = listener_.accept();
  if (!client.ok()) {
    log_warning("{}", client.error().message);
    poller_.change(listener_.socket(), kListenerToken, 0);
    resume_accepting_ = Clock::now() + kAcceptPause;
    return;
  }
  if (!client->valid()) return;

  const Status admitted =
      listener_.admits(*client)
          ? Status()
          : fail(Code::kUnavailable, "this node serves its own user only; give it a socket path");
  add_session(++last_session_, {wire::Stream(std::move(*client))}, admitted);
}

void Server::add_session(SessionId id, Session session, Status admitted) {
  if (admitted.ok() && sessions_.size() >= kMaxSessions) {
    admitted =
        fail(Code::kUnavailable, "the node has {} clients, its limit; close some", kMaxSessions);
  }
  if (admitted.ok()) admitted = poller_.add(session.stream.socket(), id * 2, EPOLLIN);
  if (admitted.ok()) {
    sessions_.emplace(id, std::move(session));
  } else {
    reject(id, session, admitted.error());
  }
}

void Server::on_socket(SessionId id, std::uint32_t events) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return;
  Session& session = found->second;
  // A client that only closed its sending side still has its mappings, so only a hang-up counts.
  if ((events & (EPOLLHUP | EPOLLERR)) != 0) {
    // Process buffered frames before closing: one may end a lease that another client owns.
    if (session.is_established) {
      session.stream.receive();
      while (!serve_frames(id, session, Time::max())) {
      }
    }
    close(id, session);
    return;
  }
  if (session.has_unserved_frames) return;
  if ((events & EPOLLIN) != 0 && !session.stream.receive()) {
    if (is_on_network(id)) return close(id, session);
    reject(id, session, fail(Code::kUnavailable, "the client stopped sending"));
  }
  session.stream.flush();
  serve_session(id, session);
}

// The responses go out at once, so that they do not wait for the other work of this turn.
void Server::serve_session(SessionId id, Session& session) {
  session.has_unserved_frames = !serve_frames(id, session, Clock::now() + kSessionTurn);
  if (session.is_rejected && is_on_network(id)) return close(id, session);
  if (session.has_unserved_frames) unserved_.push_back(id);
  deliver(id, {});
  flush_sessions();
}

bool Server::serve_frames(SessionId id, Session& session, Time until) {
  if (session.continuation) {
    if (!session.continuation()) return false;
    session.continuation = nullptr;
    if (session.stream.has_unparsed_bytes() && Clock::now() >= until) return false;
  }
  while (!session.is_rejected && session.stream.queued_bytes() < kMaxUnsentBytes) {
    const std::optional<wire::Frame> frame = session.stream.next_frame();
    Status served;
    if (!frame) {
      if (!session.stream.oversized()) break;
      served = invalid("a frame exceeds {}", format_size(wire::kMaxBodyBytes));
    } else if (!session.is_established) {
      served = handle_hello(id, session, *frame);
    } else {
      served = serve_request(id, session, *frame);
    }
    if (!served.ok()) reject(id, session, served.error());
    session.continuation = responder_.take_continuation();
    if (session.continuation) return false;
    if (session.stream.has_unparsed_bytes() && Clock::now() >= until) return false;
  }
  return true;
}

// Fails only if the session must end.
Status Server::serve_request(SessionId id, const Session& session, const wire::Frame& frame) {
  if (const Status allowed = authorize(session.caller.grant, frame); !allowed.ok()) {
    responder_.respond_with_error({id, frame.id}, allowed.error());
  } else if (frame.type == wire::Type::kGetSecret && !is_on_network(id)) {
    responder_.respond({id, frame.id},
                       wire::Secret{cluster_member_ != nullptr ? credentials_.secret : "",
                                    locked_store_.index_header().secret_epoch.get()});
  } else if (!dispatcher_.handle(id, frame)) {
    return invalid("a frame of type {} is malformed", static_cast<std::uint32_t>(frame.type));
  }
  return {};
}

// Whoever maps the arena can read and change all of it. So with tenants, any other client is sent
// to the network port, where it must prove its token.
Result<bool> Server::must_use_network(const Fd& socket, std::string_view key_id) {
  if (!identity_.has_tenants) return false;
  const uid_t user = wire::peer_of(socket).uid;
  const bool is_trusted = user == 0 || user == ::geteuid();
  if (key_id.empty()) {
    if (is_trusted) return false;
    return fail(Code::kUnavailable, "this node has tenants, so other users need a token; give one");
  }
  const transport::Keyring::Entry* const entry = credentials_.accepted->find(key_id);
  return !is_trusted || entry == nullptr || entry->grant.is_confined();
}

Status Server::handle_hello(SessionId id, Session& session, const wire::Frame& hello) {
  const auto decoded = wire::decode<wire::Hello>(hello.body);
  if (hello.type != wire::Type::kHello || !decoded || decoded->magic != wire::kMagic) {
    return invalid("this is a Tiffin node, and the first frame is not a Tiffin client's");
  }
  if (decoded->version != wire::kProtocolVersion)
    return wire::version_mismatch(decoded->version, wire::kProtocolVersion);
  if (!is_on_network(id)) {
    const auto with_token = wire::decode<wire::HelloWithToken>(hello.body);
    TIFFIN_LET(redirects,
               must_use_network(session.stream.socket(), with_token ? with_token->key_id : ""));
    if (redirects) {
      session.stream.queue(hello.id, wire::Welcome{.redirect = identity_.address});
      session.is_rejected = true;
      return {};
    }
    TIFFIN_TRY(check_may_map(session.stream.socket()));
  }
  session.is_established = true;
  wire::Welcome welcome{.capacity = locked_store_.capacity(),
                        .clustered = cluster_member_ != nullptr,
                        .session = id,
                        .has_object_store = dispatcher_.has_object_store(),
                        .secret_epoch = locked_store_.index_header().secret_epoch.get(),
                        .tenant = session.caller.grant.tenant};
  if (cluster_member_ != nullptr && !is_on_network(id)) {
    welcome.secret = credentials_.secret;
    welcome.tls = identity_.tls;
    welcome.plaintext = identity_.plaintext;
  }
  if (is_on_network(id)) {
    session.stream.queue(hello.id, welcome);
    return {};
  }
  return share_memory(id, session, wire::encode_frame(hello.id, welcome));
}

// A client would be charged for the pages that it faults in, as by registering them with its GPU.
// That could get it killed for lack of memory.
Status Server::check_may_map(const Fd& socket) const {
  if (arena_.prefaulted_bytes() >= arena_.size() ||
      !memory::has_other_memory_limit(wire::peer_of(socket).pid))
    return {};
  return fail(Code::kUnavailable,
              "the node has allocated {} of its {}, and the rest would count against this client's "
              "memory limit; try again shortly",
              format_size(arena_.prefaulted_bytes()), format_size(arena_.size()));
}

Status Server::share_memory(SessionId id, Session& session, std::string_view welcome) {
  const shm::Writer& index = locked_store_.store().index();
  const std::size_t table_size = shm::ReaderTable::file_size(index.table().header().max_slots);
  TIFFIN_LET(table, SharedMemory::create("tiffin-reader", table_size, Access::kReadWrite));
  TIFFIN_LET(event_fd, EventFd::create());
  // The EventFd is edge-triggered and never read, because the client could make a read block.
  TIFFIN_TRY(poller_.add(event_fd.fd(), (id * 2) + 1, EPOLLIN | EPOLLET));

  const std::array<int, wire::Welcome::kDescriptors> descriptors{
      arena_.file().get(), index.file().get(), table.file.get(), event_fd.fd().get()};
  session.reader =
      std::make_unique<shm::ReaderTable>(std::move(table.mapping), std::move(event_fd));
  locked_store_.store().attach(*session.reader);
  session.stream.queue_encoded(welcome);
  if (!session.stream.flush(descriptors) || session.stream.queued_bytes() > 0) {
    return errno_error("hand the shared memory to a client");
  }
  return {};
}

void Server::reject(SessionId id, Session& session, const Error& reason) {
  if (std::exchange(session.is_rejected, true)) return;
  log_warning("client {} was rejected: {}",
              is_on_network(id) ? "on the network" : std::to_string(id), reason.message);
  dispatcher_.cancel_session(id);
  if (session.reader) session.reader->reject();
  session.stream.queue(0, wire::ErrorReply{reason.code, reason.message});
  session.stream.flush();
}

void Server::close(SessionId id, Session& session) {
  dispatcher_.end_session(id, session.stream.socket());
  poller_.remove(session.stream.socket());
  if (session.reader) {
    poller_.remove(session.reader->event_fd().fd());
    locked_store_.store().detach(*session.reader);
  }
  sessions_.erase(id);
}

void Server::deliver(SessionId id, std::string_view frame) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return;  // The client disconnected before the response was ready.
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
    // Frames may have been left unserved while the queue was full. EPOLLOUT resumes serving them.
    const bool paused = session.stream.queued_bytes() >= kMaxUnsentBytes;
    const bool writable = session.stream.flush();
    std::uint32_t events = paused || session.is_rejected ? 0U : EPOLLIN;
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
      {"network_address", identity_.address.empty() ? "none" : identity_.address},
      {"sent_bytes", locked_store_.sent_bytes},
      {"ucx_links", identity_.ucx->connections()},
      {"ucx_fallbacks", identity_.ucx->fallbacks()},
      {"memory_prefaulted_bytes", arena_.prefaulted_bytes()},
      {"memory_huge_page_bytes", arena_.huge_page_bytes()},
      {"numa_misplaced_bytes", arena_.misplaced_bytes()},
  };
}

}  // namespace tiffin::node
