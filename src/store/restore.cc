#include "store/restore.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/random.h"

namespace tiffin::store {
namespace {

using disk::Record;
using disk::RecordType;
using disk::Survey;

bool is_object(const Record& record) { return record.head().type == RecordType::kObject; }
bool is_hard_pinned(const Record& record) { return record.head().state.pin == Pin::kHard; }

Stamp stamp_of(const Record& record) {
  Stamp stamp{.replicas = static_cast<std::uint8_t>(record.head().state.extra_copies + 1)};
  if (record.head().kind == KeyKind::kNamed) {
    record.parent().copy(reinterpret_cast<char*>(&stamp.version), sizeof stamp.version);
  }
  return stamp;
}

class Restorer {
 public:
  Restorer(const RestoreContext& context, std::vector<Survey> surveys)
      : context_(context), drives_(context.drives), surveys_(std::move(surveys)) {}

  Status run() {
    note_versions();
    const disk::Header latest = drop_drives_that_were_away();
    drop_invalidated();
    drop_unsealed_groups();
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) TIFFIN_TRY(fit_to_size(drive));

    // What is dropped must be gone for good before the drives count as current.
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (const disk::Piece& cells : surveys_[drive].dropped) {
        drives_[drive]->scribe().erase(cells.offset, cells.bytes);
      }
    }
    TIFFIN_TRY(context_.sync());
    stamp_drives(latest);

    TIFFIN_TRY(admit_objects());
    adopt_namespaces();
    TIFFIN_TRY(move_strays());
    TIFFIN_TRY(context_.sync());
    for (const auto& drive : drives_) {
      if (drive->set_file_sizes()) continue;
      context_.log(fmt::format(
          "the file system of '{}' has not set {} aside, so writes will fail when it is full; free "
          "some space, or lower the size",
          printable(drive->options().folder), format_size(drive->options().size_bytes)));
    }
    report();
    return {};
  }

 private:
  // A record that is kept, but lies partly beyond its drive's new size.
  struct Stray {
    std::size_t drive;
    Record record;
    disk::Place place;  // As far as it is within the size.
    Slot slot = kNoSlot;
  };

  void note_versions() const {
    for (const Survey& survey : surveys_) {
      for (const Record& record : survey.records) {
        const disk::RecordHead& head = record.head();
        context_.ledger.skip_versions_to(std::max({head.version, head.epoch, head.group}));
      }
    }
  }

  void stamp_drives(const disk::Header& latest) const {
    const std::uint64_t run = random_word() | 1U;
    // It may have been a member, and have missed removals. A cluster trusts a newcomer, but keeps
    // nothing of an identity that it has no note of.
    const bool is_stranger = surveys_.size() == 1 && surveys_[0].has_lost_header;
    const bool is_newcomer = context_.pooled && latest.identity == 0 && !is_stranger;
    const auto identity = is_newcomer || is_stranger
                              ? static_cast<std::uint32_t>(random_word() | 1U)
                              : latest.identity;
    for (const auto& drive : drives_) drive->stamp(identity, latest.run_count, latest.run, run);
    for (const auto& drive : drives_) drive->stamp(identity, latest.run_count + 1, run, run);
    context_.lineage = {identity, is_newcomer, latest.run, run};
  }

  // Such a drive has missed removals. Returns the stamp of those that have not.
  disk::Header drop_drives_that_were_away() {
    const disk::Header latest = std::ranges::max_element(surveys_, {}, [](const Survey& survey) {
                                  return survey.header.run_count;
                                })->header;
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      Survey& survey = surveys_[drive];
      const bool agrees = survey.header.run == latest.run || survey.header.next_run == latest.run;
      if (survey.has_lost_header ? drives_.size() == 1 : agrees) continue;
      if (!survey.records.empty()) {
        context_.log(fmt::format("'{}' is emptied: {}", printable(drives_[drive]->options().folder),
                                 survey.has_lost_header
                                     ? "its header is damaged, so it may have missed removals"
                                     : "the other disks have run without it"));
      }
      survey.drop_if([](const Record&) { return true; });
    }
    return latest;
  }

  void drop_invalidated() {
    std::map<std::string_view, std::uint64_t> newest;
    for (const Survey& survey : surveys_) {
      for (const Record& record : survey.records) {
        if (is_object(record)) continue;
        newest[record.key()] = std::max(newest[record.key()], record.head().version);
      }
    }
    for (const auto& [name, epoch] : newest) names_[epoch] = name;
    for (Survey& survey : surveys_) {
      std::unordered_set<std::uint64_t> epochs;
      for (const Record& record : survey.records) {
        const std::uint64_t version = record.head().version;
        if (!is_object(record) && names_.contains(version)) epochs.insert(version);
      }
      survey.drop_if([&](const Record& record) {
        return !epochs.contains(is_object(record) ? record.head().epoch : record.head().version);
      });
    }
  }

  void drop_unsealed_groups() {
    std::unordered_set<std::uint64_t> sealed;
    for (const Survey& survey : surveys_) {
      for (const Record& record : survey.records) {
        if (record.head().group != 0 && record.head().state.sealed != 0)
          sealed.insert(record.head().group);
      }
    }
    for (Survey& survey : surveys_) {
      survey.drop_if([&](const Record& record) {
        return record.head().group != 0 && !sealed.contains(record.head().group);
      });
    }
  }

  bool is_stray(std::size_t drive, const Record& record) const {
    const std::uint64_t size = drives_[drive]->options().size_bytes;
    return surveys_[drive].offset_of(record) + record.stored_bytes() >
               disk::Space::records_end(size) ||
           std::ranges::any_of(record.pieces(), [&](const disk::Piece& piece) {
             return piece.offset + piece.bytes > disk::Space::payloads_end(size);
           });
  }

  Status fit_to_size(std::size_t drive) {
    Survey& survey = surveys_[drive];
    std::uint64_t pinned = 0;
    for (const Record& record : survey.records)
      pinned += is_hard_pinned(record) ? record.head().size : 0;
    if (pinned > drives_[drive]->space().payload_capacity()) return too_small(drive);
    survey.drop_if([&](const Record& record) {
      return is_object(record) && !is_hard_pinned(record) && is_stray(drive, record);
    });
    std::vector<std::uint64_t> offsets(survey.records.size());
    std::ranges::transform(survey.records, offsets.begin(),
                           [&](const Record& record) { return survey.offset_of(record); });
    places_.push_back(drives_[drive]->space().adopt(survey.records, offsets));
    return {};
  }

  Error too_small(std::size_t drive) const {
    return invalid(
        "the hard-pinned objects in '{}' do not fit a disk size of {}; start with a "
        "larger one, and remove or unpin some. None was lost",
        printable(drives_[drive]->options().folder),
        format_size(drives_[drive]->options().size_bytes));
  }

  // Oldest first: that is the order of eviction, and a newer value replaces an older one.
  Status admit_objects() {
    struct Turn {
      std::uint64_t version;
      std::uint32_t drive;
      std::uint32_t position;
    };
    std::vector<Turn> turns;
    for (std::uint32_t drive = 0; drive < surveys_.size(); ++drive) {
      const std::vector<Record>& records = surveys_[drive].records;
      turns.reserve(turns.size() + records.size());
      for (std::uint32_t at = 0; at < records.size(); ++at) {
        if (is_object(records[at])) turns.push_back({records[at].head().version, drive, at});
      }
    }
    std::ranges::sort(turns, {}, &Turn::version);
    for (const Turn& turn : turns) {
      TIFFIN_TRY(admit(turn.drive, surveys_[turn.drive].records[turn.position],
                       places_[turn.drive][turn.position]));
    }
    return {};
  }

  Status admit(std::size_t drive, const Record& record, const disk::Place& place) {
    const disk::RecordHead& head = record.head();
    const Scope scope{names_.at(head.epoch), head.kind};
    const std::string_view parent = head.kind == KeyKind::kBlock ? record.parent() : "";
    while (!context_.catalog.has_entries_for(scope, record.key(), parent)) {
      if (context_.evictor.evict_from_disk()) continue;
      if (is_hard_pinned(record)) {
        return invalid(
            "the index is too small for the hard-pinned objects on the disk; raise "
            "max-objects, or free memory on the host. None was lost");
      }
      context_.ledger.erase(drive, place.record);
      drives_[drive]->space().release_payload(place, head.size);
      return {};
    }
    const Slot slot =
        context_.catalog.restore(scope, record.key(), parent, head.size, pin_of(head.state));
    context_.catalog.set_stamp(slot, stamp_of(record), head.group != 0);
    const bool stray = is_stray(drive, record);
    context_.ledger.adopt(
        slot, {head.version, head.payload_sum, head.group, stray ? disk::Place{} : place,
               static_cast<std::uint8_t>(drive), !stray});
    if (stray) strays_.push_back({drive, record, place, slot});
    // The member that carries the seal may be removed later.
    if (head.state.sealed == 0) context_.ledger.record_pin(slot);
    return {};
  }

  void adopt_namespaces() {
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (std::size_t at = 0; at < surveys_[drive].records.size(); ++at) {
        const Record& record = surveys_[drive].records[at];
        if (is_object(record)) continue;
        const disk::Place& place = places_[drive][at];
        const SpaceId space = context_.catalog.spaces().find(record.key());
        const bool stray = is_stray(drive, record);
        if (stray) strays_.push_back({drive, record, place});
        if (space != kNoSpace) {
          context_.ledger.adopt_space(space, record.head().version, drive,
                                      stray ? memory::kNoExtent : place.record);
        } else if (!stray) {
          context_.ledger.erase(drive, place.record);
        }
      }
    }
  }

  // The old records and payloads stay as they are until the new ones are durable.
  Status move_strays() {
    for (const Stray& stray : strays_) TIFFIN_TRY(move_in(stray));
    if (!strays_.empty()) TIFFIN_TRY(context_.sync());
    for (const Stray& stray : strays_) {
      disk::Drive& drive = *drives_[stray.drive];
      drive.scribe().erase(surveys_[stray.drive].offset_of(stray.record),
                           stray.record.stored_bytes());
      if (stray.place.record != memory::kNoExtent) drive.space().release_record(stray.place);
      if (stray.place.payload != memory::kNoExtent) {
        drive.space().release_payload(stray.place, stray.record.head().size);
      }
    }
    return {};
  }

  Status move_in(const Stray& stray) {
    Catalog& catalog = context_.catalog;
    if (!is_object(stray.record)) {
      const auto recorded = [&] {
        const SpaceId space = catalog.spaces().find(stray.record.key());
        return space == kNoSpace || context_.ledger.record_space(space, stray.drive);
      };
      while (!recorded()) {
        if (!context_.evictor.evict_from_disk()) return too_small(stray.drive);
      }
      return {};
    }
    const disk::RecordHead& head = stray.record.head();
    const Ledger::Copy& copy = context_.ledger[stray.slot];
    // A start that crashed here may have left the object in both places.
    if (!catalog.is_stored(stray.slot) || copy.version != head.version || copy.recorded) return {};
    if (!context_.writes.find_place(stray.slot, stray.drive).ok()) return too_small(stray.drive);
    disk::Drive& drive = *drives_[stray.drive];
    if (drive.copy_payload(stray.record.pieces(), drive.space().pieces(copy.place, head.size))) {
      context_.ledger.record(stray.slot);
      return {};
    }
    return fail(Code::kUnavailable,
                "cannot move a hard-pinned object within '{}'; check the drive, "
                "or start with its earlier size",
                printable(drive.options().folder));
  }

  void report() const {
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      const std::uint64_t damaged = surveys_[drive].damaged;
      context_.log(fmt::format(
          "disk '{}': {} of {} used; {}{}", printable(drives_[drive]->options().folder),
          format_size(drives_[drive]->space().used_bytes()),
          format_size(drives_[drive]->options().size_bytes), drives_[drive]->io_method(),
          damaged > 0 ? fmt::format("; {} damaged records dropped", damaged) : ""));
    }
  }

  const RestoreContext& context_;
  const Drives& drives_;
  std::vector<Survey> surveys_;
  std::vector<std::vector<disk::Place>> places_;  // For each drive, for each of its records.
  std::unordered_map<std::uint64_t, std::string_view> names_;  // By epoch.
  std::vector<Stray> strays_;
};

}  // namespace

Status restore(const RestoreContext& context, std::vector<disk::Survey> surveys) {
  return Restorer(context, std::move(surveys)).run();
}

}  // namespace tiffin::store
