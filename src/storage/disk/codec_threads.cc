#include "storage/disk/codec_threads.h"

#include <algorithm>
#include <utility>

#include "storage/disk/format.h"
#include "util/kernels/compression.h"
#include "util/sizes.h"

namespace tiffin::disk {
namespace {

// Four cores keep up with an NVMe drive.
constexpr std::size_t kCodecThreadsPerDrive = 4;
constexpr std::size_t kMaxCodecThreads = 32;

std::size_t transcode(const CodecTask& task) {
  if (task.direction == Direction::kRead)
    return kernels::decompress(task.compressed, task.value) ? task.compressed.size() : 0;
  const std::size_t size =
      kernels::compress(task.value, task.element_bytes, task.compressed).value_or(0);
  return round_up(size, kPageBytes) < round_up(task.value.size(), kPageBytes) ? size : 0;
}

// The checksum is that of the value and not of its compressed form, so it checks the codec too.
CodecResult run_task(const CodecTask& task) {
  const std::size_t size = transcode(task);
  return {task.tag, task.direction, static_cast<std::uint32_t>(size),
          size > 0 ? checksum(task.value) : 0};
}

}  // namespace

CodecThreads::~CodecThreads() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (Thread& thread : threads_) thread.join();
}

Status CodecThreads::start(std::size_t drives) {
  const std::size_t count =
      std::min({kCodecThreadsPerDrive * drives, kMaxCodecThreads, std::size_t{usable_cores()}});
  while (threads_.size() < count) {
    TIFFIN_LET(thread, start_thread("tiffin-codec", [this] { run(); }));
    threads_.push_back(std::move(thread));
  }
  return {};
}

void CodecThreads::add(const CodecTask& task) {
  {
    const std::scoped_lock lock(mutex_);
    (task.direction == Direction::kRead ? reads_ : writes_).push_back(task);
  }
  changed_.notify_one();
}

std::vector<CodecResult> CodecThreads::take_results() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(results_, {});
}

// A thread that has just served a read takes a write if none is running, so that steady reads
// cannot keep the memory of the queued writes from being freed.
void CodecThreads::run() {
  std::unique_lock lock(mutex_);
  for (bool writing = false;;) {
    changed_.wait(lock, [&] { return stopping_ || !reads_.empty() || !writes_.empty(); });
    if (stopping_) return;
    writing = reads_.empty() || (!writes_.empty() && !writing && compressing_ == 0);
    std::deque<CodecTask>& source = writing ? writes_ : reads_;
    const CodecTask task = source.front();
    source.pop_front();
    compressing_ += writing ? 1 : 0;
    lock.unlock();
    const CodecResult result = run_task(task);
    lock.lock();
    compressing_ -= writing ? 1 : 0;
    if (results_.empty()) completion_event_.notify();
    results_.push_back(result);
  }
}

}  // namespace tiffin::disk
