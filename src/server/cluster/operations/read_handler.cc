#include "server/cluster/operations/read_handler.h"

namespace tiffin::cluster {
namespace {

constexpr std::uint64_t kWindowBytes = 64 * kMiB;
// From this size on, values are sent zero-copy, which requires an acknowledgement from the reader.
constexpr std::uint64_t kZeroCopyMinBytes = 256 * kKiB;
constexpr std::chrono::milliseconds kKeepAliveInterval{200};
constexpr std::chrono::seconds kMaxDiskWait{30};

class ReadHandler {
 public:
  ReadHandler(LockedStore& locked_store, const transport::Read& read) TIFFIN_REQUIRES(store_mutex)
      : locked_store_(locked_store),
        read_(read),
        read_handle_(locked_store.inflight_reads().begin()) {}
  ReadHandler(const ReadHandler&) = delete;
  ReadHandler& operator=(const ReadHandler&) = delete;
  ~ReadHandler() TIFFIN_REQUIRES(store_mutex) {
    release(packed_);
    release(waiting_);
    if (locked_store_.inflight_reads().end(read_handle_)) locked_store_.wakeup().notify();
  }

  Status run(transport::Connection& connection, const transport::Payload::BackingFile& arena)
      TIFFIN_REQUIRES(store_mutex) {
    TIFFIN_TRY(reference_all());
    for (Time deadline = Clock::now() + kMaxDiskWait; Clock::now() < deadline;) {
      transport::ReadChunk chunk;
      transport::Payload payload;
      const Time send_by = Clock::now() + kKeepAliveInterval;
      while (pack(chunk, payload), chunk.items.empty() && !waiting_.empty() && !has_failed_) {
        if (!locked_store_.wait_for_change(send_by)) break;
      }
      if (locked_store_.is_stopping()) return stopping_error();
      if (has_failed_) return store::read_failure();
      chunk.last = waiting_.empty();
      chunk.wants_ack = payload.bytes() >= kZeroCopyMinBytes;
      if (chunk.wants_ack) payload.backing = arena;
      locked_store_.sent_bytes += payload.bytes();
      const StoreUnlock unlock(locked_store_);
      Status sent = send(connection, chunk, payload);
      if (!packed_.empty()) deadline = Clock::now() + kMaxDiskWait;
      release(packed_);
      if (!sent.ok() || chunk.last) return sent;
    }
    return fail(Code::kUnavailable, "nothing came from the disk for {} s; check the drive",
                kMaxDiskWait.count());
  }

 private:
  struct Reference {
    std::uint32_t index;
    store::Slot slot;
  };

  static Status send(transport::Connection& connection, const transport::ReadChunk& chunk,
                     const transport::Payload& payload) {
    TIFFIN_TRY(connection.send(chunk));
    TIFFIN_TRY(connection.send_payload(payload));
    if (chunk.wants_ack && !connection.receive_reply<wire::NumberReply>().ok())
      return connection.mark_broken(transport::protocol_error(connection.peer()));
    return {};
  }

  Status reference_all() TIFFIN_REQUIRES(store_mutex) {
    const bool named = read_.scope.kind == KeyKind::kNamed;
    if (read_.for_replication && locked_store_.is_frozen(read_.scope.namespace_name)) {
      return fail(Code::kUnavailable, "the namespace is being invalidated; try again");
    }
    const store::ObjectTable& objects = locked_store_.objects();
    const std::size_t count = locked_store_.may_have_invalid_blocks() ? 0 : read_.items.size();
    for (std::uint32_t index = 0; index < count; ++index) {
      const transport::Read::Item& item = read_.items[index];
      const store::Slot slot = objects.find(read_.scope, item.key);
      if (slot == store::kNoSlot || (item.version != 0 && item.version != objects[slot].version))
        continue;
      if (!locked_store_.reader().add_reference(slot))
        return invalid("one value has too many concurrent readers; read each key only once");
      waiting_.push_back({index, slot});
      if (!read_.for_replication && !item.is_later_stripe)
        locked_store_.store().on_read(slot, Time::max());
    }
    if (!(named || read_.needs_membership) || locked_store_.serves_named_keys()) return {};
    return fail(Code::kUnavailable, "it is cut off from the cluster; check etcd and the network");
  }

  // Adds the values that are in memory to the chunk, and starts disk reads for the next ones.
  void pack(transport::ReadChunk& chunk, transport::Payload& payload) TIFFIN_REQUIRES(store_mutex) {
    using store::FetchStatus;
    std::uint64_t loading_bytes = 0;
    bool may_start = true;
    std::erase_if(waiting_, [&](const Reference& reference) TIFFIN_REQUIRES(store_mutex) {
      const transport::Read::Item& item = read_.items[reference.index];
      const std::uint64_t size = locked_store_.objects().size_of(reference.slot);
      const std::uint64_t length = item.length(size);
      if (length > 0 &&
          locked_store_.disk().promoter().has_failed_since(reference.slot, started_at_)) {
        has_failed_ = true;
        return false;
      }
      const bool was_loading = locked_store_.objects()[reference.slot].loading;
      const FetchStatus status =
          length == 0 ? FetchStatus::kInMemory
                      : locked_store_.disk().promoter().fetch(reference.slot, may_start);
      if (status == FetchStatus::kLoading || status == FetchStatus::kNotStarted) {
        if (!was_loading && locked_store_.objects()[reference.slot].loading)
          locked_store_.wakeup().notify();
        loading_bytes += size;
        may_start = may_start && status == FetchStatus::kLoading && loading_bytes < kWindowBytes;
        return false;
      }
      packed_.push_back(reference);
      if (status == FetchStatus::kLost) return true;
      const unsigned element_bytes = locked_store_.objects()[reference.slot].element_bytes();
      chunk.items.push_back(
          {reference.index, size, static_cast<std::uint8_t>(element_bytes),
           item.striped_size != 0 ? locked_store_.objects().value_id_of(reference.slot) : 0,
           locked_store_.objects().put_time_of(reference.slot)});
      if (length > 0)
        payload.add(locked_store_.objects().bytes_of(reference.slot).subspan(item.offset, length));
      return true;
    });
  }

  void release(std::vector<Reference>& references) {
    for (const Reference& reference : references) locked_store_.reader().release(reference.slot);
    references.clear();
  }

  LockedStore& locked_store_;
  const transport::Read& read_;
  InflightReads::Handle read_handle_;
  std::vector<Reference> waiting_;
  std::vector<Reference> packed_;
  Time started_at_ = Clock::now();
  bool has_failed_ = false;  // The disk could not read a value.
};

}  // namespace

Status serve_read(LockedStore& locked_store, const transport::Payload::BackingFile& arena,
                  transport::Connection& connection, const transport::Read& read) {
  const StoreLock lock(locked_store);
  return ReadHandler(locked_store, read).run(connection, arena);
}

}  // namespace tiffin::cluster
