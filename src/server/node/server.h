// The node's event loop. It accepts clients, reads and writes their frames, and cleans up when they
// disconnect. It holds the store's lock except in epoll_wait, and that lock guards its state.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "protocol/shm/reader_table.h"
#include "protocol/wire/stream.h"
#include "server/node/listener.h"
#include "server/node/poller.h"
#include "server/node/request_dispatcher.h"
#include "storage/memory/arena.h"

namespace tiffin::node {

class Server {
 public:
  static constexpr std::size_t kMaxSessions = 1024;

  // `cluster_member` is null on a standalone node, and `object_store` on a node without one.
  Server(LockedStore& locked_store, cluster::ClusterMember* cluster_member,
         object_store::ObjectStoreTier* object_store, const Identity& identity,
         metrics::Monitor& monitor, const memory::Arena& arena, const Listener& listener,
         Poller poller);

  Status watch(const EventFd& stop);
  // Returns when `stop` is notified.
  void run();
  // Shuts down the listener and every session's socket, so that no client waits for a response.
  void shut_down_sockets() TIFFIN_REQUIRES(store_mutex);

  // These five are for other threads. No client is served before open().
  Status open();
  // Also ends the sessions whose tokens are no longer accepted.
  void set_credentials(const Credentials& credentials);
  void add_network_session(wire::Stream stream, const transport::Caller& caller);
  Status serve(transport::Connection& connection, const transport::Message& message);
  void end_wait(RequestId request);

 private:
  struct Session {
    wire::Stream stream;
    transport::Caller caller = {};  // For a session on the network.
    // Set for a local client by the handshake.
    std::unique_ptr<shm::ReaderTable> reader = nullptr;
    bool is_established = false;
    std::uint32_t events = EPOLLIN;
    bool unflushed = false;
    bool has_unserved_frames = false;  // Its last turn ended before its frames did.
    Responder::Continuation continuation = nullptr;
    // A rejected session is not served any more. Its client may still be copying, so its memory
    // stays until it disconnects.
    bool is_rejected = false;
  };

  bool on_event(const epoll_event& event) TIFFIN_REQUIRES(store_mutex);
  void accept_clients() TIFFIN_REQUIRES(store_mutex);
  void add_session(SessionId id, Session session, Status admitted) TIFFIN_REQUIRES(store_mutex);
  void on_socket(SessionId id, std::uint32_t events) TIFFIN_REQUIRES(store_mutex);
  void serve_session(SessionId id, Session& session) TIFFIN_REQUIRES(store_mutex);
  // Returns false if it stopped at `until` or in the middle of a request.
  bool serve_frames(SessionId id, Session& session, Time until) TIFFIN_REQUIRES(store_mutex);
  Status handle_hello(SessionId id, Session& session, const wire::Frame& hello)
      TIFFIN_REQUIRES(store_mutex);
  Status serve_request(SessionId id, const Session& session, const wire::Frame& frame)
      TIFFIN_REQUIRES(store_mutex);
  Result<bool> must_use_network(const Fd& socket, std::string_view key_id)
      TIFFIN_REQUIRES(store_mutex);
  Status check_may_map(const Fd& socket) const;
  Status share_memory(SessionId id, Session& session, std::string_view welcome)
      TIFFIN_REQUIRES(store_mutex);
  void reject(SessionId id, Session& session, const Error& reason) TIFFIN_REQUIRES(store_mutex);
  void close(SessionId id, Session& session) TIFFIN_REQUIRES(store_mutex);
  void deliver(SessionId id, std::string_view frame) TIFFIN_REQUIRES(store_mutex);
  void flush_sessions() TIFFIN_REQUIRES(store_mutex);
  Stats stats() const TIFFIN_REQUIRES(store_mutex);

  LockedStore& locked_store_;
  cluster::ClusterMember* cluster_member_;
  const Identity& identity_;
  const memory::Arena& arena_;
  const Listener& listener_;
  Poller poller_;
  Responder responder_;
  RequestDispatcher dispatcher_;
  Credentials credentials_ TIFFIN_GUARDED_BY(store_mutex);
  bool is_open_ TIFFIN_GUARDED_BY(store_mutex) = false;
  std::map<SessionId, Session> sessions_ TIFFIN_GUARDED_BY(store_mutex);
  SessionId last_session_ = 0;
  std::vector<SessionId> unflushed_ TIFFIN_GUARDED_BY(store_mutex);
  std::vector<SessionId> unserved_ TIFFIN_GUARDED_BY(store_mutex);
  Time resume_accepting_ = Time::max();
  Time started_ = Clock::now();
};

}  // namespace tiffin::node
