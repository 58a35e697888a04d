// Compresses and decompresses values on threads of its own, for all drives of a node. Decompression
// goes first, because a client waits for it. Only start() is not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <vector>

#include "storage/disk/file.h"
#include "util/fd.h"
#include "util/thread.h"

namespace tiffin::disk {

// A write compresses `value`, and a read decompresses into it. Both spans must stay valid until the
// task's result is taken, or the threads are destroyed.
struct CodecTask {
  std::uint32_t tag;  // Chosen by the caller, and returned in the result.
  Direction direction;
  std::span<std::byte> value;
  std::span<std::byte> compressed;
  unsigned element_bytes = 1;
};

struct CodecResult {
  std::uint32_t tag;
  Direction direction;
  // 0 if the value would not take fewer pages compressed, or if the compressed bytes are malformed.
  std::uint32_t compressed_bytes = 0;
  std::uint64_t checksum = 0;  // Of the value, unless `compressed_bytes` is 0.
};

class CodecThreads {
 public:
  // `completion_event` signals take_results().
  explicit CodecThreads(const EventFd& completion_event) : completion_event_(completion_event) {}
  CodecThreads(const CodecThreads&) = delete;
  CodecThreads& operator=(const CodecThreads&) = delete;
  // Waits for the running tasks, and drops the others.
  ~CodecThreads();

  Status start(std::size_t drives);
  // The caller's buffers bound the number of tasks.
  void add(const CodecTask& task);
  std::vector<CodecResult> take_results();

 private:
  void run();

  const EventFd& completion_event_;
  std::vector<Thread> threads_;
  std::mutex mutex_;  // Guards all below.
  ConditionVariable changed_;
  std::deque<CodecTask> reads_;
  std::deque<CodecTask> writes_;
  std::vector<CodecResult> results_;
  unsigned compressing_ = 0;
  bool stopping_ = false;
};

}  // namespace tiffin::disk
