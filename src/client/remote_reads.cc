#include "client/remote_reads.h"

#include <map>

#include "client/gpu_streaming.h"
#include "client/striped_reads.h"
#include "util/blocking.h"

namespace tiffin::client {
namespace {

constexpr std::chrono::seconds kFailoverTimeout{1};

class RemoteReader {
 public:
  RemoteReader(Call& call, Lookup& lookup, std::span<RemoteRead> reads)
      : call_(call), lookup_(lookup), named_(call.scope().kind == KeyKind::kNamed) {
    for (RemoteRead& read : reads) pending_.push_back(&read);
  }

  Status run() {
    constexpr std::chrono::milliseconds kPause{10};
    for (unsigned attempts = 1;; ++attempts) {
      for (ReadsByNode round = next_round(); !round.empty(); round = next_round())
        TIFFIN_TRY(read(round));
      if (pending_.empty() || (!named_ && (attempts == 2 || has_no_other_replicas()))) return {};
      if (!failure_.ok() && attempts > 1) sleep_for(kPause);
      const Status status = call_.deadline().check("a value that keeps moving; try again");
      if (!status.ok()) return give_up(status);
      std::vector<std::size_t> key_indices;
      for (const RemoteRead* read : pending_) key_indices.push_back(read->key_index);
      const Status found = lookup_.refresh_locations(key_indices);
      if (!found.ok()) return give_up(found);
      std::erase_if(pending_, [&](const RemoteRead* read) { return !lookup_[read->key_index]; });
    }
  }

 private:
  struct NodeReads {
    std::vector<RemoteRead*> reads;
    std::uint64_t bytes = 0;
    bool has_fallback = false;
  };
  using ReadsByNode = std::map<std::uint32_t, NodeReads>;

  // After a failed read, only a hint is worth a lookup. The other keys' replicas have been tried.
  bool has_no_other_replicas() const {
    return !failure_.ok() && std::ranges::none_of(pending_, [&](const RemoteRead* read) {
      return lookup_.is_hint(read->key_index);
    });
  }

  // A failed read is the more informative error for a named key, and is a miss for a block.
  Status give_up(const Status& status) const {
    if (failure_.ok() || status.error().code == Code::kCancelled) return status;
    return named_ ? failure_ : Status();
  }

  // Removes the next replica from each pending read's list, and groups the reads by that node.
  ReadsByNode next_round() {
    std::map<std::uint32_t, bool> health_cache;
    const auto is_healthy = [&](std::uint32_t node) {
      const auto [known, is_new] = health_cache.try_emplace(node);
      if (is_new) {
        known->second = call_.session().connection_pool().health(lookup_.node(node)) ==
                        transport::Health::kHealthy;
      }
      return known->second;
    };
    ReadsByNode round;
    for (RemoteRead* read : pending_) {
      std::vector<std::uint32_t>& replicas = lookup_.replicas(read->key_index);
      auto next = std::ranges::find_if(replicas, is_healthy);
      if (next == replicas.end() && named_) next = replicas.begin();
      if (next == replicas.end()) continue;
      NodeReads& node_reads = round[*next];
      replicas.erase(next);
      read->request.needs_membership = lookup_.is_hint(read->key_index);
      node_reads.reads.push_back(read);
      node_reads.bytes += read->request.item.length(lookup_[read->key_index].size);
      node_reads.has_fallback = node_reads.has_fallback || !replicas.empty();
    }
    return round;
  }

  Status read(const ReadsByNode& round) {
    const Clock::duration failover_timeout =
        std::min<Clock::duration>(kFailoverTimeout, (call_.deadline().expiry() - Clock::now()) / 2);
    GpuStreamer streamer(call_);
    transport::Receiver receiver;
    if (call_.device() != nullptr) receiver = std::bind_front(&GpuStreamer::receive, &streamer);
    std::vector<TransferTask> tasks;
    std::deque<StripedReads> divided;
    for (const auto& [node, node_reads] : round) {
      StripedReads& reads =
          divided.emplace_back(bytes_per_stream(call_.session(), node_reads.bytes));
      for (RemoteRead* read : node_reads.reads)
        reads.add(read->request, lookup_[read->key_index].size, may_stripe_);
      for (const StripedReads::Stream& stream : reads.streams()) {
        TransferTask& task = tasks.emplace_back(TransferTask{lookup_.node(node)});
        if (node_reads.has_fallback || !named_) task.idle_timeout = failover_timeout;
        task.bytes = stream.bytes;
        task.exchange = [this, &receiver, &stream](transport::Connection& connection) {
          return transport::read_values(connection, call_.scope(), stream.requests, false,
                                        receiver);
        };
      }
    }
    may_stripe_ = false;
    TIFFIN_TRY(run_transfer_tasks(call_.session(), call_.deadline(), tasks));
    TIFFIN_TRY(streamer.gpu_status());
    for (StripedReads& reads : divided) reads.join();
    for (const TransferTask& task : tasks) {
      // A timeout is less informative than an earlier error.
      if (!task.outcome.ok() && (failure_.ok() || task.outcome.error().code != Code::kTimeout)) {
        failure_ = task.outcome;
      }
    }
    std::erase_if(pending_, [](const RemoteRead* read) { return read->request.size != 0; });
    return {};
  }

  Call& call_;
  Lookup& lookup_;
  bool named_;
  // Only the first attempt uses stripes, so that a value that is replaced often can still be read.
  bool may_stripe_ = true;
  std::vector<RemoteRead*> pending_;
  Status failure_;  // The latest error.
};

}  // namespace

Status read_remotely(Call& call, Lookup& lookup, std::span<RemoteRead> reads) {
  return RemoteReader(call, lookup, reads).run();
}

Status stage_remotely(Call& call, Lookup& lookup, std::span<const std::size_t> key_indices) {
  for (std::vector<std::size_t> left(key_indices.begin(), key_indices.end()); !left.empty();) {
    std::uint64_t total = 0;
    // Capping the sum keeps it from wrapping, and an allocation of that size fails anyway.
    for (const std::size_t i : left)
      total = std::min(total + footprint(lookup[i].size), UINT64_MAX / 2);
    TIFFIN_LET(staging, allocate_staging(total));
    std::vector<Target> buffers;
    buffers.reserve(left.size());
    std::vector<RemoteRead> reads;
    std::byte* next = staging.get();
    for (const std::size_t i : left) {
      const Target& buffer = buffers.emplace_back(Target{next, lookup[i].size});
      reads.push_back({i, {{.key = lookup.key(i), .buffer_bytes = buffer.size()}, {&buffer, 1}}});
      next += footprint(buffer.size());
    }
    TIFFIN_TRY(read_remotely(call, lookup, reads));
    left.clear();
    for (const auto& [i, request] : reads) {
      const bool named = call.scope().kind == KeyKind::kNamed;
      if (request.size == 0 || (!named && request.size != request.item.buffer_bytes)) {
        lookup.release(i);
      } else if (request.size <= request.item.buffer_bytes) {
        lookup.set_remote_copy(i, {staging, request.buffer[0].data}, request.size);
      } else {
        // The value was replaced by a larger one.
        TIFFIN_TRY(call.deadline().check("a value that keeps growing; try again"));
        lookup.set_remote_copy(i, nullptr, request.size);
        left.push_back(i);
      }
    }
  }
  return {};
}

}  // namespace tiffin::client
