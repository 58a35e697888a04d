// Faults the arena in on background threads, so that a put seldom waits for the kernel.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "storage/memory/segments.h"
#include "util/thread.h"

namespace tiffin::memory {

class Prefaulter {
 public:
  static constexpr std::uint64_t kMaxThreadsPerSegment = 8;

  // `arena` and `numa` must outlive the prefaulter.
  Prefaulter(std::byte* arena, const Segments& segments, const NumaSystem& numa);
  Prefaulter(const Prefaulter&) = delete;
  Prefaulter& operator=(const Prefaulter&) = delete;
  // Stops the threads, each of which first finishes at most one huge page.
  ~Prefaulter();

  // Starts no more threads than there are usable cores. Fails only if it can start none.
  Status start();
  // Helps the threads until the arena is faulted in. Gives up after `limit`, or as soon as the rate
  // so far shows that this would take far longer.
  void finish_within(Clock::duration limit);

  // The segments are faulted in concurrently, so these bytes are not a prefix of the arena.
  std::uint64_t faulted_bytes() const { return faulted_bytes_; }
  std::uint64_t huge_page_bytes() const { return huge_page_bytes_; }
  // The bytes that are not on their segment's NUMA node, sampled at one page in each 2 MiB.
  std::uint64_t misplaced_bytes() const { return misplaced_bytes_; }

 private:
  struct Task {
    std::span<std::byte> range;
    NumaNodeId numa_node = kAnyNumaNode;
    std::vector<unsigned> cpus;
    std::atomic<std::uint64_t> claimed_bytes = 0;
  };

  void run(std::size_t first_task);
  // Returns false if the task has no page left.
  bool fault_in_next_page(Task& task);

  const NumaSystem& numa_;
  std::vector<Task> tasks_;  // One for each segment.
  std::atomic<std::uint64_t> faulted_bytes_ = 0;
  std::atomic<std::uint64_t> huge_page_bytes_ = 0;
  std::atomic<std::uint64_t> misplaced_bytes_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<Thread> threads_;
};

}  // namespace tiffin::memory
