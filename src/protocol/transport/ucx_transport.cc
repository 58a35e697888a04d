// Transfers payloads as tagged UCX messages. The receiver first sends lists of the message sizes
// that suit its memory, and the sender follows them.
#include <poll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>

#include "protocol/transport/connection.h"
#include "protocol/transport/ucx_context.h"
#include "protocol/transport/ucx_messages.h"
#include "util/random.h"

namespace tiffin::transport {
namespace {

constexpr std::size_t kMaxMessagesInFlight = 128;
constexpr std::size_t kMaxBytesInFlight = 16 * kMiB;
constexpr std::size_t kStagingBuffers = 8;
constexpr std::size_t kSizesPerList = 1024;
// Large enough that UCX uses the rendezvous protocol, as it does for values.
constexpr std::size_t kTestMessageBytes = 256 * kKiB;
// Marks the tag of a list of message sizes.
constexpr ucp_tag_t kListBit = 1;

class UcxTagTransport final : public UcxTransport {
 public:
  explicit UcxTagTransport(std::shared_ptr<Ucx> ucx)
      : ucx_(std::move(ucx)),
        api_(ucx_->api),
        is_over_limit_(++ucx_->transports > ucx_->max_workers) {}
  UcxTagTransport(const UcxTagTransport&) = delete;
  UcxTagTransport& operator=(const UcxTagTransport&) = delete;
  ~UcxTagTransport() override {
    close();
    --ucx_->transports;
  }

  Status start() {
    if (is_over_limit_) {
      return fail(Code::kUnavailable, "{} connections use UCX already; give clients fewer streams",
                  ucx_->max_workers);
    }
    TIFFIN_LET(event_fd, EventFd::create());
    always_ready_ = std::move(event_fd);
    always_ready_.notify();
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    TIFFIN_TRY(ucx_->check(api_.ucp_worker_create(ucx_->context, &params, &worker_), "start"));
    TIFFIN_TRY(ucx_->check(api_.ucp_worker_get_efd(worker_, &events_), "wait for events"));
    ucp_address_t* address = nullptr;
    std::size_t size = 0;
    TIFFIN_TRY(ucx_->check(api_.ucp_worker_get_address(worker_, &address, &size),
                           "get its worker's address"));
    local_ = {std::string(reinterpret_cast<const char*>(address), size), random_uint64(),
              ucx_->only_shares_memory};
    api_.ucp_worker_release_address(worker_, address);
    return {};
  }

  UseUcx local_endpoint() const override { return local_; }

  Status connect(const UseUcx& remote) override {
    if (remote.worker.empty()) return invalid("the UCX address is empty");
    remote_tag_ = remote.tag;
    // Over shared memory, UCX cannot detect a peer's failure. Both ends choose the same mode.
    detects_peer_failure_ = !local_.only_shares_memory && !remote.only_shares_memory;
    const ucp_ep_params_t params{
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(remote.worker.data()),
        .err_mode = detects_peer_failure_ ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE,
        // A peer's failure is detected through the socket and the requests instead.
        .err_handler = {[](void*, ucp_ep_h, ucs_status_t) {}, nullptr}};
    return ucx_->check(api_.ucp_ep_create(worker_, &params, &endpoint_), "reach the other end");
  }

  Status test(Connection& connection, Time deadline) override {
    std::vector<std::byte> bytes(2 * kTestMessageBytes);
    const std::span both(bytes);
    in_flight_.push_back({post_receive(both.first(kTestMessageBytes), local_.tag)});
    in_flight_.push_back({post_send(both.last(kTestMessageBytes), remote_tag_)});
    for (; !in_flight_.empty(); in_flight_.pop_front())
      TIFFIN_TRY(
          close_on_error(wait_for_request(connection, in_flight_.front().request, deadline)));
    return {};
  }

  Status send(Connection& connection, const Payload& payload,
              kernels::RunningHash& checksum) override {
    const auto next_size = [&]() -> Result<std::uint32_t> {
      if (next_requested_ == requested_sizes_.size() || requested_sizes_[next_requested_] == 0) {
        requested_sizes_.fill(0);  // So a shorter list ends with a zero.
        list_request_ = post_receive(std::as_writable_bytes(std::span(requested_sizes_)),
                                     local_.tag ^ kListBit);
        TIFFIN_TRY(wait_for_request(connection, list_request_));
        next_requested_ = 0;
      }
      return requested_sizes_[next_requested_++];
    };
    return close_on_error(transfer(connection, payload, checksum, true, next_size));
  }

  Status receive(Connection& connection, const Payload& payload,
                 kernels::RunningHash& checksum) override {
    const std::vector<std::uint32_t> sizes = choose_message_sizes(payload);
    std::size_t next = 0;
    const auto next_size = [&]() -> Result<std::uint32_t> {
      if (next % kSizesPerList == 0) {
        const std::span list(&sizes[next], std::min(kSizesPerList, sizes.size() - next));
        list_request_ = post_send(std::as_bytes(list), remote_tag_ ^ kListBit);
        TIFFIN_TRY(wait_for_request(connection, list_request_));
      }
      return sizes[next++];
    };
    return close_on_error(transfer(connection, payload, checksum, false, next_size));
  }

  int prepare_to_sleep() override {
    if (worker_ == nullptr) return -1;
    bool worked = false;
    do {
      while (api_.ucp_worker_progress(worker_) != 0) worked = true;
    } while (api_.ucp_worker_arm(worker_) == UCS_ERR_BUSY);
    // A request may have completed just now, and no event would signal that.
    const bool is_waiting = list_request_ != nullptr || !in_flight_.empty();
    return worked && is_waiting ? always_ready_.fd().get() : events_;
  }

 private:
  struct InFlightMessage {
    void* request = nullptr;  // As UCX returned it: a pointer, null if complete, or an error.
    std::vector<iovec> iovecs = {};
    // The memory that UCX was given: the only iovec, or a staging buffer.
    std::span<std::byte> bytes = {};

    bool is_staged() const { return iovecs.size() > 1; }
  };

  template <class NextSize>
  Status transfer(Connection& connection, const Payload& payload, kernels::RunningHash& checksum,
                  bool sends, NextSize next_size) {
    if (worker_ == nullptr) return ucx_->check(UCS_ERR_NOT_CONNECTED, "move a payload");
    for (MessageCursor cursor(payload); !cursor.at_end() || !in_flight_.empty();) {
      if (cursor.at_end() || in_flight_.size() == kMaxMessagesInFlight ||
          bytes_in_flight_ >= kMaxBytesInFlight || staged_in_flight_ == kStagingBuffers) {
        TIFFIN_TRY(finish_oldest(connection, checksum, sends));
        continue;
      }
      TIFFIN_LET(size, next_size());
      TIFFIN_LET(iovecs, cursor.next(size));
      post(std::move(iovecs), size, sends);
    }
    return {};
  }

  void post(std::vector<iovec> iovecs, std::size_t size, bool sends) {
    InFlightMessage& message =
        in_flight_.emplace_back(InFlightMessage{.iovecs = std::move(iovecs)});
    message.bytes = {static_cast<std::byte*>(message.iovecs[0].iov_base), size};
    bytes_in_flight_ += size;
    if (message.is_staged()) {
      // Messages complete in order, so the buffers can be reused round-robin.
      std::vector<std::byte>& buffer = staging_[next_staging_++ % kStagingBuffers];
      buffer.resize(kMaxUcxMessageBytes);
      message.bytes = {buffer.data(), size};
      ++staged_in_flight_;
    }
    if (message.is_staged() && sends) {
      std::byte* to = message.bytes.data();
      for (const iovec& iov : message.iovecs) to = std::ranges::copy(bytes_of(iov), to).out;
    }
    message.request =
        sends ? post_send(message.bytes, remote_tag_) : post_receive(message.bytes, local_.tag);
  }

  Status finish_oldest(Connection& connection, kernels::RunningHash& checksum, bool sends) {
    TIFFIN_TRY(wait_for_request(connection, in_flight_.front().request));
    const InFlightMessage message = std::move(in_flight_.front());
    in_flight_.pop_front();
    bytes_in_flight_ -= message.bytes.size();
    if (message.is_staged()) --staged_in_flight_;
    checksum.add(message.bytes);
    if (message.is_staged() && !sends) {
      const std::byte* from = message.bytes.data();
      for (const iovec& iov : message.iovecs) {
        std::memcpy(iov.iov_base, from, iov.iov_len);
        from += iov.iov_len;
      }
    }
    return connection.record_progress(message.bytes.size());
  }

  void* post_send(std::span<const std::byte> bytes, ucp_tag_t tag) {
    const ucp_request_param_t params = params_for(bytes.data());
    return api_.ucp_tag_send_nbx(endpoint_, bytes.data(), bytes.size(), tag, &params);
  }

  void* post_receive(std::span<std::byte> bytes, ucp_tag_t tag) {
    const ucp_request_param_t params = params_for(bytes.data());
    return api_.ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(), tag, ~ucp_tag_t{0}, &params);
  }

  // UCX 1.12 takes no registration with a request, and finds it in its own cache.
  ucp_request_param_t params_for([[maybe_unused]] const std::byte* start) const {
    ucp_request_param_t params{};
#if UCP_API_VERSION >= UCP_VERSION(1, 13)
    if (start >= ucx_->arena.data() && start < ucx_->arena.data() + ucx_->arena.size()) {
      params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
      params.memh = ucx_->registration;
    }
#endif
    return params;
  }

  // Frees the request and sets it to null, if it has ended.
  Status wait_for_request(Connection& connection, void*& request, Time deadline = Time::max()) {
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
      while ((status = api_.ucp_request_check_status(request)) == UCS_INPROGRESS) {
        if (api_.ucp_worker_progress(worker_) != 0) continue;
        if (Clock::now() >= deadline) return ucx_->check(UCS_ERR_TIMED_OUT, "move a message");
        TIFFIN_LET(events, connection.wait_for_events(POLLRDHUP, deadline));
        if (events != 0) return ucx_->check(UCS_ERR_CONNECTION_RESET, "move a message");
      }
      api_.ucp_request_free(request);
    }
    request = nullptr;
    return ucx_->check(status, "move a message");
  }

  Status close_on_error(Status status) {
    if (!status.ok()) close();
    return status;
  }

  // Cancelling stops only a receive that no message has matched. Destroying the worker stops the
  // others, since that closes its queue pairs and sockets. The peer never writes into this
  // process's memory by itself, because the receiver fetches each large message.
  void close() {
    constexpr std::chrono::milliseconds kCloseTimeout{20};
    if (worker_ == nullptr) return;
    std::vector<void*> requests{std::exchange(list_request_, nullptr)};
    for (const InFlightMessage& message : std::exchange(in_flight_, {}))
      requests.push_back(message.request);
    for (void* const request : requests) {
      if (UCS_PTR_IS_PTR(request)) api_.ucp_request_cancel(worker_, request);
    }
    if (endpoint_ != nullptr) {
      // UCX refuses to force a close without peer error handling. Such an endpoint is flushed.
      const ucp_request_param_t params{
          .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
          .flags = detects_peer_failure_ ? std::uint32_t{UCP_EP_CLOSE_FLAG_FORCE} : 0U};
      requests.push_back(api_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &params));
    }
    const Time close_deadline = Clock::now() + kCloseTimeout;
    for (void* const request : requests) {
      if (!UCS_PTR_IS_PTR(request)) continue;
      while (api_.ucp_request_check_status(request) == UCS_INPROGRESS &&
             Clock::now() < close_deadline) {
        api_.ucp_worker_progress(worker_);
      }
      api_.ucp_request_free(request);
    }
    api_.ucp_worker_destroy(std::exchange(worker_, nullptr));
  }

  std::shared_ptr<Ucx> ucx_;
  const UcxLibrary& api_;
  bool is_over_limit_;
  // Each connection has its own worker, so that destroying it ends no other connection's transfers.
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  bool detects_peer_failure_ = false;
  int events_ = -1;
  EventFd always_ready_;
  UseUcx local_;
  std::uint64_t remote_tag_ = 0;

  void* list_request_ = nullptr;
  // The sizes that the receiver asked for. One list may serve several parts of a payload.
  std::array<std::uint32_t, kSizesPerList> requested_sizes_{};
  std::size_t next_requested_ = 0;

  std::deque<InFlightMessage> in_flight_;  // Oldest first.
  std::size_t bytes_in_flight_ = 0;
  std::size_t staged_in_flight_ = 0;
  std::array<std::vector<std::byte>, kStagingBuffers> staging_;
  std::size_t next_staging_ = 0;
};

}  // namespace

Result<std::unique_ptr<UcxTransport>> make_ucx_transport(std::shared_ptr<Ucx> ucx) {
  auto transport = std::make_unique<UcxTagTransport>(std::move(ucx));
  TIFFIN_TRY(transport->start());
  return std::unique_ptr<UcxTransport>(std::move(transport));
}

}  // namespace tiffin::transport
