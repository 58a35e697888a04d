// Implements `tiffin check`, which verifies a disk folder offline.
#include "storage/disk/check.h"

#include <algorithm>
#include <cstdio>
#include <memory>

#include "apps/cli/commands.h"
#include "apps/cli/progress_bar.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

std::string describe_drive(const disk::Header& header) {
  std::string text = fmt::format("format {}", header.format);
  const auto drives = std::ranges::count_if(header.members, [](auto id) { return id != 0; });
  if (drives > 0) text += fmt::format("; one of {} in the set {:016x}", drives, header.set_id);
  if (header.identity != 0) text += fmt::format("; member disk-{:08x}", header.identity);
  if (!header.cluster_name().empty())
    text += fmt::format(" of the cluster '{}'", printable(header.cluster_name()));
  return header.detached != 0 ? text + ", detached" : text;
}

Status check(const std::string& folder) {
  constexpr unsigned kMaxListedKeys = 20;
  ProgressBar bar;
  unsigned listed = 0;
  TIFFIN_LET(report, disk::check(folder, {[&](auto done, auto total) {
                                            bar.show(done, total, format_size(total));
                                          },
                                          [&](std::string_view key) {
                                            if (++listed > kMaxListedKeys) return;
                                            bar.clear();
                                            fmt::print("damaged: {}\n", printable(key));
                                          }}));
  fmt::print("{} objects, {}: {} damaged values, {} damaged records\n", report.objects,
             format_size(report.bytes), report.corrupt_values, report.corrupt_records);
  if (report.hidden_objects > 0) fmt::print("{} of them are hidden\n", report.hidden_objects);
  if (report.compressed_objects > 0) {
    fmt::print("{} of them are compressed, which saves {}\n", report.compressed_objects,
               format_size(report.saved_bytes));
  }
  if (report.header) fmt::print("{}\n", describe_drive(*report.header));
  if (!report.refusal_reason.empty()) {
    return fail(Code::kUnavailable,
                "'{0}' is damaged: {1}; a node will refuse it until the cause is fixed, or the "
                "data is discarded with `tiffin disk repair {0}`",
                printable(folder), report.refusal_reason);
  }
  if (report.corrupt_values + report.corrupt_records == 0) return {};
  return fail(Code::kUnavailable,
              "'{}' is damaged; a node will serve the rest, and report the lost keys as misses",
              printable(folder));
}

}  // namespace

void add_check(CLI::App& app, Status& status) {
  auto folder = std::make_shared<std::string>();
  CLI::App& command = *app.add_subcommand("check", "Verify a disk folder that no node is using");
  command.add_option("folder", *folder, "The folder that was given to --disk")->required();
  command.callback([folder, &status] { status = check(*folder); });
}

}  // namespace tiffin::cli
