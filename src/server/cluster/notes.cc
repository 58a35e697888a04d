#include "server/cluster/notes.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

const roster::Note* find_note(const roster::Snapshot& snapshot, const std::string& name) {
  const auto found = snapshot.notes.find(name);
  return found != snapshot.notes.end() ? &found->second : nullptr;
}

bool may_have_forgotten(const roster::Snapshot& snapshot) {
  return snapshot.notes.size() >= kMaxAbsentees;
}

// Turns the record's known writes into possible ones. The record may be older than the node's
// values, so it must not cause a hard pin to be deleted.
void turn_into_doubt(roster::Note& note) {
  note.stale_names = note.has_missed_names();
  note.void_all = note.void_all || !note.void_spaces.empty();
  note.void_spaces.clear();
  note.missed.emplace();
}

// Whether a record that this node has seen is now missing, or older than it was.
bool is_lost(const roster::Snapshot& snapshot, const Memory& memory, const std::string& name) {
  const roster::Note* const note = find_note(snapshot, name);
  if (note == nullptr) return !may_have_forgotten(snapshot);
  const auto lacks = [&](std::int64_t revision, const roster::Amendment& amendment) {
    return note->revision < revision || !note->amendment.may_follow(amendment);
  };
  const roster::Note& remembered = memory.snapshot.notes.at(name);
  const auto own = memory.amended.find(name);
  return lacks(remembered.revision, remembered.amendment) ||
         (own != memory.amended.end() && lacks(own->second.least_revision, own->second.amendment));
}

// Returns why etcd cannot show what these previously clustered disks have missed; empty if it can.
std::string why_unknown(const roster::Snapshot& snapshot, const roster::Note* note,
                        const store::Lineage& lineage, const NetworkOptions& options) {
  if (!lineage.cluster.empty() && lineage.cluster != options.cluster) {
    return fmt::format("the disks belong to the cluster '{}', not '{}'; check --cluster",
                       printable(lineage.cluster), printable(options.cluster));
  }
  if (note == nullptr) {
    return fmt::format(
        "the disks have been in a cluster, but {} has no record of them in the cluster '{}'; check "
        "--etcd and --cluster",
        options.etcd.name, printable(options.cluster));
  }
  if (note->etcd_id == 0 || note->etcd_id == snapshot.etcd_id) return {};
  return fmt::format("{} was restored from a backup, which may not show what the disks have missed",
                     options.etcd.name);
}

// Builds the record of a node whose own is missing. Any node that had seen it would have restored
// it on registering, so only nodes that joined the wiped etcd can have written anything.
roster::Note note_after_loss(const roster::Snapshot& snapshot, const Memory& memory) {
  roster::Note note{.void_all = may_have_forgotten(snapshot)};
  roster::MissedWrites& missed = note.missed.emplace();
  for (const auto& [name, other] : snapshot.notes) {
    const roster::Note* const known = find_note(memory.snapshot, name);
    if (other.recreated || (known != nullptr && known->incarnation == other.incarnation)) continue;
    missed.writers[other.incarnation] = 0;
  }
  return note;
}

}  // namespace

const roster::Member* find_member(const roster::Snapshot& snapshot, const std::string& name) {
  const auto found = std::ranges::lower_bound(snapshot.members, name, {}, &roster::Member::name);
  return found != snapshot.members.end() && found->name == name ? &*found : nullptr;
}

Result<roster::Note> note_at_start(const roster::Snapshot& snapshot, const std::string& name,
                                   const store::Lineage& lineage, const NetworkOptions& options) {
  const roster::Note* const kept = find_note(snapshot, name);
  roster::Note note = kept != nullptr ? *kept : roster::Note{};
  if (lineage.identity == 0 || lineage.is_newcomer) return roster::Note{.revision = note.revision};

  if (const std::string why = why_unknown(snapshot, kept, lineage, options); !why.empty()) {
    if (options.force_join == ForceJoin::kNever && !lineage.is_detached) {
      return invalid(
          "{}. Nothing was changed. To join anyway, start once with `--force-join keep` if no key "
          "was removed or replaced while this node was away, or else with `--force-join hide`",
          why);
    }
    turn_into_doubt(note);
    note.void_all = note.void_all || options.force_join != ForceJoin::kKeep;
  } else if (lineage.ran_alone || (note.run != lineage.run && note.run != lineage.previous_run)) {
    turn_into_doubt(note);
    note.void_names = true;
  } else if (!note.missed && !lineage.cluster.empty()) {
    // A member of an earlier release has rewritten the record without its list of writes.
    note.stale_names = true;
  }
  return note;
}

bool has_lost_data(const roster::Snapshot& snapshot, const Memory& memory) {
  const roster::Note* const own = find_note(snapshot, memory.name);
  return own == nullptr || own->recreated || snapshot.revision < memory.snapshot.revision ||
         snapshot.etcd_id != memory.snapshot.etcd_id ||
         std::ranges::any_of(
             memory.snapshot.notes,
             [&](const auto& remembered) { return is_lost(snapshot, memory, remembered.first); });
}

std::map<std::string, roster::Note> notes_to_repair(const roster::Snapshot& snapshot,
                                                    const Memory& memory) {
  std::map<std::string, roster::Note> repairs;
  for (const auto& [name, remembered] : memory.snapshot.notes) {
    const roster::Note* const current = find_note(snapshot, name);
    const bool was_away = find_member(memory.snapshot, name) == nullptr;
    const bool has_left_for_good = was_away && remembered.void_all && remembered.run == 0;
    if (name == memory.name || has_left_for_good) continue;
    if (current == nullptr && is_lost(snapshot, memory, name)) {
      roster::Note& note = repairs[name] = remembered;
      turn_into_doubt(note);
      note.void_all = note.void_all || was_away;
      note.revision = 0;
      note.etcd_id = snapshot.etcd_id;
      note.recreated = true;
    } else if (current != nullptr && was_away && !current->void_all &&
               (current->recreated || is_lost(snapshot, memory, name))) {
      (repairs[name] = *current).void_all = true;
    }
  }
  return repairs;
}

roster::Note note_on_return(const roster::Snapshot& snapshot, const Memory& memory, bool unbroken,
                            std::uint64_t attempted) {
  const roster::Note* const kept = find_note(snapshot, memory.name);
  if (kept == nullptr) return unbroken ? roster::Note{} : note_after_loss(snapshot, memory);
  roster::Note note = *kept;
  const bool is_current = note.incarnation == attempted ||
                          note.incarnation == memory.snapshot.notes.at(memory.name).incarnation;
  if (unbroken && has_lost_data(snapshot, memory) && !(is_current && note.void_all))
    return {.revision = note.revision};
  if (!note.missed) note.stale_names = true;
  if (!is_current) turn_into_doubt(note);
  return note;
}

}  // namespace tiffin::cluster
