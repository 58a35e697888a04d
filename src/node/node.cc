#include "tiffin/node.h"

#include "base/random.h"
#include "base/thread.h"
#include "index/liveness.h"
#include "node/server.h"
#include "node/sizing.h"

namespace tiffin {

class Node::Running {
 public:
  Running() = default;
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;

  ~Running() { static_cast<void>(stop()); }

  Status stop() {
    if (!thread_.joinable()) return {};
    stop_.ring();
    thread_.join();
    server_->hang_up();
    return store_->disk().close();
  }

  Status start(NodeOptions options) {
    TIFFIN_LET(max_objects, node::choose_max_objects(options, memory::measure_headroom()));
    TIFFIN_LET(listener, node::Listener::open(options.socket_path, options.socket_mode));
    TIFFIN_LET(index, index::Writer::create(max_objects, random_word()));
    TIFFIN_LET(poller, node::Poller::create());
    TIFFIN_LET(stop, Bell::create());
    TIFFIN_LET(arena, memory::Arena::create(options.memory_bytes));
    listener_ = std::move(listener);
    stop_ = std::move(stop);
    arena_ = std::move(arena);
    // Lease ids stay far from 0 and from the sign bit.
    const std::uint64_t first_lease_id = (random_word() >> 2U) + 1;
    store_ =
        std::make_unique<store::Store>(std::span(arena_->data(), arena_->size()), std::move(index),
                                       store::make_lru_policy, first_lease_id);
    TIFFIN_TRY(store_->disk().open(options));
    server_ = std::make_unique<node::Server>(*store_, *arena_, *listener_, std::move(poller),
                                             std::move(options.log));
    TIFFIN_TRY(server_->watch(stop_));
    TIFFIN_LET(thread, start_thread("tiffin-node", [this] {
                 const index::LifeSign alive(store_->index().table().header());
                 server_->run();
               }));
    thread_ = std::move(thread);
    return {};
  }

  const ProcessStamp& stamp() const { return stamp_; }
  const std::string& address() const { return listener_->address(); }

 private:
  ProcessStamp stamp_;
  std::unique_ptr<node::Listener> listener_;
  std::unique_ptr<memory::Arena> arena_;
  std::unique_ptr<store::Store> store_;
  std::unique_ptr<node::Server> server_;
  Bell stop_;
  std::thread thread_;
};

Result<DiskIo> parse_disk_io(std::string_view name) {
  if (name == "auto") return DiskIo::kAuto;
  if (name == "threads") return DiskIo::kThreads;
  if (name == "buffered") return DiskIo::kBuffered;
  return invalid("'{}' is no way to do disk I/O; give auto, threads or buffered", printable(name));
}

Result<Node> Node::start(NodeOptions options) {
  std::shared_ptr<Running> running = share_within_process(std::make_unique<Running>());
  TIFFIN_TRY(running->start(std::move(options)));
  return Node(std::move(running));
}

Status Node::stop() const { return running_->stamp().inherited() ? Status() : running_->stop(); }

const std::string& Node::address() const { return running_->address(); }

}  // namespace tiffin
