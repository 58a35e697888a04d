#include "disk/check.h"

#include <unistd.h>

#include <cstdio>
#include <memory>

#include "base/errors.h"
#include "base/sizes.h"
#include "cli/commands.h"

namespace tiffin::cli {
namespace {

// Redraws one line on a terminal. In a log it prints a line for each tenth.
class ProgressBar {
 public:
  void show(std::uint64_t done, std::uint64_t total) {
    constexpr std::uint64_t kWidth = 40;
    const std::uint64_t percent = done * 100 / total;
    const std::uint64_t step = on_terminal_ ? percent : percent / 10;
    if (std::exchange(last_step_, step) == step) return;
    fmt::print(stderr, "{}[{:<{}}] {:3}% of {}{}", on_terminal_ ? "\r" : "",
               std::string(percent * kWidth / 100, '#'), kWidth, percent, format_size(total),
               on_terminal_ && done < total ? "" : "\n");
  }

  void clear() {
    if (on_terminal_) fmt::print(stderr, "\r\x1b[K");
    last_step_ = on_terminal_ ? UINT64_MAX : last_step_;
  }

 private:
  bool on_terminal_ = ::isatty(STDERR_FILENO) == 1;
  std::uint64_t last_step_ = UINT64_MAX;
};

Status check(const std::string& folder) {
  constexpr unsigned kMaxNamed = 20;
  ProgressBar bar;
  unsigned named = 0;
  TIFFIN_LET(report, disk::check(folder, {[&](auto done, auto total) { bar.show(done, total); },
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
