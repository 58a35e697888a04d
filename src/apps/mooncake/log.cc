#include "apps/mooncake/log.h"

#include <unistd.h>

#include <map>
#include <set>

#include "apps/mooncake/codes.h"
#include "util/clock.h"
#include "util/errors.h"
#include "util/fork.h"
#include "util/log.h"

namespace tiffin::mooncake {
namespace {

struct LogState {
  std::mutex mutex;
  std::set<std::string, std::less<>> printed_once;
  std::map<Code, Time> quiet_until;
};

LogState& log_state() {
  static auto* const all = new PerProcess<LogState>;
  return all->get();
}

struct StderrSink {
  LogSink sink{LogLevel::kInfo, [](LogLevel /*level*/, std::string_view text) { log(text); }};
};

}  // namespace

void print_library_log() {
  static auto* const sink = new PerProcess<StderrSink>;
  sink->get();
}

void log(std::string_view text) {
  const std::string line = fmt::format("tiffin-mooncake: {}\n", text);
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

void log_once(std::string_view text) {
  const std::scoped_lock lock(log_state().mutex);
  if (log_state().printed_once.contains(text)) return;
  log_state().printed_once.emplace(text);
  log(text);
}

std::int64_t report_error(const Error& error) {
  if (error.code == Code::kLeased) return kHasLease;
  {
    const std::scoped_lock lock(log_state().mutex);
    Time& quiet_until = log_state().quiet_until[error.code];
    if (Clock::now() >= quiet_until) {
      quiet_until = Clock::now() + std::chrono::seconds(1);
      log(error.message);
    }
  }
  if (error.code == Code::kInvalidArgument) return kInvalid;
  if (error.code == Code::kStoreFull) return kNoSpace;
  return error.code == Code::kTimeout ? kTimedOut : kUnreachable;
}

}  // namespace tiffin::mooncake
