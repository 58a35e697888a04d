#include "storage/store/restore.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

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

// A crash during an earlier relocation may have left the object in both locations.
bool is_to_be_moved(const RestoreContext& context, const Stray& stray) {
  return context.catalog.objects().is_stored(stray.slot) &&
         context.ledger[stray.slot].version == stray.version &&
         !context.ledger[stray.slot].recorded;
}

class Restorer {
 public:
  Restorer(const RestoreContext& context, std::vector<Survey> surveys)
      : context_(context), drives_(context.drives), surveys_(std::move(surveys)) {}

  Result<std::vector<Stray>> run() {
    note_versions();
    drop_invalidated();
    drop_unsealed_groups();
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) TIFFIN_TRY(fit_to_size(drive));
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (const disk::Piece& cells : surveys_[drive].dropped) {
        drives_[drive]->scribe().erase(cells.offset, cells.bytes);
      }
    }
    TIFFIN_TRY(admit_objects());
    TIFFIN_TRY(adopt_namespaces());
    for (const Stray& stray : strays_) {
      if (is_to_be_moved(context_, stray) &&
          !context_.writes.find_place(stray.slot, stray.drive).ok())
        return too_small(stray.drive);
    }
    return std::move(strays_);
  }

 private:
  void note_versions() const {
    for (const Survey& survey : surveys_) {
      for (const Record& record : survey.records) {
        const disk::RecordHead& head = record.head();
        context_.ledger.skip_versions_to(std::max({head.version, head.epoch, head.group}));
      }
    }
  }

  void drop_invalidated() {
    std::map<std::string_view, std::uint64_t> newest;
    for (const Survey& survey : surveys_) {
      for (const Record& record : survey.records) {
        if (is_object(record)) continue;
        newest[record.key()] = std::max(newest[record.key()], record.head().version);
      }
    }
    for (Survey& survey : surveys_) {
      auto& names = names_.emplace_back();
      for (const Record& record : survey.records) {
        if (!is_object(record) && newest[record.key()] == record.head().version)
          names[record.head().version] = record.key();
      }
      survey.drop_if([&](const Record& record) {
        return !names.contains(is_object(record) ? record.head().epoch : record.head().version);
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

  // Admits the oldest first, which sets the eviction order and lets newer values replace older
  // ones.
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
    const Scope scope{names_[drive].at(head.epoch), head.kind};
    const std::string_view parent = head.kind == KeyKind::kBlock ? record.parent() : "";
    const auto leave_out = [&] {
      if (is_stray(drive, record)) return add_stray(drive, record, place, kNoSlot);
      context_.ledger.erase(drive, place.record);
      drives_[drive]->space().release_payload(place, head.size);
    };
    const bool hidden = head.state.hidden != 0 && is_hard_pinned(record);
    TIFFIN_LET(is_torn, hidden ? Result<bool>(false) : is_torn_overwrite(drive, record, scope));
    if (is_torn) {
      leave_out();
      return {};
    }
    while (!context_.catalog.has_entries_for(scope, record.key(), parent)) {
      if (context_.evictor.evict_from_disk()) continue;
      if (is_hard_pinned(record)) {
        return invalid(
            "the index is too small for the hard-pinned objects on the disk; raise "
            "max-objects, or free memory on the host. None was lost");
      }
      leave_out();
      return {};
    }
    const Slot slot = context_.catalog.restore(scope, record.key(), parent, head.size,
                                               pin_of(head.state), hidden);
    context_.catalog.set_stamp(slot, stamp_of(record), head.group != 0);
    const bool out_of_bounds = is_stray(drive, record);
    context_.ledger.adopt(slot, {.version = head.version,
                                 .sum = head.payload_sum,
                                 .group = head.group,
                                 .place = out_of_bounds ? disk::Place{} : place,
                                 .drive = static_cast<std::uint8_t>(drive),
                                 .recorded = !out_of_bounds,
                                 .synced = true});
    if (out_of_bounds) add_stray(drive, record, place, slot);
    // Seal every member, because the one that has the seal may be removed later.
    if (head.state.sealed == 0) context_.ledger.record_pin(slot);
    return {};
  }

  // A crash during an overwrite can leave both records, and the later one without its payload.
  Result<bool> is_torn_overwrite(std::size_t drive, const Record& record, const Scope& scope) {
    if (scope.kind != KeyKind::kNamed ||
        context_.catalog.objects().find(scope, record.key()) == kNoSlot)
      return false;
    const disk::ValueState state = drives_[drive]->verify(record);
    if (state != disk::ValueState::kUnreadable) return state == disk::ValueState::kDamaged;
    return fail(Code::kUnavailable, "cannot read a value in '{}'; check the drive. None was lost",
                printable(drives_[drive]->options().folder));
  }

  void add_stray(std::size_t drive, const Record& record, const disk::Place& place, Slot slot) {
    strays_.push_back({.drive = drive,
                       .cells = {surveys_[drive].offset_of(record), record.stored_bytes()},
                       .pieces = {record.pieces().begin(), record.pieces().end()},
                       .size = record.head().size,
                       .version = record.head().version,
                       .place = place,
                       .slot = slot});
  }

  Status adopt_namespaces() {
    const Spaces& spaces = context_.catalog.objects().spaces();
    std::vector<std::pair<std::size_t, std::string_view>> moved;
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (std::size_t at = 0; at < surveys_[drive].records.size(); ++at) {
        const Record& record = surveys_[drive].records[at];
        if (is_object(record)) continue;
        const disk::Place& place = places_[drive][at];
        const SpaceId space = spaces.find(record.key());
        const bool out_of_bounds = is_stray(drive, record);
        if (out_of_bounds) {
          add_stray(drive, record, place, kNoSlot);
          moved.emplace_back(drive, record.key());
        }
        if (space != kNoSpace) {
          context_.ledger.adopt_space(space, record.head().version, drive,
                                      out_of_bounds ? memory::kNoExtent : place.record);
        } else if (!out_of_bounds) {
          context_.ledger.erase(drive, place.record);
        }
      }
    }
    const auto record_twice = [&](std::size_t drive, std::string_view name) {
      const SpaceId space = spaces.find(name);
      return space == kNoSpace || context_.ledger.record_space(space, drive);
    };
    for (const auto& [drive, name] : moved) {
      while (!record_twice(drive, name)) {
        if (!context_.evictor.evict_from_disk()) return too_small(drive);
      }
    }
    // A namespace may have only one record, after format 1 or corruption. If the drive is full, the
    // second is added with its next write.
    for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
      for (const auto& [epoch, name] : names_[drive]) record_twice(drive, name);
    }
    return {};
  }

  const RestoreContext& context_;
  const Drives& drives_;
  std::vector<Survey> surveys_;
  std::vector<std::vector<disk::Place>> places_;  // By drive, then by record.
  // The names of the namespaces, by drive and then by epoch.
  std::vector<std::unordered_map<std::uint64_t, std::string_view>> names_;
  std::vector<Stray> strays_;
};

}  // namespace

Result<std::vector<Stray>> restore(const RestoreContext& context,
                                   std::vector<disk::Survey> surveys) {
  return Restorer(context, std::move(surveys)).run();
}

// The old records and payloads stay as they are until the new ones are durable.
Status move_strays(const RestoreContext& context, std::span<const Stray> strays,
                   const std::function<Status()>& sync) {
  if (strays.empty()) return {};
  std::vector<Slot> copied;
  for (const Stray& stray : strays) {
    if (!is_to_be_moved(context, stray)) continue;
    disk::Drive& drive = *context.drives[stray.drive];
    const auto target = drive.space().pieces(context.ledger[stray.slot].place, stray.size);
    if (!disk::with_retries([&] { return drive.copy_payload(stray.pieces, target); })) {
      return fail(Code::kUnavailable,
                  "cannot move a hard-pinned object within '{}'; check the drive, "
                  "or start with its earlier size",
                  printable(drive.options().folder));
    }
    copied.push_back(stray.slot);
  }
  TIFFIN_TRY(sync());
  for (const Slot slot : copied) context.ledger.write_record(slot);
  TIFFIN_TRY(sync());
  for (const Stray& stray : strays) {
    disk::Drive& drive = *context.drives[stray.drive];
    drive.scribe().erase(stray.cells.offset, stray.cells.bytes);
    if (stray.place.record != memory::kNoExtent) drive.space().release_record(stray.place);
    if (stray.place.payload != memory::kNoExtent)
      drive.space().release_payload(stray.place, stray.size);
  }
  return sync();
}

}  // namespace tiffin::store
