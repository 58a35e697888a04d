#include "net/ucx.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <sstream>

#include "base/random.h"
#include "base/sizes.h"
#include "kernels/hash.h"
#include "net/link.h"
#include "net/ucx_library.h"

namespace tiffin::net {

class Ucx {
 public:
  explicit Ucx(const UcxLibrary& library) : api(library) {}
  Ucx(const Ucx&) = delete;
  Ucx& operator=(const Ucx&) = delete;
  ~Ucx() {
    if (registration != nullptr) api.ucp_mem_unmap(context, registration);
    if (context != nullptr) api.ucp_cleanup(context);
  }

  Status check(ucs_status_t status, std::string_view action) const {
    if (status == UCS_OK) return {};
    return fail(Code::kUnavailable, "UCX cannot {}: {}; check `ucx_info -d` and `ulimit -l`",
                action, api.ucs_status_string(status));
  }

  const UcxLibrary& api;
  ucp_context_h context = nullptr;
  std::span<std::byte> arena;
  ucp_mem_h registration = nullptr;
};

namespace {

constexpr std::size_t kMaxMessagesInFlight = 16;

// Whether UCX_TLS leaves UCX no way to another host.
bool only_shares_memory() {
  constexpr std::array<std::string_view, 9> kLocal{"self", "sm",  "shm",  "mm",   "posix",
                                                   "sysv", "cma", "knem", "xpmem"};
  const char* const chosen = ::secure_getenv("UCX_TLS");
  std::istringstream names(chosen != nullptr ? chosen : "all");
  for (std::string name; std::getline(names, name, ',');) {
    if (std::ranges::count(kLocal, name) == 0) return false;
  }
  return true;
}

// A large value is cut, so that it shows progress.
std::vector<std::vector<iovec>> messages_of(const Payload& payload) {
  std::vector<std::vector<iovec>> messages;
  for (std::size_t value = 0; value < payload.count(); ++value) {
    std::size_t room = 0;
    for (iovec left : payload.value(value)) {
      while (left.iov_len > 0) {
        if (room == 0) messages.emplace_back(), room = kMaxMessageBytes;
        const std::size_t taken = std::min(room, left.iov_len);
        messages.back().push_back({left.iov_base, taken});
        left = {static_cast<std::byte*>(left.iov_base) + taken, left.iov_len - taken};
        room -= taken;
      }
    }
  }
  return messages;
}

class TagCarrier final : public UcxCarrier {
 public:
  explicit TagCarrier(std::shared_ptr<Ucx> ucx) : ucx_(std::move(ucx)), api_(ucx_->api) {}
  TagCarrier(const TagCarrier&) = delete;
  TagCarrier& operator=(const TagCarrier&) = delete;
  ~TagCarrier() override { close(); }

  Status start() {
    TIFFIN_LET(bell, Bell::create());
    always_ready_ = std::move(bell);
    always_ready_.ring();
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    TIFFIN_TRY(ucx_->check(api_.ucp_worker_create(ucx_->context, &params, &worker_), "start"));
    TIFFIN_TRY(ucx_->check(api_.ucp_worker_get_efd(worker_, &events_), "wait for events"));
    ucp_address_t* address = nullptr;
    std::size_t size = 0;
    TIFFIN_TRY(ucx_->check(api_.ucp_worker_get_address(worker_, &address, &size), "name itself"));
    ours_ = {std::string(reinterpret_cast<const char*>(address), size), random_word(),
             only_shares_memory()};
    api_.ucp_worker_release_address(worker_, address);
    return {};
  }

  UseUcx introduction() const override { return ours_; }

  Status connect(const UseUcx& theirs) override {
    if (theirs.worker.empty()) return invalid("the UCX address is empty");
    their_tag_ = theirs.tag;
    // UCX's shared memory cannot watch a peer.
    const bool watches = !ours_.only_shares_memory && !theirs.only_shares_memory;
    const ucp_ep_params_t params{
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(theirs.worker.data()),
        .err_mode = watches ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE,
        // The socket and the requests tell of a peer that has gone.
        .err_handler = {[](void*, ucp_ep_h, ucs_status_t) {}, nullptr}};
    return ucx_->check(api_.ucp_ep_create(worker_, &params, &endpoint_), "reach the other end");
  }

  Status send(Link& link, const Payload& payload, kernels::RunningHash& sum) override {
    return move(link, payload, sum,
                [&](void* buffer, std::size_t count, ucp_request_param_t& params) {
                  return api_.ucp_tag_send_nbx(endpoint_, buffer, count, their_tag_, &params);
                });
  }

  Status receive(Link& link, const Payload& payload, kernels::RunningHash& sum) override {
    return move(
        link, payload, sum, [&](void* buffer, std::size_t count, ucp_request_param_t& params) {
          return api_.ucp_tag_recv_nbx(worker_, buffer, count, ours_.tag, ~ucp_tag_t{0}, &params);
        });
  }

  int prepare_to_sleep() override {
    if (worker_ == nullptr) return -1;
    bool worked = false;
    do {
      while (api_.ucp_worker_progress(worker_) != 0) worked = true;
    } while (api_.ucp_worker_arm(worker_) == UCS_ERR_BUSY);
    // A request may have ended just now, and no event will say so.
    return worked && !requests_.empty() ? always_ready_.fd().get() : events_;
  }

 private:
  template <class Post>
  Status move(Link& link, const Payload& payload, kernels::RunningHash& sum, Post post) {
    static_assert(sizeof(iovec) == sizeof(ucp_dt_iov_t));
    std::vector<std::vector<iovec>> messages = messages_of(payload);
    Status moved;
    for (std::size_t done = 0; done < messages.size() && moved.ok(); ++done) {
      while (requests_.size() < std::min(kMaxMessagesInFlight, messages.size() - done)) {
        std::vector<iovec>& next = messages[done + requests_.size()];
        ucp_request_param_t params = params_for(next);
        requests_.push_back(next.size() == 1 ? post(next[0].iov_base, next[0].iov_len, params)
                                             : post(next.data(), next.size(), params));
      }
      moved = finish_oldest(link);
      for (std::size_t at = 0; moved.ok() && at < messages[done].size(); ++at) {
        sum.add(bytes_of(messages[done][at]));
        moved = link.note_progress(messages[done][at].iov_len);
      }
    }
    if (moved.ok()) return {};
    close();
    return moved.error();
  }

  ucp_request_param_t params_for(std::span<const iovec> message) const {
    ucp_request_param_t params{};
    const auto* const start = static_cast<const std::byte*>(message[0].iov_base);
    if (message.size() > 1) {
      params.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
      params.datatype = ucp_dt_make_iov();
    } else if (start >= ucx_->arena.data() && start < ucx_->arena.data() + ucx_->arena.size()) {
      params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
      params.memh = ucx_->registration;
    }
    return params;
  }

  Status finish_oldest(Link& link) {
    void* const request = requests_.front();
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
      while ((status = api_.ucp_request_check_status(request)) == UCS_INPROGRESS) {
        if (api_.ucp_worker_progress(worker_) != 0) continue;
        TIFFIN_LET(events, link.sleep(POLLRDHUP));
        if (events != 0) return ucx_->check(UCS_ERR_CONNECTION_RESET, "move a payload");
      }
      api_.ucp_request_free(request);
    }
    requests_.pop_front();
    return ucx_->check(status, "move a payload");
  }

  // Only the receiver's worker writes into its memory, so nothing does after this.
  void close() {
    if (worker_ == nullptr) return;
    for (void* const request : requests_) {
      if (UCS_PTR_IS_PTR(request)) api_.ucp_request_cancel(worker_, request);
    }
    if (endpoint_ != nullptr) {
      const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
      requests_.push_back(api_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &force));
    }
    const Time give_up = Clock::now() + std::chrono::milliseconds(20);
    for (void* const request : std::exchange(requests_, {})) {
      if (!UCS_PTR_IS_PTR(request)) continue;
      while (api_.ucp_request_check_status(request) == UCS_INPROGRESS && Clock::now() < give_up) {
        api_.ucp_worker_progress(worker_);
      }
      api_.ucp_request_free(request);
    }
    api_.ucp_worker_destroy(std::exchange(worker_, nullptr));
  }

  std::shared_ptr<Ucx> ucx_;
  const UcxLibrary& api_;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  int events_ = -1;
  Bell always_ready_;
  UseUcx ours_;
  std::uint64_t their_tag_ = 0;
  std::deque<void*> requests_;  // Oldest first.
};

// The environment's UCX_ variables come first.
void configure(const UcxLibrary& api, ucp_config_t* config, bool local_only) {
  const auto set = [&](const std::string& name, const char* value, std::size_t skip = 0) {
    if (::secure_getenv(("UCX_" + name).c_str()) == nullptr)
      api.ucp_config_modify(config, &name[skip], value);
  };
  // The receiver fetches large messages itself, so that it can also stop doing so.
  api.ucp_config_modify(config, "RNDV_SCHEME", "get_zcopy");
  if (only_shares_memory()) return;
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  api.ucp_get_version(&major, &minor, &release);
  // Older ones take a transport's settings without its name.
  const std::size_t skip = major == 1 && minor < 16 ? std::string_view("TCP_").size() : 0;
  set("TCP_TX_SEG_SIZE", "1M", skip);
  set("TCP_RX_SEG_SIZE", "1M", skip);
  if (local_only) set("NET_DEVICES", "lo");
}

}  // namespace

Result<std::shared_ptr<Ucx>> open_ucx(std::span<std::byte> arena, bool local_only) {
  TIFFIN_LET(api, UcxLibrary::load());
  auto ucx = std::make_shared<Ucx>(*api);
  ucp_config_t* config = nullptr;
  TIFFIN_TRY(ucx->check(api->ucp_config_read(nullptr, nullptr, &config), "read its settings"));
  configure(*api, config, local_only);
  const ucp_params_t params{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  const ucs_status_t started =
      api->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &ucx->context);
  api->ucp_config_release(config);
  TIFFIN_TRY(ucx->check(started, "start"));
  if (arena.empty()) return ucx;
  const ucp_mem_map_params_t mapping{
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
      .address = arena.data(),
      .length = arena.size()};
  TIFFIN_TRY(ucx->check(api->ucp_mem_map(ucx->context, &mapping, &ucx->registration),
                        "register the node's memory"));
  ucx->arena = arena;
  return ucx;
}

UcxSource open_ucx_on_demand() {
  struct Once {
    std::once_flag flag;
    Result<std::shared_ptr<Ucx>> ucx;
  };
  return [once = std::make_shared<Once>()](bool local_only) {
    std::call_once(once->flag, [&] { once->ucx = open_ucx({}, local_only); });
    return once->ucx;
  };
}

Result<std::unique_ptr<UcxCarrier>> make_ucx_carrier(std::shared_ptr<Ucx> ucx) {
  auto carrier = std::make_unique<TagCarrier>(std::move(ucx));
  TIFFIN_TRY(carrier->start());
  return std::unique_ptr<UcxCarrier>(std::move(carrier));
}

}  // namespace tiffin::net
