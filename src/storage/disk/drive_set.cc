#include "storage/disk/drive_set.h"

#include <algorithm>
#include <map>
#include <set>

#include "util/errors.h"
#include "util/random.h"

namespace tiffin::disk {
namespace {

Header header_of(const Folder& folder) { return folder.scan.header.value_or(Header{}); }
bool has_header(const Folder& folder) { return !folder.is_blank() && folder.scan.header; }

// A header lists no members if it has format 1 or its migration was interrupted.
Status check_same_set(const Folder& folder, const Folder& newest) {
  const Header header = header_of(folder);
  const Header latest = header_of(newest);
  const bool names_members = latest.members[0] != 0;
  std::string_view fault;
  if (header.set_id != 0 && latest.set_id != 0 && header.set_id != latest.set_id) {
    fault = "belongs to another node than";
  } else if (names_members && !latest.has_member(header.drive_id)) {
    fault = "is not, or no longer, in the set of drives of";
  } else if (header.run_id != latest.run_id && header.next_run_id != latest.run_id) {
    fault = "is from another node or an earlier run than";
  } else {
    return {};
  }
  return fail(Code::kUnavailable,
              "'{}' {} '{}'; leave out the wrong one, or delete what it holds with "
              "`tiffin disk reset DIR`. Nothing was changed",
              printable(folder.path), fault, printable(newest.path));
}

Error missing_drives(std::span<const Folder> folders, std::size_t missing, std::size_t members) {
  const auto blank = std::ranges::find_if(folders, &Folder::is_blank);
  return fail(
      Code::kUnavailable,
      "{} of this node's {} drives {} missing{}; mount and give all of them, or give up what "
      "is missing with `tiffin disk accept {}`. Nothing was changed",
      missing, members, missing == 1 ? "is" : "are",
      blank != folders.end() ? fmt::format(", and '{}' holds none", printable(blank->path)) : "",
      as_arguments(folders));
}

// Gives a random id to each drive that does not yet have a unique one in this set.
void assign_ids(std::span<DriveFiles* const> drives, std::uint64_t set) {
  std::set<std::uint32_t> taken{0};
  std::vector<Header*> without_id;
  for (DriveFiles* const drive : drives) {
    if (drive->header.set_id != set || !taken.insert(drive->header.drive_id).second)
      without_id.push_back(&drive->header);
  }
  for (Header* const header : without_id) {
    do {
      header->drive_id = static_cast<std::uint32_t>(random_uint64());
    } while (!taken.insert(header->drive_id).second);
  }
}

Status write_shared_header(DriveFiles& drive, Header shared, bool joining) {
  shared.format = kFormatVersion;
  shared.drive_id = drive.header.drive_id;
  shared.joining = joining ? 1 : 0;
  shared.has_no_pinned_blocks = drive.header.has_no_pinned_blocks;
  shared.budget_day = drive.header.budget_day;
  shared.budget_spent = drive.header.budget_spent;
  drive.header = shared;
  return drive.write_header();
}

}  // namespace

Result<Header> latest_header(std::span<const Folder> folders) {
  const Folder* newest = nullptr;
  const auto age = [](const Folder& folder) {
    return std::pair(header_of(folder).run_count, header_of(folder).format);
  };
  for (const Folder& folder : folders) {
    if (has_header(folder) && (newest == nullptr || age(folder) > age(*newest))) newest = &folder;
  }
  if (newest == nullptr) return Header{};
  std::map<std::uint32_t, const Folder*> by_id;
  for (const Folder& folder : folders) {
    if (!has_header(folder)) continue;
    TIFFIN_TRY(check_same_set(folder, *newest));
    const auto [first, is_new] = by_id.emplace(header_of(folder).drive_id, &folder);
    if (is_new || first->first == 0) continue;
    return fail(Code::kUnavailable, "'{}' is a copy of '{}'; leave one out. Nothing was changed",
                printable(folder.path), printable(first->second->path));
  }
  return header_of(*newest);
}

Status check_set_is_complete(std::span<const Folder> folders, const Header& latest) {
  for (const Folder& folder : folders) {
    if (!folder.scan.refusal_reason.empty()) {
      return fail(Code::kUnavailable,
                  "'{0}' is damaged: {1}; check the drive, or give up what is damaged with "
                  "`tiffin disk repair {0}`. Nothing was changed",
                  printable(folder.path), folder.scan.refusal_reason);
    }
    if (folder.is_blank() || has_header(folder)) continue;
    return fail(Code::kUnavailable,
                "'{}' has lost its header, so it may be another node's or have missed removals; if "
                "it is neither, run `tiffin disk accept {}`. Nothing was changed",
                printable(folder.path), as_arguments(folders));
  }
  std::size_t members = 0;
  std::size_t missing = 0;
  for (const std::uint32_t member : latest.members) {
    if (member == 0) break;
    ++members;
    const auto is_member = [&](const Folder& folder) {
      return header_of(folder).drive_id == member;
    };
    if (std::ranges::none_of(folders, is_member)) ++missing;
  }
  return missing == 0 ? Status() : missing_drives(folders, missing, members);
}

// There are two phases. The first gives every drive its id and the id of the next run. Only the
// second writes headers that require those ids on the other drives.
Status write_set_headers(std::span<DriveFiles* const> drives, Header latest, Header next) {
  if (latest.set_id == 0) latest.set_id = random_uint64() | 1U;
  assign_ids(drives, latest.set_id);
  latest.next_run_id = next.run_id;
  if (drives.size() > 1) {
    for (DriveFiles* const drive : drives)
      TIFFIN_TRY(write_shared_header(*drive, latest, drive->header.joining != 0));
  }
  next.set_id = latest.set_id;
  next.run_count = latest.run_count + 1;
  next.next_run_id = next.run_id;
  next.members = {};
  std::ranges::transform(drives, next.members.begin(),
                         [](const DriveFiles* drive) { return drive->header.drive_id; });
  // New drives go last, so that none has the new header before the existing drives list it.
  std::vector<DriveFiles*> in_order(drives.begin(), drives.end());
  std::ranges::stable_sort(in_order, {},
                           [](const DriveFiles* drive) { return drive->header.joining; });
  for (DriveFiles* const drive : in_order) TIFFIN_TRY(write_shared_header(*drive, next, false));
  return {};
}

std::string as_arguments(std::span<const Folder> folders) {
  std::string arguments;
  for (const Folder& folder : folders)
    arguments += (arguments.empty() ? "" : " ") + printable(folder.path);
  return arguments;
}

}  // namespace tiffin::disk
