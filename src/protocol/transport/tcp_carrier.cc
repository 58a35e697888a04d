// Transfers payloads over a connection's own TCP socket.
#include <algorithm>
#include <climits>

#include "protocol/transport/link.h"
#include "util/kernels/hash.h"
#include "util/sizes.h"

namespace tiffin::net {
namespace {

// The checksum and the socket alternate on chunks of this size, so the second finds them in cache.
constexpr std::size_t kTurnBytes = 512 * kKiB;
// Shorter ranges are cheaper to copy than to send with sendfile.
constexpr std::size_t kShortestLoanBytes = 32 * kKiB;

// Splits a payload into chunks, and merges adjacent ranges.
class Turns {
 public:
  explicit Turns(const Payload& payload) : left_(payload.stretches()) {}

  // Returns an empty list at the end.
  std::vector<iovec> next() {
    std::vector<iovec> turn;
    for (std::size_t room = kTurnBytes; room > 0 && !left_.empty() && turn.size() < IOV_MAX;) {
      const std::size_t taken = std::min(room, left_[0].iov_len - offset_);
      std::byte* const start = static_cast<std::byte*>(left_[0].iov_base) + offset_;
      if (!turn.empty() && std::to_address(bytes_of(turn.back()).end()) == start) {
        turn.back().iov_len += taken;
      } else {
        turn.push_back({start, taken});
      }
      room -= taken;
      offset_ += taken;
      if (offset_ == left_[0].iov_len) {
        left_ = left_.subspan(1);
        offset_ = 0;
      }
    }
    return turn;
  }

 private:
  std::span<const iovec> left_;
  std::size_t offset_ = 0;
};

class TcpCarrier final : public Carrier {
 public:
  Status send(Link& link, const Payload& payload, kernels::RunningHash& sum) override {
    Turns turns(payload);
    for (std::vector<iovec> turn = turns.next(); !turn.empty(); turn = turns.next()) {
      for (const iovec& stretch : turn) sum.add(bytes_of(stretch));
      if (payload.backing.file < 0 || link.is_encrypted() ||
          turn.size() > kTurnBytes / kShortestLoanBytes) {
        TIFFIN_TRY(link.write_all(turn));
        continue;
      }
      for (const iovec& stretch : turn) TIFFIN_TRY(link.lend(stretch, payload.backing));
    }
    return {};
  }

  Status receive(Link& link, const Payload& payload, kernels::RunningHash& sum) override {
    Turns turns(payload);
    for (std::vector<iovec> turn = turns.next(); !turn.empty(); turn = turns.next()) {
      std::vector<iovec> unread = turn;
      TIFFIN_TRY(link.read_all(unread));
      for (const iovec& stretch : turn) sum.add(bytes_of(stretch));
    }
    return {};
  }
};

}  // namespace

std::unique_ptr<Carrier> make_tcp_carrier() { return std::make_unique<TcpCarrier>(); }

}  // namespace tiffin::net
