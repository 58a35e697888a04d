#include "storage/store/restore_plan.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "storage/disk/sort_by_number.h"
#include "util/errors.h"
#include "util/thread_pool.h"

namespace tiffin::store {
namespace {

bool is_object(const disk::Record& record) {
  return record.head().type == disk::RecordType::kObject;
}

// What one drive's records say that also decides the fate of the records on other drives.
struct SharedFacts {
  void merge(const SharedFacts& other) {
    last_version = std::max(last_version, other.last_version);
    for (const auto& [name, epoch] : other.newest_epochs) note_namespace(name, epoch);
    sealed_groups.insert(other.sealed_groups.begin(), other.sealed_groups.end());
  }
  void note_namespace(std::string_view name, std::uint64_t epoch) {
    newest_epochs[name] = std::max(newest_epochs[name], epoch);
  }

  std::uint64_t last_version = 0;
  std::map<std::string_view, std::uint64_t> newest_epochs;
  std::unordered_set<std::uint64_t> sealed_groups;
};

SharedFacts gather_facts(DrivePlan& plan) {
  SharedFacts facts;
  for (const disk::Record& record : plan.scan.records) {
    const disk::RecordHead& head = record.head();
    facts.last_version = std::max({facts.last_version, head.version, head.epoch, head.group});
    if (head.group != 0 && head.state.sealed != 0) facts.sealed_groups.insert(head.group);
    if (is_object(record)) continue;
    facts.note_namespace(record.key(), head.version);
    plan.names[head.version] = record.key();
  }
  return facts;
}

// Drops the records of invalidated namespaces and of unsealed groups. Beyond the end of the drive,
// it keeps only hard pins.
void drop_void_records(DrivePlan& plan, const SharedFacts& facts) {
  std::erase_if(plan.names, [&](const auto& entry) {
    return facts.newest_epochs.at(entry.second) != entry.first;
  });
  plan.scan.drop_if([&](const disk::Record& record) {
    const disk::RecordHead& head = record.head();
    return !plan.names.contains(is_object(record) ? head.epoch : head.version) ||
           (head.group != 0 && !facts.sealed_groups.contains(head.group)) ||
           (is_object(record) && !record.is_hard_pinned() && plan.is_out_of_bounds(record));
  });
}

Status plan_drive(disk::Drive& drive, DrivePlan& plan, const SharedFacts& facts) {
  drop_void_records(plan, facts);
  const std::vector<disk::Record>& records = plan.scan.records;
  std::vector<std::uint64_t> offsets(records.size());
  std::uint64_t pinned_bytes = 0;
  bool has_pinned_blocks = false;
  plan.objects.reserve(records.size());
  for (std::size_t position = 0; position < records.size(); ++position) {
    const disk::Record& record = records[position];
    offsets[position] = plan.scan.offset_of(record);
    if (is_object(record)) {
      plan.objects.push_back({record.head().version, position});
    } else {
      plan.namespaces.push_back(position);
    }
    if (record.head().is_compressed != 0) plan.has_compressed_values = true;
    if (!record.is_hard_pinned()) continue;
    pinned_bytes += record.payload_bytes();
    has_pinned_blocks = has_pinned_blocks || record.head().kind == KeyKind::kBlock;
  }
  if (pinned_bytes > drive.allocator().payload_capacity()) return too_small_error(drive);
  drive.files().header.has_no_pinned_blocks = has_pinned_blocks ? 0 : 1;
  plan.locations = drive.allocator().restore(records, offsets);
  disk::sort_by_number(plan.objects, &DrivePlan::ObjectRecord::version);
  for (const disk::Piece& cells : plan.scan.dropped)
    drive.metadata_writer().erase(cells.offset, cells.bytes);
  return {};
}

}  // namespace

bool DrivePlan::is_out_of_bounds(const disk::Record& record) const {
  return scan.offset_of(record) + record.stored_bytes() > records_end ||
         std::ranges::any_of(record.pieces(), [&](const disk::Piece& piece) {
           return piece.offset + piece.bytes > payloads_end;
         });
}

Result<RestorePlan> plan_restore(const Drives& drives, std::vector<disk::RecoveryScan> scans) {
  RestorePlan plan;
  for (std::size_t number = 0; number < drives.size(); ++number) {
    const std::uint64_t size = drives[number]->options().size_bytes;
    plan.drives.push_back({.records_end = disk::ExtentAllocator::records_end(size),
                           .payloads_end = disk::ExtentAllocator::payloads_end(size),
                           .scan = std::move(scans[number])});
  }
  std::vector<SharedFacts> facts(drives.size());
  in_parallel(drives.size(),
              [&](std::size_t number) { facts[number] = gather_facts(plan.drives[number]); });
  for (std::size_t number = 1; number < drives.size(); ++number) facts[0].merge(facts[number]);
  plan.last_version = facts[0].last_version;
  std::vector<Status> results(drives.size());
  in_parallel(drives.size(), [&](std::size_t number) {
    results[number] = plan_drive(*drives[number], plan.drives[number], facts[0]);
  });
  for (const Status& result : results) TIFFIN_TRY(result);
  return plan;
}

Error too_small_error(const disk::Drive& drive) {
  return invalid(
      "the hard-pinned objects in '{}' do not fit a disk size of {}; start with a larger one, and "
      "remove or unpin some. None was lost",
      printable(drive.options().folder), format_size(drive.options().size_bytes));
}

}  // namespace tiffin::store
