// CopyPlan describes a batch of copies, gathers, scatters and RoPE rotations, and runs it on the
// CPU. The GPU path consumes the same plan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "tiffin/types.h"
#include "util/kernels/rotation.h"
#include "util/sizes.h"

namespace tiffin::kernels {

inline constexpr unsigned kMaxCopyThreads = 64;
// A smaller plan fits in a core's own cache, where the next reader benefits from it.
inline constexpr std::uint64_t kMinNonTemporalBytes = 512 * kKiB;

// Returns how many threads should help the caller to copy `bytes`; see CopyPlan::run().
unsigned helpers_for(unsigned threads, std::uint64_t bytes);

class CopyPlan {
 public:
  // Concatenates `pieces` at `target`.
  void gather(std::byte* target, std::span<const Source> pieces);
  // Fills `pieces` in order, until `source` is used up.
  void scatter(std::span<const std::byte> source, std::span<const Target> pieces);
  // `target` and `source` must have the same number and length of runs.
  void copy(const Target& target, const Source& source) {
    add({target.data, source.data, source.run_bytes, source.runs, target.stride, source.stride});
  }
  // Also copies the non-rotary part of each row. The cos/sin cache must outlive the plan's run.
  void rotate(const Rotation& rotation);

  // Empties the plan, and keeps its memory.
  void clear();
  void reserve(std::size_t copies) { copies_.reserve(copies); }

  std::uint64_t bytes() const { return bytes_ + rotated_bytes_; }
  std::span<const Copy> copies() const { return copies_; }

  // Whether the plan is too small to gain from non-temporal stores or threads.
  bool is_small() const;
  void run_on_caller() const;

  // Runs on up to `threads` threads including the caller's; 0 chooses by the number of cores. Each
  // thread calls `should_continue` between slices, and false stops the plan and is returned. Either
  // way, nothing is written after the return, and all writes are visible to other cores.
  bool run(unsigned threads, const std::function<bool()>& should_continue) const;

  // A slice is the work that a thread takes at once. There is at least one. Non-temporal stores
  // need a fence afterwards.
  std::size_t slice_count() const;
  void run_slice(std::size_t slice, bool non_temporal) const;

 private:
  static constexpr std::size_t kSliceBytes = 256 * kKiB;

  // This is inline because most copies are single pages, and a GPU consumes one every 150 ns.
  void add(const Copy& copy) {
    const std::size_t bytes = copy.runs * copy.run_bytes;
    if (bytes > kSliceBytes) {
      add_in_parts(copy);
    } else if (bytes > 0) {
      append(copy);
    }
  }

  void append(const Copy& copy) {
    // Copies field by field, because wider loads from a new Copy would stall on its stores.
    Copy& added = copies_.emplace_back();
    added.target = copy.target;
    added.source = copy.source;
    added.run_bytes = copy.run_bytes;
    added.runs = copy.runs;
    added.target_stride = copy.target_stride;
    added.source_stride = copy.source_stride;
    bytes_ += copy.run_bytes * copy.runs;
    if (bytes_ - bytes_at_last_slice_ < kSliceBytes) return;
    slice_ends_.push_back(copies_.size());
    bytes_at_last_slice_ = bytes_;
  }

  void add_in_parts(Copy copy);

  std::vector<Copy> copies_;
  std::vector<std::size_t> slice_ends_;
  std::uint64_t bytes_ = 0;
  std::uint64_t bytes_at_last_slice_ = 0;
  std::vector<Rotation> rotations_;
  std::uint64_t rotated_bytes_ = 0;
};

// Fills an empty plan with one part of a larger copy. Several threads call it at once.
using PartPlanner = std::function<void(std::size_t part, CopyPlan& plan)>;

// Like CopyPlan::run() for all parts, which have `bytes` in total. Each thread plans the parts that
// it copies, so that no thread waits for a plan, and the plans stay in the cores' caches.
bool run_in_parts(std::size_t parts, std::uint64_t bytes, const PartPlanner& plan_part,
                  unsigned threads, const std::function<bool()>& should_continue);

}  // namespace tiffin::kernels
