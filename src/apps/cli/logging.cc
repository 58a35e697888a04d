#include "apps/cli/logging.h"

#include <poll.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <nlohmann/json.hpp>

namespace tiffin::cli {
namespace {

constexpr const char* kTextPattern = "%Y-%m-%dT%H:%M:%S.%eZ %l %v";
constexpr const char* kJsonPattern =
    R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":%v})";
constexpr std::array kSpdlogLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                   spdlog::level::err};

std::string escape_message(std::string_view message, LogFormat format) {
  if (format == LogFormat::kJson)
    return nlohmann::json(message).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  std::string line;
  for (const char byte : message) {
    const auto code = static_cast<unsigned char>(byte);
    line += code < 0x20 ? fmt::format("\\x{:02x}", code) : std::string(1, byte);
  }
  return line;
}

// spdlog's own sinks block on a full pipe, which would stall the node, because a thread may log
// while it holds the store's lock. No mutex is needed, since calls of a LogSink never overlap.
class StderrSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit StderrSink(LogFormat format) : format_(format) {}

 private:
  static constexpr int kWriteTimeoutMs = 100;

  void sink_it_(const spdlog::details::log_msg& message) override {
    // A reader that has stalled costs one timeout, not one for each message.
    if (!write_pending(0)) {
      ++dropped_;
      return;
    }
    if (dropped_ > 0) {
      append(spdlog::level::warn,
             fmt::format("{} log messages were dropped, because standard error was full",
                         std::exchange(dropped_, 0)));
    }
    append(message.level, {message.payload.data(), message.payload.size()});
    write_pending(kWriteTimeoutMs);
  }

  void flush_() override {}

  void append(spdlog::level::level_enum level, std::string_view message) {
    const std::string escaped = escape_message(message, format_);
    spdlog::memory_buf_t line;
    formatter_->format({"", level, escaped}, line);
    pending_.append(line.data(), line.size());
  }

  // Returns whether everything was written. A pipe that polls as writable takes PIPE_BUF bytes
  // without blocking.
  bool write_pending(int timeout_ms) {
    while (!pending_.empty()) {
      pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
      if (::poll(&output, 1, timeout_ms) <= 0) return false;
      const ssize_t written =
          ::write(STDERR_FILENO, pending_.data(), std::min<std::size_t>(pending_.size(), PIPE_BUF));
      if (written <= 0) return false;
      pending_.erase(0, static_cast<std::size_t>(written));
    }
    return true;
  }

  const LogFormat format_;
  std::string pending_;  // Kept until it is written, so that no line is cut short.
  std::uint64_t dropped_ = 0;
};

}  // namespace

LogSink::Handler make_stderr_log_handler(LogFormat format) {
  const auto logger = std::make_shared<spdlog::logger>("", std::make_shared<StderrSink>(format));
  logger->set_level(spdlog::level::debug);
  logger->set_pattern(format == LogFormat::kJson ? kJsonPattern : kTextPattern,
                      spdlog::pattern_time_type::utc);
  return [logger](LogLevel level, std::string_view message) {
    logger->log(kSpdlogLevels.at(static_cast<std::size_t>(level)), spdlog::string_view_t(message));
  };
}

}  // namespace tiffin::cli
