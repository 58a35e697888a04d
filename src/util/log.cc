#include "util/log.h"

#include <vector>

namespace tiffin {
namespace {

struct SinkList {
  std::mutex mutex;
  std::vector<const LogSink*> sinks;
};

// Never destroyed, because threads may log after main has returned.
SinkList& sink_list() {
  static auto* const list = new PerProcess<SinkList>;
  return list->get();
}

}  // namespace

LogSink::LogSink(LogLevel min_level, Handler handler)
    : min_level_(min_level), handler_(std::move(handler)) {
  const std::scoped_lock lock(sink_list().mutex);
  sink_list().sinks.push_back(this);
}

LogSink::~LogSink() {
  if (stamp_.is_inherited()) return;
  const std::scoped_lock lock(sink_list().mutex);
  std::erase(sink_list().sinks, this);
}

void write_log(LogLevel level, std::string_view message) {
  const std::scoped_lock lock(sink_list().mutex);
  for (const LogSink* const sink : sink_list().sinks) {
    if (level >= sink->min_level_) sink->handler_(level, message);
  }
}

}  // namespace tiffin
