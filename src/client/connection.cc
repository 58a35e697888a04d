#include "client/connection.h"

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

namespace tiffin::client {
namespace {

constexpr std::uint64_t kHelloId = 1;

Error not_a_node(std::string_view address) {
  return fail(Code::kUnavailable,
              "what listens on '{}' did not answer as a Tiffin node; check the address",
              printable(address));
}

Result<wire::Frame> greet(wire::Stream& stream, std::vector<Fd>& descriptors,
                          std::string_view address, const Deadline& deadline) {
  // No eventfd signals a cancellation yet, so this polls in short slices.
  constexpr std::chrono::milliseconds kSlice{50};
  stream.queue(kHelloId, wire::Hello{});
  stream.flush();  // If this fails, the node's reason for closing can still be read.
  while (true) {
    pollfd socket{stream.socket().get(), POLLIN, 0};
    ::poll(&socket, 1, poll_timeout(std::min(deadline.at(), Clock::now() + kSlice)));
    const bool open = stream.receive(&descriptors);
    if (const std::optional<wire::Frame> frame = stream.next_frame()) return *frame;
    if (!open || stream.oversized()) return not_a_node(address);
    TIFFIN_TRY(deadline.check(kAwaitingNode));
  }
}

Result<wire::Welcome> read_welcome(const wire::Frame& frame, std::string_view address) {
  if (frame.type == wire::Type::kRefusal) {
    if (const auto refusal = wire::decode<wire::Refusal>(frame.body)) {
      return fail(Code::kUnavailable, "the node at '{}' refused: {}", printable(address),
                  printable(refusal->message));
    }
  }
  const auto version = wire::decode<std::uint32_t>(frame.body);
  if (frame.type != wire::Type::kWelcome || !version) return not_a_node(address);
  if (*version != wire::kProtocolVersion) {
    return wire::version_mismatch(wire::kProtocolVersion, *version);
  }
  const auto welcome = wire::decode<wire::Welcome>(frame.body);
  if (!welcome) return not_a_node(address);
  return *welcome;
}

// The same variable sets a flag of `tiffin serve`, so the same values are accepted.
bool is_turned_on(const char* variable) {
  const char* const value = ::secure_getenv(variable);
  return value != nullptr &&
         std::ranges::any_of(std::array{"1", "true", "on", "yes"},
                             [&](const char* word) { return ::strcasecmp(value, word) == 0; });
}

Result<net::Terms> terms_of(const ClientOptions& options) {
  TIFFIN_LET(secret, net::secret_of(options.token));
  return net::Terms{.secret = secret,
                    .plaintext = options.plaintext || is_turned_on("TIFFIN_PLAINTEXT"),
                    .insecure = options.insecure || is_turned_on("TIFFIN_INSECURE")};
}

// A local client fully trusts its node, so it connects to the other nodes with that node's options.
net::Terms terms_of(const wire::Welcome& welcome) {
  return {.secret = welcome.secret,
          .tls = welcome.tls,
          .plaintext = welcome.plaintext,
          .insecure = welcome.secret.empty()};
}

Result<wire::Stream> dial(const std::string& address, const net::Terms& terms,
                          const Deadline& deadline) {
  TIFFIN_TRY(net::Endpoint::parse(address));
  net::Links links(terms);
  const net::Patience patience{.until = deadline.at(),
                               .given_up = [&] { return deadline.is_cancelled(); }};
  TIFFIN_LET(link, links.dial(address, patience, true));
  return std::move(*link).into_stream();
}

Result<wire::Stream> connect_locally(std::string_view address, const net::Terms& terms) {
  TIFFIN_LET(socket, wire::connect_to(address, terms.insecure));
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
  const index::Table table(index);
  std::vector<std::atomic<bool>> mapped(divide_up(arena.size(), kHugePageBytes));
  return std::make_unique<SharedStore>(SharedStore{
      std::make_shared<const Mapping>(std::move(arena)), std::move(read_only_arena),
      std::move(index), table,
      index::ReaderTable(std::move(reader_table), Bell(std::move(files[3]))), std::move(mapped)});
}

Result<std::shared_ptr<Connection>> Connection::open(std::string_view address,
                                                     const ClientOptions& options,
                                                     const Deadline& deadline) {
  const bool is_local = !address.starts_with(net::kScheme);
  const std::string on_network(is_local ? "" : address.substr(net::kScheme.size()));
  TIFFIN_LET(terms, terms_of(options));
  TIFFIN_LET(stream,
             is_local ? connect_locally(address, terms) : dial(on_network, terms, deadline));
  std::vector<Fd> files;
  TIFFIN_LET(frame, greet(stream, files, address, deadline));
  TIFFIN_LET(welcome, read_welcome(frame, address));
  TIFFIN_LET(shared,
             is_local ? SharedStore::map(std::move(files)) : std::unique_ptr<SharedStore>());
  if (is_local) terms = terms_of(welcome);
  // UCX opens an unauthenticated port, so a node's offer alone must not start it.
  if (terms.plaintext || (terms.insecure && terms.secret.empty()))
    terms.ucx = net::open_ucx_on_demand();
  TIFFIN_LET(wake, Bell::create());
  return share_within_process(std::make_unique<Connection>(std::move(stream), std::move(wake),
                                                           std::move(shared), welcome, on_network,
                                                           options, std::move(terms)));
}

Connection::Connection(wire::Stream stream, Bell wake, std::unique_ptr<SharedStore> shared,
                       const wire::Welcome& welcome, std::string address,
                       const ClientOptions& options, net::Terms terms)
    : options_(options),
      capacity_(welcome.capacity),
      pooled_(welcome.pooled),
      session_(welcome.session),
      address_(std::move(address)),
      channel_(std::move(stream), std::move(wake)),
      shared_(std::move(shared)),
      links_(std::move(terms)) {}

bool Connection::usable() const {
  if (channel_.refusing() || (shared_ && shared_->reader.dismissed())) return false;
  const index::Life life = shared_ ? index::life_of(table().header()) : index::Life::kUnknown;
  return life == index::Life::kAlive || (life == index::Life::kUnknown && !channel_.peer_hung_up());
}

std::string Connection::disconnect_reason() {
  const std::optional<Error> error = channel_.refusal();
  if (error && error->message != Channel::node_went_away().message)
    return printable(error->message);
  return is_local() ? "the node has stopped or ended the session; see its log"
                    : "the node has stopped, or the network has failed";
}

Status Connection::watch(std::function<void()> on_hang_up) {
  TIFFIN_LET(watch, HangUpWatch::start(channel_.socket(), std::move(on_hang_up)));
  watch_ = std::move(watch);
  return {};
}

void Connection::close() {
  closed_ = true;
  channel_.refuse({Code::kCancelled, "the store was closed during the call"});
}

void Connection::count_reads(const index::Tally& counts) {
  if (shared_) return shared_->reader.count(counts);
  wire::Count count;
  counts.for_each([&](index::Fate fate, const index::Amount& amount) {
    count.reads.push_back(
        {static_cast<std::uint8_t>(fate), amount.keys, amount.bytes, amount.tokens});
  });
  channel_.tell(count);
}

void Connection::count_call(const index::FinishedCall& call) {
  if (shared_) return shared_->reader.count(call);
  channel_.mention(
      wire::Count{.calls = {{static_cast<std::uint8_t>(call.operation),
                             static_cast<std::uint8_t>(call.failure), call.nanoseconds}}});
}

std::span<std::byte> Connection::for_writing(std::uint64_t offset, std::uint64_t size) {
  // Small values would pay for pages that they do not use. Above the upper bound, the copy faults
  // the pages in itself, on all its threads and where it can be cancelled.
  constexpr std::uint64_t kSmallest = 64 * kKiB;
  constexpr std::uint64_t kLargest = 64 * kMiB;
  std::byte* const arena = shared_->arena->data();
  if (size < kSmallest || size > kLargest) return {arena + offset, size};
  for (std::uint64_t page = offset / kHugePageBytes; page * kHugePageBytes < offset + size;
       ++page) {
    if (shared_->mapped[page].load(std::memory_order_relaxed)) continue;
    shared_->mapped[page].store(true, std::memory_order_relaxed);
    // A read fault maps shared memory for writing too, and maps its neighbours with it.
    const std::uint64_t start = page * kHugePageBytes;
    ::madvise(arena + start, std::min(kHugePageBytes, capacity_ - start), MADV_POPULATE_READ);
  }
  return {arena + offset, size};
}

}  // namespace tiffin::client
