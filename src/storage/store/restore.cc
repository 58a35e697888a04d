#include "storage/store/restore.h"

#include <algorithm>
#include <queue>

namespace tiffin::store {
namespace {

using disk::Record;

// The event loop gets a turn after this many objects have been restored or evicted.
constexpr unsigned kStepsPerSlice = 256;
constexpr std::size_t kPrefetchedObjects = shm::Writer::kMaxPrefetched;

ClusterVersion cluster_version_of(const Record& record) {
  ClusterVersion cluster_version{
      .replicas = static_cast<std::uint8_t>(record.head().state.extra_replicas + 1)};
  if (record.head().kind == KeyKind::kNamed) {
    record.parent().copy(reinterpret_cast<char*>(&cluster_version.version),
                         sizeof cluster_version.version);
  }
  return cluster_version;
}

// A crash during an earlier relocation may have left the object in both locations.
bool is_to_be_moved(const RestoreContext& context, const Relocation& relocation) {
  return context.catalog.objects().is_stored(relocation.slot) &&
         context.disk_index[relocation.slot].version == relocation.version &&
         !context.disk_index[relocation.slot].recorded;
}

class Restorer {
 public:
  Restorer(const RestoreContext& context, const RestorePlan& plan, const LockSharing& lock)
      : context_(context), drives_(context.drives), plans_(plan.drives), lock_(lock) {
    context.disk_index.skip_versions_to(plan.last_version);
  }

  Result<std::vector<Relocation>> run() {
    grow_index();
    TIFFIN_TRY(admit_objects());
    trim_to_quotas();
    TIFFIN_TRY(restore_namespaces());
    for (const Relocation& relocation : relocations_) TIFFIN_TRY(allocate_for(relocation));
    return std::move(relocations_);
  }

 private:
  void count_step() {
    if (++steps_ % kStepsPerSlice == 0 && lock_.yield) lock_.yield();
  }

  // The index grows much faster while it is empty.
  void grow_index() {
    std::uint64_t objects = 0;
    for (const DrivePlan& plan : plans_) objects += plan.objects.size();
    for (std::uint64_t added = 1; context_.catalog.grow_index_towards(objects); ++added) {
      if (added % 16 == 0) count_step();
    }
  }

  // Admits the oldest first, which sets the eviction order and lets the newest value of a key win.
  Status admit_objects() {
    using Cursor = std::tuple<std::uint64_t, std::size_t, std::size_t>;  // Version, drive, index.
    std::priority_queue<Cursor, std::vector<Cursor>, std::greater<>> cursors;
    const auto push = [&](std::size_t drive, std::size_t index) {
      if (index < plans_[drive].objects.size())
        cursors.emplace(plans_[drive].objects[index].version, drive, index);
    };
    for (std::size_t drive = 0; drive < plans_.size(); ++drive) push(drive, 0);
    while (!cursors.empty()) {
      const auto [version, drive, index] = cursors.top();
      cursors.pop();
      push(drive, index + 1);
      const DrivePlan& plan = plans_[drive];
      if (index % kPrefetchedObjects == 0) prefetch(plan, index);
      const std::size_t position = plan.objects[index].position;
      TIFFIN_TRY(admit(drive, plan.scan.records[position], plan.locations[position]));
      count_step();
    }
    return {};
  }

  // Prefetches the index for the drive's next batch of objects, and the records of the one after.
  void prefetch(const DrivePlan& plan, std::size_t first) const {
    const auto record_at = [&](std::size_t index) -> const Record& {
      return plan.scan.records[plan.objects[std::min(index, plan.objects.size() - 1)].position];
    };
    std::array<std::string_view, kPrefetchedObjects> keys;
    for (std::size_t step = 0; step < keys.size(); ++step) {
      keys[step] = record_at(first + step).key();
      __builtin_prefetch(&record_at(first + keys.size() + step).head());
    }
    // Neighbours are mostly in one namespace. For the others, the prefetch is only useless.
    const disk::RecordHead& head = record_at(first).head();
    context_.catalog.objects().namespaces().prefetch({plan.names.at(head.epoch), head.kind}, keys);
  }

  Status admit(std::size_t drive, const Record& record, const disk::DiskLocation& location) {
    const disk::RecordHead& head = record.head();
    const Scope scope{plans_[drive].names.at(head.epoch), head.kind};
    const std::string_view parent = head.kind == KeyKind::kBlock ? record.parent() : "";
    const bool out_of_bounds = plans_[drive].is_out_of_bounds(record);
    const bool hidden = head.state.hidden != 0 && record.is_hard_pinned();
    TIFFIN_LET(is_void, hidden ? Result<bool>(false) : loses_to_stored_value(drive, record, scope));
    if (!is_void && !make_entries(scope, record.key(), parent)) {
      if (record.is_hard_pinned()) {
        return invalid(
            "the index is too small for the hard-pinned objects on the disk; raise "
            "max-objects, or free memory on the host. None was lost");
      }
      is_void = true;
    }
    if (is_void && out_of_bounds) add_relocation(drive, record, location, kNoSlot);
    if (is_void && !out_of_bounds) {
      context_.disk_index.erase(drive, location.record);
      drives_[drive]->allocator().release_payload(location, record.payload_bytes());
    }
    if (is_void) return {};
    const Slot slot = context_.catalog.restore(scope, record.key(), parent, head.size,
                                               pin_of(head.state), hidden);
    context_.catalog.set_cluster_version(slot, cluster_version_of(record), head.group != 0);
    context_.catalog.set_put_time(slot, std::max(head.state.put_time(), kUnknownPutTime));
    context_.catalog.set_element_bytes(slot, 1U << head.element_bytes_log2);
    const auto compressed_bytes =
        static_cast<std::uint32_t>(head.is_compressed != 0 ? record.payload_bytes() : 0);
    context_.disk_index.restore(slot, {.version = head.version,
                                       .checksum = head.payload_checksum,
                                       .group = head.group,
                                       .location = out_of_bounds ? disk::DiskLocation{} : location,
                                       .compressed_bytes = compressed_bytes,
                                       .drive = static_cast<std::uint8_t>(drive),
                                       .recorded = !out_of_bounds,
                                       .synced = true,
                                       .unverified = true});
    if (out_of_bounds) add_relocation(drive, record, location, slot);
    // Seal every member, because the one that has the seal may be removed later.
    if (head.state.sealed == 0) context_.disk_index.write_record_state(slot);
    return {};
  }

  // Evicts until the index has room for the object. Returns false if it cannot.
  bool make_entries(const Scope& scope, std::string_view key, std::string_view parent) {
    const auto has_entries = [&] { return context_.catalog.has_entries_for(scope, key, parent); };
    while (!has_entries()) {
      if (context_.evictor.evict_from_disk(RemovalReason::kIndexFull) != Progress::kFailed)
        continue;
      // Only the blocks that clients have put since the start are left.
      context_.evictor.make_space(kGranuleBytes, kAnyNumaNode, has_entries);
      return has_entries();
    }
    return true;
  }

  void trim_to_quotas() {
    for (const auto& [name, account] : context_.catalog.tiers().quotas().accounts()) {
      while (account.limit != 0 && account.total.bytes > account.limit &&
             context_.evictor.evict_from(account) != Progress::kFailed)
        count_step();
    }
  }

  Status allocate_for(const Relocation& relocation) {
    while (is_to_be_moved(context_, relocation)) {
      unsigned steps = kStepsPerSlice;
      const Result<bool> placed =
          context_.writes.allocate_on_disk(relocation.slot, steps, relocation.drive);
      if (!placed.ok()) return too_small_error(*drives_[relocation.drive]);
      if (lock_.yield) lock_.yield();
      if (*placed) break;
    }
    return {};
  }

  // Whether the store's value of the record's key stays. A block does if a client has put it since
  // the start. A named value does if a crash during an overwrite left the record without a payload.
  Result<bool> loses_to_stored_value(std::size_t drive, const Record& record, const Scope& scope) {
    const ObjectTable& objects = context_.catalog.objects();
    const Slot stored = objects.find(scope, record.key());
    if (stored == kNoSlot) return false;
    if (scope.kind == KeyKind::kBlock)
      return objects[stored].copy == DiskCopy::kNone && !record.is_hard_pinned();
    disk::ValueState state = disk::ValueState::kUnreadable;
    lock_.without_lock([&] { state = drives_[drive]->verify(record); });
    if (state != disk::ValueState::kUnreadable) return state == disk::ValueState::kCorrupt;
    return fail(Code::kUnavailable, "cannot read a value in '{}'; check the drive. None was lost",
                printable(drives_[drive]->options().folder));
  }

  void add_relocation(std::size_t drive, const Record& record, const disk::DiskLocation& location,
                      Slot slot) {
    relocations_.push_back({.drive = drive,
                            .cells = {plans_[drive].scan.offset_of(record), record.stored_bytes()},
                            .pieces = {record.pieces().begin(), record.pieces().end()},
                            .size = record.payload_bytes(),
                            .version = record.head().version,
                            .location = location,
                            .slot = slot});
  }

  Status restore_namespaces() {
    const Namespaces& namespaces = context_.catalog.objects().namespaces();
    std::vector<std::pair<std::size_t, std::string_view>> moved;
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (const std::size_t position : plans_[drive].namespaces) {
        const Record& record = plans_[drive].scan.records[position];
        const disk::DiskLocation& location = plans_[drive].locations[position];
        const NamespaceId ns = namespaces.find(record.key());
        const bool out_of_bounds = plans_[drive].is_out_of_bounds(record);
        if (out_of_bounds) {
          add_relocation(drive, record, location, kNoSlot);
          moved.emplace_back(drive, record.key());
        }
        if (ns != kNoNamespace) {
          context_.disk_index.restore_namespace(
              ns, record.head().version, drive,
              out_of_bounds ? memory::kNoExtent : location.record);
        } else if (!out_of_bounds) {
          context_.disk_index.erase(drive, location.record);
        }
      }
    }
    const auto ensure_both_records = [&](std::size_t drive, std::string_view name) {
      const NamespaceId ns = namespaces.find(name);
      return ns == kNoNamespace || context_.disk_index.write_namespace_records(ns, drive);
    };
    for (const auto& [drive, name] : moved) {
      while (!ensure_both_records(drive, name)) {
        if (context_.evictor.evict_from_disk() == Progress::kFailed)
          return too_small_error(*drives_[drive]);
      }
    }
    // A namespace may have only one record, after format 1 or corruption. If the drive is full, the
    // second is added with its next write.
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (const auto& [epoch, name] : plans_[drive].names) ensure_both_records(drive, name);
    }
    return {};
  }

  const RestoreContext& context_;
  const Drives& drives_;
  const std::vector<DrivePlan>& plans_;
  const LockSharing& lock_;
  std::uint64_t steps_ = 0;
  std::vector<Relocation> relocations_;
};

}  // namespace

Result<std::vector<Relocation>> restore(const RestoreContext& context, const RestorePlan& plan,
                                        const LockSharing& lock) {
  return Restorer(context, plan, lock).run();
}

// The old records and payloads stay as they are until the new ones are durable.
Status relocate_records(const RestoreContext& context, std::span<const Relocation> relocations,
                        const LockSharing& lock, const std::function<Status()>& sync) {
  if (relocations.empty()) return {};
  std::vector<Slot> copied;
  for (const Relocation& relocation : relocations) {
    if (!is_to_be_moved(context, relocation)) continue;
    disk::Drive& drive = *context.drives[relocation.drive];
    const std::vector<disk::Piece> target = context.disk_index.pieces_of(relocation.slot);
    bool is_copied = false;
    lock.without_lock([&] {
      is_copied = disk::with_retries([&] { return drive.copy_payload(relocation.pieces, target); });
    });
    if (!is_copied) {
      return fail(Code::kUnavailable,
                  "cannot move a hard-pinned object within '{}'; check the drive, "
                  "or start with its earlier size",
                  printable(drive.options().folder));
    }
    copied.push_back(relocation.slot);
  }
  TIFFIN_TRY(sync());
  for (const Slot slot : copied) context.disk_index.write_record(slot);
  TIFFIN_TRY(sync());
  for (const Relocation& relocation : relocations) {
    disk::Drive& drive = *context.drives[relocation.drive];
    drive.metadata_writer().erase(relocation.cells.offset, relocation.cells.bytes);
    if (relocation.location.record != memory::kNoExtent)
      drive.allocator().release_record(relocation.location);
    if (relocation.location.payload != memory::kNoExtent)
      drive.allocator().release_payload(relocation.location, relocation.size);
  }
  return sync();
}

}  // namespace tiffin::store
