#include "disk/check.h"

#include <cstdio>
#include <memory>

#include "base/errors.h"
#include "base/sizes.h"
#include "cli/commands.h"
#include "cli/progress_bar.h"

namespace tiffin::cli {
namespace {

Status check(const std::string& folder) {
  constexpr unsigned kMaxNamed = 20;
  ProgressBar bar;
  unsigned named = 0;
  TIFFIN_LET(report, disk::check(folder, {[&](auto done, auto total) {
                                            bar.show(done, total, format_size(total));
                                          },
                                          [&](std::string_view key) {
                                            if (++named > kMaxNamed) return;
                                            bar.clear();
                                            fmt::print("damaged: {}\n", printable(key));
                                          }}));
  fmt::print("{} objects, {}: {} damaged values, {} damaged records\n", report.objects,
             format_size(report.bytes), report.damaged_values, report.damaged_records);
  if (report.damaged_values + report.damaged_records == 0) return {};
  return fail(Code::kUnavailable,
              "'{}' is damaged; a node will serve the rest, and miss what is lost",
              printable(folder));
}

}  // namespace

void add_check(CLI::App& app, Status& status) {
  auto folder = std::make_shared<std::string>();
  CLI::App& command = *app.add_subcommand("check", "Verify a disk's folder that no node is using");
  command.add_option("folder", *folder, "As it was given to --disk")->required();
  command.callback([folder, &status] { status = check(*folder); });
}

}  // namespace tiffin::cli
