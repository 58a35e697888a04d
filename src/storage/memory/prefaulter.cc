#include "storage/memory/prefaulter.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "util/thread.h"

namespace tiffin::memory {
namespace {

constexpr int kBackgroundNiceness = 10;
// One thread faults this much in within about a second, so a further thread would gain little.
constexpr std::uint64_t kBytesPerThread = kGiB;

// If `cpus` is empty or the call fails, the thread keeps its affinity. That costs only speed, since
// the memory policy places the pages.
void set_cpu_affinity(const std::vector<unsigned>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const unsigned cpu : cpus) CPU_SET(cpu, &set);
  ::sched_setaffinity(0, sizeof set, &set);
}

}  // namespace

Prefaulter::Prefaulter(std::byte* arena, const Segments& segments, const NumaSystem& numa)
    : numa_(numa), tasks_(segments.size()) {
  for (SegmentId id = 0; id < segments.size(); ++id) {
    const Segment& segment = segments[id];
    tasks_[id].range = {arena + segment.offset, segment.size};
    tasks_[id].numa_node = segment.numa_node;
    if (segment.numa_node != kAnyNumaNode) tasks_[id].cpus = numa.cpus_of(segment.numa_node);
  }
}

Prefaulter::~Prefaulter() {
  stopping_ = true;
  for (Thread& thread : threads_) thread.join();
}

Status Prefaulter::start() {
  std::uint64_t wanted = 0;
  for (const Task& task : tasks_) {
    wanted += std::min(divide_up(task.range.size(), kBytesPerThread), kMaxThreadsPerSegment);
  }
  const std::uint64_t count = std::min<std::uint64_t>(wanted, usable_cores());
  for (std::size_t number = 0; number < count; ++number) {
    Result<Thread> thread = start_thread("tiffin-prefault", [this, number] { run(number); });
    if (!thread.ok()) return threads_.empty() ? Status(thread.error()) : Status();
    threads_.push_back(*std::move(thread));
  }
  return {};
}

// A thread that has finished its segment goes on to the next, so even one thread covers all.
void Prefaulter::run(std::size_t first_task) {
  ::setpriority(PRIO_PROCESS, static_cast<id_t>(::gettid()), kBackgroundNiceness);
  for (std::size_t step = 0; step < tasks_.size(); ++step) {
    Task& task = tasks_[(first_task + step) % tasks_.size()];
    set_cpu_affinity(task.cpus);
    while (!stopping_ && fault_in_next_page(task)) {
    }
  }
}

void Prefaulter::finish_within(Clock::duration limit) {
  using Seconds = std::chrono::duration<double>;
  constexpr std::chrono::milliseconds kSampleTime{100};
  const Time start = Clock::now();
  const std::uint64_t faulted_at_start = faulted_bytes_;
  std::uint64_t wanted = 0;
  for (const Task& task : tasks_) wanted += task.range.size();
  const auto is_on_schedule = [&] {
    const Clock::duration taken = Clock::now() - start;
    const auto done = static_cast<double>(faulted_bytes_ - faulted_at_start);
    // The rate varies, above all in a virtual machine whose host has yet to back its memory.
    const bool may_finish =
        Seconds(taken) * static_cast<double>(wanted - faulted_at_start) < 2 * Seconds(limit) * done;
    return taken < kSampleTime || (may_finish && taken < limit);
  };
  for (Task& task : tasks_) {
    while (is_on_schedule() && fault_in_next_page(task)) {
    }
  }
}

// Proceeds from low to high addresses, the order in which the allocator uses them.
bool Prefaulter::fault_in_next_page(Task& task) {
  const std::uint64_t offset = task.claimed_bytes.fetch_add(kHugePageBytes);
  if (offset >= task.range.size()) return false;
  const auto part =
      task.range.subspan(offset, std::min(kHugePageBytes, task.range.size() - offset));
  if (fault_in(part)) huge_page_bytes_ += part.size();
  if (task.numa_node != kAnyNumaNode) {
    const NumaNodeId actual = numa_.node_of(part.data());
    if (actual != kAnyNumaNode && actual != task.numa_node) misplaced_bytes_ += part.size();
  }
  faulted_bytes_ += part.size();
  return true;
}

}  // namespace tiffin::memory
