#include "client/connection.h"

#include <poll.h>
#include <sys/mman.h>

#include "index/liveness.h"
#include "wire/socket.h"

namespace tiffin::client {
namespace {

constexpr std::uint64_t kHelloId = 1;

Error not_a_node(std::string_view address) {
  return fail(Code::kUnavailable,
              "what listens on '{}' did not answer as a Tiffin node; check the path",
              printable(address));
}

Result<wire::Frame> greet(wire::Stream& stream, std::vector<Fd>& descriptors,
                          std::string_view address, const Deadline& deadline) {
  // Nothing rings for a cancellation yet, so the wait is in slices.
  constexpr std::chrono::milliseconds kSlice{50};
  stream.queue(kHelloId, wire::Hello{});
  stream.flush();  // A node that has refused us already has left its reason to be read.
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
  const auto welcome = wire::decode<wire::Welcome>(frame.body);
  if (frame.type != wire::Type::kWelcome || !welcome) return not_a_node(address);
  if (welcome->version != wire::kProtocolVersion) {
    return fail(Code::kUnavailable,
                "the client speaks protocol version {} and the node speaks version {}; install the "
                "same release on both",
                wire::kProtocolVersion, welcome->version);
  }
  return *welcome;
}

}  // namespace

Result<std::shared_ptr<Connection>> Connection::open(std::string_view address,
                                                     const ClientOptions& options,
                                                     const Deadline& deadline) {
  TIFFIN_LET(socket, wire::connect_to(address));
  wire::Stream stream(std::move(socket));
  std::vector<Fd> files;
  TIFFIN_LET(frame, greet(stream, files, address, deadline));
  TIFFIN_LET(welcome, read_welcome(frame, address));
  if (files.size() != wire::Welcome::kDescriptors) {
    return fail(Code::kUnavailable,
                "the node's shared memory did not arrive; raise the limit with `ulimit -n`");
  }
  TIFFIN_LET(arena, Mapping::map(files[0], Access::kReadWrite));
  TIFFIN_LET(read_only_arena, Mapping::map(files[0], Access::kRead));
  TIFFIN_LET(index, Mapping::map(files[1], Access::kRead));
  TIFFIN_LET(reader_table, Mapping::map(files[2], Access::kReadWrite));
  TIFFIN_LET(wake, Bell::create());
  // A put that comes before the node's pre-faulting then gets huge pages too.
  ::madvise(arena.data(), arena.size(), MADV_HUGEPAGE);
  Memory memory{std::move(arena), std::move(read_only_arena), std::move(index),
                std::move(reader_table)};
  return share_within_process(
      std::make_unique<Connection>(std::move(stream), std::move(wake), std::move(memory),
                                   Bell(std::move(files[3])), welcome.capacity, options));
}

Connection::Connection(wire::Stream stream, Bell wake, Memory memory, Bell node_bell,
                       std::uint64_t capacity, const ClientOptions& options)
    : options_(options),
      capacity_(capacity),
      channel_(std::move(stream), std::move(wake)),
      memory_(std::move(memory)),
      table_(memory_.index),
      reader_(std::move(memory_.reader_table), std::move(node_bell)),
      mapped_(divide_up(capacity, kHugePageBytes)) {}

bool Connection::usable() const {
  if (channel_.refusing() || reader_.dismissed()) return false;
  const index::Life life = index::life_of(table_.header());
  return life == index::Life::kAlive || (life == index::Life::kUnknown && !channel_.peer_hung_up());
}

std::span<std::byte> Connection::for_writing(std::uint64_t offset, std::uint64_t size) {
  // Small values would pay for pages that they do not use. Past the upper bound the copy faults
  // the pages in itself, on all its threads and within reach of a cancellation.
  constexpr std::uint64_t kSmallest = 64 * kKiB;
  constexpr std::uint64_t kLargest = 64 * kMiB;
  std::byte* const arena = memory_.arena.data();
  if (size < kSmallest || size > kLargest) return {arena + offset, size};
  for (std::uint64_t page = offset / kHugePageBytes; page * kHugePageBytes < offset + size;
       ++page) {
    if (mapped_[page].load(std::memory_order_relaxed)) continue;
    mapped_[page].store(true, std::memory_order_relaxed);
    // A read fault maps shared memory for writing too, and maps its neighbours with it.
    const std::uint64_t start = page * kHugePageBytes;
    ::madvise(arena + start, std::min(kHugePageBytes, capacity_ - start), MADV_POPULATE_READ);
  }
  return {arena + offset, size};
}

}  // namespace tiffin::client
