#include "client/remote_reads.h"

#include <map>
#include <thread>

#include "client/gpu_streaming.h"
#include "client/streams.h"

namespace tiffin::client {
namespace {

constexpr std::chrono::seconds kFailOverAfter{1};

class RemoteReader {
 public:
  RemoteReader(Call& call, Lookup& lookup, std::span<RemoteRead> reads)
      : call_(call), lookup_(lookup), named_(call.scope().kind == KeyKind::kNamed) {
    for (RemoteRead& read : reads) pending_.push_back(&read);
  }

  Status run() {
    constexpr std::chrono::milliseconds kPause{10};
    for (unsigned looks = 1;; ++looks) {
      for (ByHolder turn = next_turn(); !turn.empty(); turn = next_turn()) TIFFIN_TRY(read(turn));
      if (pending_.empty() || (!named_ && (looks == 2 || !failure_.ok()))) return {};
      if (!failure_.ok() && looks > 1) std::this_thread::sleep_for(kPause);
      const Status going_on = call_.deadline().check("a value that keeps moving; try again");
      if (!going_on.ok()) {
        return failure_.ok() || going_on.error().code == Code::kCancelled ? going_on : failure_;
      }
      std::vector<std::size_t> positions;
      for (const RemoteRead* read : pending_) positions.push_back(read->position);
      const Status found = lookup_.look_again(positions);
      if (!found.ok())
        return failure_.ok() || found.error().code == Code::kCancelled ? found : failure_;
      std::erase_if(pending_, [&](const RemoteRead* read) { return !lookup_[read->position]; });
    }
  }

 private:
  struct Share {
    std::vector<net::Want*> wants;
    std::vector<std::uint64_t> sizes;
    bool has_fallback = false;
  };
  using ByHolder = std::map<std::uint32_t, Share>;

  // Removes the next replica from each pending read's list, and groups the reads by that node.
  ByHolder next_turn() {
    std::map<std::uint32_t, bool> is_well;
    const auto seems_well = [&](std::uint32_t node) {
      const auto [known, is_new] = is_well.try_emplace(node);
      if (is_new) {
        known->second = call_.connection().links().health(lookup_.node(node)) == net::Health::kWell;
      }
      return known->second;
    };
    ByHolder turn;
    for (RemoteRead* read : pending_) {
      std::vector<std::uint32_t>& holders = lookup_.holders(read->position);
      auto next = std::ranges::find_if(holders, seems_well);
      if (next == holders.end() && named_) next = holders.begin();
      if (next == holders.end()) continue;
      Share& share = turn[*next];
      holders.erase(next);
      share.wants.push_back(&read->want);
      share.sizes.push_back(std::min(read->want.item.room, lookup_[read->position].size));
      share.has_fallback = share.has_fallback || !holders.empty();
    }
    return turn;
  }

  Status read(const ByHolder& turn) {
    const Clock::duration brief =
        std::min<Clock::duration>(kFailOverAfter, (call_.deadline().at() - Clock::now()) / 2);
    GpuStreamer streamer(call_);
    net::Receiver receiver;
    if (call_.device() != nullptr) receiver = std::bind_front(&GpuStreamer::receive, &streamer);
    std::vector<Errand> errands;
    for (const auto& [node, share] : turn) {
      std::size_t first = 0;
      for (const std::size_t end : cut_for_streams(call_.connection(), share.sizes)) {
        Errand& errand = errands.emplace_back(Errand{lookup_.node(node)});
        if (share.has_fallback || !named_) errand.silence = brief;
        for (std::size_t i = first; i < end; ++i) errand.bytes += share.sizes[i];
        errand.exchange =
            [this, &receiver,
             wants = std::span(share.wants).subspan(first, end - first)](net::Link& link) {
              return net::read_values(link, call_.scope(), wants, false, receiver);
            };
        first = end;
      }
    }
    TIFFIN_TRY(run_errands(call_.connection(), call_.deadline(), errands));
    TIFFIN_TRY(streamer.gpu_status());
    for (const Errand& errand : errands) {
      // A timeout is less informative than an earlier error.
      if (!errand.outcome.ok() &&
          (failure_.ok() || errand.outcome.error().code != Code::kTimeout)) {
        failure_ = errand.outcome;
      }
    }
    std::erase_if(pending_, [](const RemoteRead* read) { return read->want.size != 0; });
    return {};
  }

  Call& call_;
  Lookup& lookup_;
  bool named_;
  std::vector<RemoteRead*> pending_;
  Status failure_;  // The latest error.
};

}  // namespace

Status read_remotely(Call& call, Lookup& lookup, std::span<RemoteRead> reads) {
  return RemoteReader(call, lookup, reads).run();
}

Status stage_remotely(Call& call, Lookup& lookup, std::span<const std::size_t> positions) {
  for (std::vector<std::size_t> left(positions.begin(), positions.end()); !left.empty();) {
    std::uint64_t total = 0;
    // Capping the sum keeps it from wrapping, and an allocation of that size fails anyway.
    for (const std::size_t i : left)
      total = std::min(total + footprint(lookup[i].size), UINT64_MAX / 2);
    TIFFIN_LET(staging, make_staging(total));
    std::vector<Target> buffers;
    buffers.reserve(left.size());
    std::vector<RemoteRead> reads;
    std::byte* next = staging.get();
    for (const std::size_t i : left) {
      const Target& buffer = buffers.emplace_back(Target{next, lookup[i].size});
      reads.push_back({i, {{.key = lookup.key(i), .room = buffer.size()}, {&buffer, 1}}});
      next += footprint(buffer.size());
    }
    TIFFIN_TRY(read_remotely(call, lookup, reads));
    left.clear();
    for (const auto& [i, want] : reads) {
      const bool named = call.scope().kind == KeyKind::kNamed;
      if (want.size == 0 || (!named && want.size != want.item.room)) {
        lookup.release(i);
      } else if (want.size <= want.item.room) {
        lookup.arrive(i, {staging, want.buffer[0].data}, want.size);
      } else {
        // The value was replaced by a larger one.
        TIFFIN_TRY(call.deadline().check("a value that keeps growing; try again"));
        lookup.arrive(i, nullptr, want.size);
        left.push_back(i);
      }
    }
  }
  return {};
}

}  // namespace tiffin::client
