#include "server/cluster/serving.h"

namespace tiffin::cluster {
namespace {

constexpr std::uint64_t kWindowBytes = 64 * kMiB;
// From this size on, values are sent zero-copy, which requires an acknowledgement from the reader.
constexpr std::uint64_t kLendFromBytes = 256 * kKiB;
constexpr std::chrono::milliseconds kSignOfLife{200};
constexpr std::chrono::seconds kMaxDiskWait{30};

class Sender {
 public:
  Sender(LockedStore& desk, const net::Read& read) TIFFIN_REQUIRES(store_mutex)
      : desk_(desk), read_(read), ticket_(desk.sends().begin()) {}
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;
  ~Sender() TIFFIN_REQUIRES(store_mutex) {
    release(packed_);
    release(waiting_);
    if (desk_.sends().end(ticket_)) desk_.bell().ring();
  }

  Status run(net::Link& link, const net::Payload::Backing& arena) TIFFIN_REQUIRES(store_mutex) {
    TIFFIN_TRY(hold_all());
    for (Time give_up = Clock::now() + kMaxDiskWait; Clock::now() < give_up;) {
      net::Parcel parcel;
      net::Payload payload;
      const Time send_by = Clock::now() + kSignOfLife;
      while (pack(parcel, payload), parcel.items.empty() && !waiting_.empty() && !has_failed_) {
        if (!desk_.await_change(send_by)) break;
      }
      if (desk_.is_stopping()) return stopping_error();
      if (has_failed_) return store::read_failure();
      parcel.last = waiting_.empty();
      parcel.wants_receipt = payload.bytes() >= kLendFromBytes;
      if (parcel.wants_receipt) payload.backing = arena;
      desk_.sent_bytes += payload.bytes();
      const StoreUnlock unlock(desk_);
      Status sent = send(link, parcel, payload);
      if (!packed_.empty()) give_up = Clock::now() + kMaxDiskWait;
      release(packed_);
      if (!sent.ok() || parcel.last) return sent;
    }
    return fail(Code::kUnavailable, "nothing came from the disk for {} s; check the drive",
                kMaxDiskWait.count());
  }

 private:
  struct Held {
    std::uint32_t row;
    store::Slot slot;
  };

  static Status send(net::Link& link, const net::Parcel& parcel, const net::Payload& payload) {
    TIFFIN_TRY(link.send(parcel));
    TIFFIN_TRY(link.send_payload(payload));
    if (parcel.wants_receipt && !link.await<wire::Number>().ok())
      return link.fail_for_good(net::malformed(link.peer()));
    return {};
  }

  Status hold_all() TIFFIN_REQUIRES(store_mutex) {
    const bool named = read_.scope.kind == KeyKind::kNamed;
    if (read_.for_copy && desk_.is_frozen(read_.scope.space)) {
      return fail(Code::kUnavailable, "the namespace is being invalidated; try again");
    }
    const store::ObjectTable& objects = desk_.objects();
    for (std::uint32_t row = 0; row < read_.items.size() && desk_.serves_blocks; ++row) {
      const net::Read::Item& item = read_.items[row];
      const store::Slot slot = objects.find(read_.scope, item.key);
      if (slot == store::kNoSlot || (item.version != 0 && item.version != objects[slot].version))
        continue;
      if (!desk_.reader().hold(slot))
        return invalid("one value has too many concurrent readers; read each key only once");
      waiting_.push_back({row, slot});
      if (!read_.for_copy) desk_.store().on_read(slot, Time::max());
    }
    if (!named || desk_.names_are_valid()) return {};
    return fail(Code::kUnavailable, "it is cut off from the cluster; check etcd and the network");
  }

  // Adds the values that are in memory to the chunk, and starts disk reads for the next ones.
  void pack(net::Parcel& parcel, net::Payload& payload) TIFFIN_REQUIRES(store_mutex) {
    using store::Presence;
    std::uint64_t coming_bytes = 0;
    bool may_start = true;
    std::erase_if(waiting_, [&](const Held& held) TIFFIN_REQUIRES(store_mutex) {
      const net::Read::Item& item = read_.items[held.row];
      const std::uint64_t size = desk_.objects().size_of(held.slot);
      const std::uint64_t length = item.length(size);
      if (length > 0 && desk_.store().disk().loader().has_failed_since(held.slot, began_)) {
        has_failed_ = true;
        return false;
      }
      const bool was_loading = desk_.objects()[held.slot].loading;
      const Presence presence = length == 0
                                    ? Presence::kInMemory
                                    : desk_.store().disk().loader().fetch(held.slot, may_start);
      if (presence == Presence::kComing || presence == Presence::kNoRoom) {
        if (!was_loading && desk_.objects()[held.slot].loading) desk_.bell().ring();
        coming_bytes += size;
        may_start = may_start && presence == Presence::kComing && coming_bytes < kWindowBytes;
        return false;
      }
      packed_.push_back(held);
      if (presence == Presence::kLost) return true;
      parcel.items.push_back({held.row, size});
      if (length > 0) payload.add(desk_.objects().bytes_of(held.slot).subspan(item.offset, length));
      return true;
    });
  }

  void release(std::vector<Held>& some) {
    for (const Held& held : some) desk_.reader().release(held.slot);
    some.clear();
  }

  LockedStore& desk_;
  const net::Read& read_;
  InflightReads::Ticket ticket_;
  std::vector<Held> waiting_;
  std::vector<Held> packed_;
  Time began_ = Clock::now();
  bool has_failed_ = false;  // The disk could not read a value.
};

}  // namespace

Status serve_read(LockedStore& desk, const net::Payload::Backing& arena, net::Link& link,
                  const net::Read& read) {
  const StoreLock lock(desk);
  return Sender(desk, read).run(link, arena);
}

}  // namespace tiffin::cluster
