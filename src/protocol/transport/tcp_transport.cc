// Transfers payloads over a connection's own TCP socket.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <utility>

#include "protocol/transport/connection.h"
#include "util/kernels/hash.h"
#include "util/sizes.h"

namespace tiffin::transport {
namespace {

// The checksum and the socket alternate on chunks of this size, so the second finds them in cache.
constexpr std::size_t kChunkBytes = 512 * kKiB;
// Shorter ranges are cheaper to copy than to send with sendfile.
constexpr std::size_t kMinSendfileBytes = 32 * kKiB;

// Splits a payload into chunks, and merges adjacent ranges.
class ChunkCursor {
 public:
  explicit ChunkCursor(const Payload& payload) : remaining_(payload.iovecs()) {}

  // Returns an empty list at the end.
  std::vector<iovec> next() {
    std::vector<iovec> chunk;
    for (std::size_t free_bytes = kChunkBytes;
         free_bytes > 0 && !remaining_.empty() && chunk.size() < IOV_MAX;) {
      const std::size_t taken = std::min(free_bytes, remaining_[0].iov_len - offset_);
      append_or_join(chunk, {static_cast<std::byte*>(remaining_[0].iov_base) + offset_, taken});
      free_bytes -= taken;
      offset_ += taken;
      if (offset_ == remaining_[0].iov_len) {
        remaining_ = remaining_.subspan(1);
        offset_ = 0;
      }
    }
    return chunk;
  }

 private:
  std::span<const iovec> remaining_;
  std::size_t offset_ = 0;
};

// Sets an option that only saves CPU time, so a failure does not matter.
void tune_socket(const Connection& connection, int level, int option, std::size_t value) {
  const Fd& socket = connection.socket().descriptor;
  const auto number = static_cast<int>(value);
  if (socket.valid()) ::setsockopt(socket.get(), level, option, &number, sizeof number);
}

class TcpTransport final : public PayloadTransport {
 public:
  Status send(Connection& connection, const Payload& payload,
              kernels::RunningHash& checksum) override {
    // Without the cork, the end of each write goes out as a short packet of its own.
    const bool corks = payload.bytes() > kChunkBytes;
    if (corks) tune_socket(connection, IPPROTO_TCP, TCP_CORK, 1);
    ChunkCursor chunks(payload);
    for (std::vector<iovec> chunk = chunks.next(); !chunk.empty(); chunk = chunks.next()) {
      for (const iovec& iov : chunk) checksum.add(bytes_of(iov));
      if (payload.backing.file < 0 || connection.is_encrypted() ||
          chunk.size() > kChunkBytes / kMinSendfileBytes) {
        TIFFIN_TRY(connection.write_all(chunk));
        continue;
      }
      for (const iovec& iov : chunk) TIFFIN_TRY(connection.send_from_file(iov, payload.backing));
    }
    if (corks) tune_socket(connection, IPPROTO_TCP, TCP_CORK, 0);
    return {};
  }

  Status receive(Connection& connection, const Payload& payload,
                 kernels::RunningHash& checksum) override {
    ChunkCursor chunks(payload);
    std::uint64_t later_bytes = payload.bytes();
    std::size_t low_water = 1;
    for (std::vector<iovec> chunk = chunks.next(); !chunk.empty(); chunk = chunks.next()) {
      // While a whole further chunk is certain to arrive, a wait ends once for each chunk instead
      // of for each packet. TLS buffers bytes of its own, so it gives no such certainty.
      for (const iovec& iov : chunk) later_bytes -= iov.iov_len;
      const std::size_t wanted =
          later_bytes >= kChunkBytes && !connection.is_encrypted() ? kChunkBytes : 1;
      if (std::exchange(low_water, wanted) != wanted)
        tune_socket(connection, SOL_SOCKET, SO_RCVLOWAT, wanted);
      std::vector<iovec> unread = chunk;
      TIFFIN_TRY(connection.read_all(unread));
      for (const iovec& iov : chunk) checksum.add(bytes_of(iov));
    }
    return {};
  }
};

}  // namespace

std::unique_ptr<PayloadTransport> make_tcp_transport() { return std::make_unique<TcpTransport>(); }

}  // namespace tiffin::transport
