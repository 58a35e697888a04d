#include "storage/store/restore.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

namespace tiffin::store {
namespace {

using disk::Record;
using disk::RecordType;
using disk::RecoveryScan;

bool is_object(const Record& record) { return record.head().type == RecordType::kObject; }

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
  Restorer(const RestoreContext& context, std::vector<RecoveryScan> scans)
      : context_(context), drives_(context.drives), scans_(std::move(scans)) {}

  Result<std::vector<Relocation>> run() {
    skip_used_versions();
    drop_invalidated();
    drop_unsealed_groups();
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) TIFFIN_TRY(fit_to_size(drive));
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (const disk::Piece& cells : scans_[drive].dropped) {
        drives_[drive]->metadata_writer().erase(cells.offset, cells.bytes);
      }
    }
    TIFFIN_TRY(admit_objects());
    TIFFIN_TRY(restore_namespaces());
    for (const Relocation& relocation : relocations_) {
      if (is_to_be_moved(context_, relocation) &&
          !context_.writes.allocate_on_disk(relocation.slot, relocation.drive).ok())
        return too_small(relocation.drive);
    }
    return std::move(relocations_);
  }

 private:
  void skip_used_versions() const {
    for (const RecoveryScan& scan : scans_) {
      for (const Record& record : scan.records) {
        const disk::RecordHead& head = record.head();
        context_.disk_index.skip_versions_to(std::max({head.version, head.epoch, head.group}));
      }
    }
  }

  void drop_invalidated() {
    std::map<std::string_view, std::uint64_t> newest;
    for (const RecoveryScan& scan : scans_) {
      for (const Record& record : scan.records) {
        if (is_object(record)) continue;
        newest[record.key()] = std::max(newest[record.key()], record.head().version);
      }
    }
    for (RecoveryScan& scan : scans_) {
      auto& names = names_.emplace_back();
      for (const Record& record : scan.records) {
        if (!is_object(record) && newest[record.key()] == record.head().version)
          names[record.head().version] = record.key();
      }
      scan.drop_if([&](const Record& record) {
        return !names.contains(is_object(record) ? record.head().epoch : record.head().version);
      });
    }
  }

  void drop_unsealed_groups() {
    std::unordered_set<std::uint64_t> sealed;
    for (const RecoveryScan& scan : scans_) {
      for (const Record& record : scan.records) {
        if (record.head().group != 0 && record.head().state.sealed != 0)
          sealed.insert(record.head().group);
      }
    }
    for (RecoveryScan& scan : scans_) {
      scan.drop_if([&](const Record& record) {
        return record.head().group != 0 && !sealed.contains(record.head().group);
      });
    }
  }

  bool is_out_of_bounds(std::size_t drive, const Record& record) const {
    const std::uint64_t size = drives_[drive]->options().size_bytes;
    return scans_[drive].offset_of(record) + record.stored_bytes() >
               disk::ExtentAllocator::records_end(size) ||
           std::ranges::any_of(record.pieces(), [&](const disk::Piece& piece) {
             return piece.offset + piece.bytes > disk::ExtentAllocator::payloads_end(size);
           });
  }

  Status fit_to_size(std::size_t drive) {
    RecoveryScan& scan = scans_[drive];
    std::uint64_t pinned = 0;
    for (const Record& record : scan.records)
      pinned += record.is_hard_pinned() ? record.head().size : 0;
    if (pinned > drives_[drive]->allocator().payload_capacity()) return too_small(drive);
    scan.drop_if([&](const Record& record) {
      return is_object(record) && !record.is_hard_pinned() && is_out_of_bounds(drive, record);
    });
    std::vector<std::uint64_t> offsets(scan.records.size());
    std::ranges::transform(scan.records, offsets.begin(),
                           [&](const Record& record) { return scan.offset_of(record); });
    locations_.push_back(drives_[drive]->allocator().restore(scan.records, offsets));
    return {};
  }

  Error too_small(std::size_t drive) const {
    return invalid(
        "the hard-pinned objects in '{}' do not fit a disk size of {}; start with a "
        "larger one, and remove or unpin some. None was lost",
        printable(drives_[drive]->options().folder),
        format_size(drives_[drive]->options().size_bytes));
  }

  // Admits the oldest first, which sets the eviction order and lets the newest value of a key win.
  Status admit_objects() {
    struct RecordRef {
      std::uint64_t version;
      std::uint32_t drive;
      std::uint32_t position;
    };
    std::vector<RecordRef> refs;
    for (std::uint32_t drive = 0; drive < scans_.size(); ++drive) {
      const std::vector<Record>& records = scans_[drive].records;
      refs.reserve(refs.size() + records.size());
      for (std::uint32_t at = 0; at < records.size(); ++at) {
        if (is_object(records[at])) refs.push_back({records[at].head().version, drive, at});
      }
    }
    std::ranges::sort(refs, {}, &RecordRef::version);
    for (const RecordRef& ref : refs) {
      TIFFIN_TRY(admit(ref.drive, scans_[ref.drive].records[ref.position],
                       locations_[ref.drive][ref.position]));
    }
    return {};
  }

  Status admit(std::size_t drive, const Record& record, const disk::DiskLocation& location) {
    const disk::RecordHead& head = record.head();
    const Scope scope{names_[drive].at(head.epoch), head.kind};
    const std::string_view parent = head.kind == KeyKind::kBlock ? record.parent() : "";
    const auto drop_record = [&] {
      if (is_out_of_bounds(drive, record)) return add_relocation(drive, record, location, kNoSlot);
      context_.disk_index.erase(drive, location.record);
      drives_[drive]->allocator().release_payload(location, head.size);
    };
    const bool hidden = head.state.hidden != 0 && record.is_hard_pinned();
    TIFFIN_LET(is_torn, hidden ? Result<bool>(false) : is_torn_overwrite(drive, record, scope));
    if (is_torn) {
      drop_record();
      return {};
    }
    while (!context_.catalog.has_entries_for(scope, record.key(), parent)) {
      if (context_.evictor.evict_from_disk()) continue;
      if (record.is_hard_pinned()) {
        return invalid(
            "the index is too small for the hard-pinned objects on the disk; raise "
            "max-objects, or free memory on the host. None was lost");
      }
      drop_record();
      return {};
    }
    const Slot slot = context_.catalog.restore(scope, record.key(), parent, head.size,
                                               pin_of(head.state), hidden);
    context_.catalog.set_cluster_version(slot, cluster_version_of(record), head.group != 0);
    const bool out_of_bounds = is_out_of_bounds(drive, record);
    context_.disk_index.restore(slot, {.version = head.version,
                                       .checksum = head.payload_checksum,
                                       .group = head.group,
                                       .location = out_of_bounds ? disk::DiskLocation{} : location,
                                       .drive = static_cast<std::uint8_t>(drive),
                                       .recorded = !out_of_bounds,
                                       .synced = true});
    if (out_of_bounds) add_relocation(drive, record, location, slot);
    // Seal every member, because the one that has the seal may be removed later.
    if (head.state.sealed == 0) context_.disk_index.write_record_state(slot);
    return {};
  }

  // A crash during an overwrite can leave both records, and the later one without its payload.
  Result<bool> is_torn_overwrite(std::size_t drive, const Record& record, const Scope& scope) {
    if (scope.kind != KeyKind::kNamed ||
        context_.catalog.objects().find(scope, record.key()) == kNoSlot)
      return false;
    const disk::ValueState state = drives_[drive]->verify(record);
    if (state != disk::ValueState::kUnreadable) return state == disk::ValueState::kCorrupt;
    return fail(Code::kUnavailable, "cannot read a value in '{}'; check the drive. None was lost",
                printable(drives_[drive]->options().folder));
  }

  void add_relocation(std::size_t drive, const Record& record, const disk::DiskLocation& location,
                      Slot slot) {
    relocations_.push_back({.drive = drive,
                            .cells = {scans_[drive].offset_of(record), record.stored_bytes()},
                            .pieces = {record.pieces().begin(), record.pieces().end()},
                            .size = record.head().size,
                            .version = record.head().version,
                            .location = location,
                            .slot = slot});
  }

  Status restore_namespaces() {
    const Namespaces& namespaces = context_.catalog.objects().namespaces();
    std::vector<std::pair<std::size_t, std::string_view>> moved;
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (std::size_t at = 0; at < scans_[drive].records.size(); ++at) {
        const Record& record = scans_[drive].records[at];
        if (is_object(record)) continue;
        const disk::DiskLocation& location = locations_[drive][at];
        const NamespaceId ns = namespaces.find(record.key());
        const bool out_of_bounds = is_out_of_bounds(drive, record);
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
        if (!context_.evictor.evict_from_disk()) return too_small(drive);
      }
    }
    // A namespace may have only one record, after format 1 or corruption. If the drive is full, the
    // second is added with its next write.
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (const auto& [epoch, name] : names_[drive]) ensure_both_records(drive, name);
    }
    return {};
  }

  const RestoreContext& context_;
  const Drives& drives_;
  std::vector<RecoveryScan> scans_;
  std::vector<std::vector<disk::DiskLocation>> locations_;  // By drive, then by record.
  // The names of the namespaces, by drive and then by epoch.
  std::vector<std::unordered_map<std::uint64_t, std::string_view>> names_;
  std::vector<Relocation> relocations_;
};

}  // namespace

Result<std::vector<Relocation>> restore(const RestoreContext& context,
                                        std::vector<disk::RecoveryScan> scans) {
  return Restorer(context, std::move(scans)).run();
}

// The old records and payloads stay as they are until the new ones are durable.
Status relocate_records(const RestoreContext& context, std::span<const Relocation> relocations,
                        const std::function<Status()>& sync) {
  if (relocations.empty()) return {};
  std::vector<Slot> copied;
  for (const Relocation& relocation : relocations) {
    if (!is_to_be_moved(context, relocation)) continue;
    disk::Drive& drive = *context.drives[relocation.drive];
    const auto target =
        drive.allocator().pieces(context.disk_index[relocation.slot].location, relocation.size);
    if (!disk::with_retries([&] { return drive.copy_payload(relocation.pieces, target); })) {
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
