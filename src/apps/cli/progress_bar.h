// A progress bar on standard error, for long-running commands.
#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

namespace tiffin::cli {

// Redraws one line on a terminal. Otherwise it prints a line for every 10%.
class ProgressBar {
 public:
  // `total_label` describes the total, as in "4 GiB".
  void show(std::uint64_t done, std::uint64_t total, std::string_view total_label) {
    constexpr std::uint64_t kWidth = 40;
    const std::uint64_t percent = done * 100 / total;
    const std::uint64_t step = on_terminal_ ? percent : percent / 10;
    if (std::exchange(last_step_, step) == step) return;
    fmt::print(stderr, "{}[{:<{}}] {:3}% of {}{}", on_terminal_ ? "\r" : "",
               std::string(percent * kWidth / 100, '#'), kWidth, percent, total_label,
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

}  // namespace tiffin::cli
