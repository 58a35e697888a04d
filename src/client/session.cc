#include "client/session.h"

#include <poll.h>
#include <strings.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "protocol/shm/liveness.h"
#include "protocol/transport/endpoint.h"
#include "protocol/transport/secret.h"
#include "protocol/wire/socket.h"
#include "util/blocking.h"

namespace tiffin::client {
namespace {

constexpr std::uint64_t kHelloId = 1;

Error not_a_node_error(std::string_view address) {
  return fail(Code::kUnavailable,
              "what listens on '{}' did not answer as a Tiffin node; check the address",
              printable(address));
}

Result<wire::Frame> exchange_hello(wire::Stream& stream, std::vector<Fd>& descriptors,
                                   std::string_view address, const std::string& secret,
                                   const Deadline& deadline) {
  // No eventfd signals a cancellation yet, so this polls in short slices.
  constexpr std::chrono::milliseconds kSlice{50};
  stream.queue(kHelloId, wire::HelloWithToken{{}, transport::key_id_of(secret)});
  stream.flush();  // If this fails, the node's reason for closing can still be read.
  while (true) {
    pollfd socket{stream.socket().get(), POLLIN, 0};
    poll_until({&socket, 1}, std::min(deadline.expiry(), Clock::now() + kSlice));
    const bool open = stream.receive(&descriptors);
    if (const std::optional<wire::Frame> frame = stream.next_frame()) return *frame;
    if (!open || stream.oversized()) return not_a_node_error(address);
    TIFFIN_TRY(deadline.check(kAwaitingNode));
  }
}

Result<wire::Welcome> read_welcome(const wire::Frame& frame, std::string_view address) {
  if (frame.type == wire::Type::kErrorReply) {
    if (const auto error_reply = wire::decode<wire::ErrorReply>(frame.body)) {
      return fail(Code::kUnavailable, "the node at '{}' refused: {}", printable(address),
                  printable(error_reply->message));
    }
  }
  const auto version = wire::decode<std::uint32_t>(frame.body);
  if (frame.type != wire::Type::kWelcome || !version) return not_a_node_error(address);
  if (*version != wire::kProtocolVersion) {
    return wire::version_mismatch(wire::kProtocolVersion, *version);
  }
  const auto welcome = wire::decode<wire::Welcome>(frame.body);
  if (!welcome) return not_a_node_error(address);
  return *welcome;
}

// The same variable sets a flag of `tiffin serve`, so the same values are accepted.
bool is_env_enabled(const char* variable) {
  const char* const value = ::secure_getenv(variable);
  return value != nullptr &&
         std::ranges::any_of(std::array{"1", "true", "on", "yes"},
                             [&](const char* word) { return ::strcasecmp(value, word) == 0; });
}

Result<transport::ConnectionOptions> connection_options_for(const ClientOptions& options) {
  TIFFIN_LET(tokens, options.token_file.empty() ? std::vector{options.token}
                                                : transport::read_tokens(options.token_file));
  TIFFIN_LET(secret, transport::secret_of(tokens[0]));
  return transport::ConnectionOptions{
      .secret = secret,
      .plaintext = options.plaintext || is_env_enabled("TIFFIN_PLAINTEXT"),
      .insecure = options.insecure || is_env_enabled("TIFFIN_INSECURE")};
}

// A local client fully trusts its node, so it connects to the other nodes with that node's options.
transport::ConnectionOptions connection_options_for(const wire::Welcome& welcome) {
  return {.secret = welcome.secret,
          .tls = welcome.tls,
          .plaintext = welcome.plaintext,
          .insecure = welcome.secret.empty()};
}

Result<wire::Stream> dial(const std::string& address,
                          const transport::ConnectionOptions& connection_options,
                          const Deadline& deadline) {
  TIFFIN_TRY(transport::Endpoint::parse(address));
  transport::ConnectionPool connection_pool(connection_options);
  const transport::Timeouts timeouts{.deadline = deadline.expiry(),
                                     .is_cancelled = [&] { return deadline.is_cancelled(); }};
  TIFFIN_LET(connection, connection_pool.dial(address, timeouts, true));
  return std::move(*connection).into_stream();
}

Result<wire::Stream> connect_locally(std::string_view address,
                                     const transport::ConnectionOptions& connection_options) {
  TIFFIN_LET(socket, wire::connect_to(address, connection_options.insecure));
  return wire::Stream(std::move(socket));
}

}  // namespace

Result<std::unique_ptr<SharedStore>> SharedStore::map(std::vector<Fd> files) {
  if (files.size() != wire::Welcome::kDescriptors) {
    return fail(Code::kUnavailable,
                "the node's shared memory did not arrive; raise the limit with `ulimit -n`");
  }
  TIFFIN_LET(arena, Mapping::map(files[0], Access::kReadWrite));
  TIFFIN_LET(read_only_arena, Mapping::map(files[0], Access::kRead));
  TIFFIN_LET(index, Mapping::map(files[1], Access::kRead));
  TIFFIN_LET(reader_table, Mapping::map(files[2], Access::kReadWrite));
  // A put that comes before the node's pre-faulting then gets huge pages too.
  ::madvise(arena.data(), arena.size(), MADV_HUGEPAGE);
  const shm::Table table(index);
  std::vector<std::atomic<bool>> mapped(divide_up(arena.size(), kHugePageBytes));
  return std::make_unique<SharedStore>(SharedStore{
      std::make_shared<const Mapping>(std::move(arena)), std::move(read_only_arena),
      std::move(index), table,
      shm::ReaderTable(std::move(reader_table), EventFd(std::move(files[3]))), std::move(mapped)});
}

Result<std::shared_ptr<Session>> Session::open(std::string_view address,
                                               const ClientOptions& options,
                                               const Deadline& deadline) {
  const bool is_local = !address.starts_with(transport::kScheme);
  const std::string network_address(is_local ? "" : address.substr(transport::kScheme.size()));
  TIFFIN_LET(connection_options, connection_options_for(options));
  TIFFIN_LET(stream, is_local ? connect_locally(address, connection_options)
                              : dial(network_address, connection_options, deadline));
  std::vector<Fd> files;
  TIFFIN_LET(frame, exchange_hello(stream, files, address, connection_options.secret, deadline));
  TIFFIN_LET(welcome, read_welcome(frame, address));
  if (is_local && !welcome.redirect.empty())
    return open(std::string(transport::kScheme) + welcome.redirect, options, deadline);
  TIFFIN_LET(shared,
             is_local ? SharedStore::map(std::move(files)) : std::unique_ptr<SharedStore>());
  if (is_local) connection_options = connection_options_for(welcome);
  // UCX opens an unauthenticated port, so a node's offer alone must not start it.
  if (connection_options.plaintext ||
      (connection_options.insecure && connection_options.secret.empty()))
    connection_options.ucx = transport::open_ucx_on_demand();
  TIFFIN_LET(wake, EventFd::create());
  return make_fork_safe_shared(
      std::make_unique<Session>(std::move(stream), std::move(wake), std::move(shared), welcome,
                                network_address, options, std::move(connection_options)));
}

Session::Session(wire::Stream stream, EventFd wake, std::unique_ptr<SharedStore> shared,
                 const wire::Welcome& welcome, std::string address, const ClientOptions& options,
                 transport::ConnectionOptions connection_options)
    : options_(options),
      capacity_(welcome.capacity),
      clustered_(welcome.clustered),
      has_object_store_(welcome.has_object_store),
      session_id_(welcome.session),
      address_(std::move(address)),
      tenant_(welcome.tenant),
      secret_epoch_(welcome.secret_epoch),
      channel_(std::move(stream), std::move(wake)),
      shared_(std::move(shared)),
      connection_pool_(std::move(connection_options)) {}

bool Session::usable() const {
  if (channel_.has_failed() || (shared_ && shared_->reader.is_rejected())) return false;
  const shm::Liveness liveness =
      shared_ ? shm::liveness_of(table().header()) : shm::Liveness::kUnknown;
  return liveness == shm::Liveness::kAlive ||
         (liveness == shm::Liveness::kUnknown && !channel_.peer_hung_up());
}

std::string Session::disconnect_reason() {
  const std::optional<Error> error = channel_.failure();
  if (error && error->message != Channel::disconnected_error().message)
    return printable(error->message);
  return is_local() ? "the node has stopped or ended the session; see its log"
                    : "the node has stopped, or the network has failed";
}

Status Session::watch(std::function<void()> on_hang_up) {
  TIFFIN_LET(watch, HangUpWatch::start(channel_.socket(), std::move(on_hang_up)));
  watch_ = std::move(watch);
  return {};
}

void Session::close() {
  closed_ = true;
  channel_.fail_requests({Code::kCancelled, "the store was closed during the call"});
}

Status Session::refresh_secret(const Deadline& deadline) {
  if (!is_local() || table().header().secret_epoch.get() == secret_epoch_) return {};
  TIFFIN_LET(reply, channel_.send_request(channel_.new_id(), wire::GetSecret{}, deadline));
  // A reply that another thread has overtaken leaves an old epoch, so the next call asks again.
  const std::scoped_lock lock(secret_mutex_);
  connection_pool_.set_secret(reply.secret);
  secret_epoch_ = reply.epoch;
  return {};
}

void Session::count_reads(std::string_view ns, const shm::ReadCounters& counts) {
  if (shared_ && shared_->reader.count(without_salt(ns), counts)) return;
  wire::Count count{.namespace_name = ns};
  counts.for_each([&](shm::LookupResult result, const shm::ReadAmount& amount) {
    count.reads.push_back(
        {static_cast<std::uint8_t>(result), amount.keys, amount.bytes, amount.tokens});
  });
  channel_.send(count);
}

void Session::count_call(const shm::FinishedCall& call) {
  if (shared_) return shared_->reader.count(call);
  channel_.send_buffered(
      wire::Count{.calls = {{static_cast<std::uint8_t>(call.operation),
                             static_cast<std::uint8_t>(call.failure), call.nanoseconds}}});
}

void Session::map_pages(std::uint64_t offset, std::uint64_t size) {
  // Beyond this, the copy faults the pages in itself, on all its threads and where it can be
  // cancelled.
  constexpr std::uint64_t kMaxBytes = 64 * kMiB;
  if (size > kMaxBytes) return;
  for (std::uint64_t page = offset / kHugePageBytes; page * kHugePageBytes < offset + size;
       ++page) {
    if (shared_->mapped[page].load(std::memory_order_relaxed)) continue;
    shared_->mapped[page].store(true, std::memory_order_relaxed);
    const std::uint64_t start = page * kHugePageBytes;
    const std::span range(shared_->arena->data() + start,
                          std::min(kHugePageBytes, capacity_ - start));
    if (is_faulted_in(range)) {
      // A read fault maps shared memory for writing too, and maps its neighbours with it.
      ::madvise(range.data(), range.size(), MADV_POPULATE_READ);
    } else {
      // The put has overtaken the node's pre-faulting. Ordinary faults would take ten times as
      // long, and leave the range on small pages.
      fault_in(range);
    }
  }
}

}  // namespace tiffin::client
