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

struct Said {
  std::mutex mutex;
  std::set<std::string, std::less<>> once;
  std::map<Code, Time> quiet_until;
};

Said& said() {
  static auto* const all = new PerProcess<Said>;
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
  const std::scoped_lock lock(said().mutex);
  if (said().once.contains(text)) return;
  said().once.emplace(text);
  log(text);
}

std::int64_t code_of(const Error& error) {
  if (error.code == Code::kLeased) return kHasLease;
  {
    const std::scoped_lock lock(said().mutex);
    Time& quiet_until = said().quiet_until[error.code];
    if (Clock::now() >= quiet_until) {
      quiet_until = Clock::now() + std::chrono::seconds(1);
      log(error.message);
    }
  }
  if (error.code == Code::kInvalidArgument) return kInvalid;
  if (error.code == Code::kStoreFull) return kNoRoom;
  return error.code == Code::kTimeout ? kTimedOut : kUnreachable;
}

}  // namespace tiffin::mooncake
