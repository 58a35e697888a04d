#include "util/kernels/copy.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "util/kernels/non_temporal.h"
#include "util/kernels/rotate.h"
#include "util/thread.h"
#include "util/thread_pool.h"

namespace tiffin::kernels {
namespace {

// A rotation is at most a chunk of one head, which is some tens of kilobytes.
constexpr std::size_t kRotationsPerSlice = 64;
// Waking a thread takes about as long as copying this much.
constexpr std::uint64_t kBytesPerThread = kMiB;
// About this many cores fill a socket's memory channels.
constexpr unsigned kDefaultThreads = 8;

std::ptrdiff_t distance(std::size_t runs, std::ptrdiff_t stride) {
  return static_cast<std::ptrdiff_t>(runs) * stride;
}

// A constant size lets the compiler turn each element of a transposed tensor into one move.
template <std::size_t kRunBytes = 0>
void copy_runs(const Copy& copy) {
  for (std::size_t run = 0; run < copy.runs; ++run) {
    std::memcpy(copy.target + distance(run, copy.target_stride),
                copy.source + distance(run, copy.source_stride),
                kRunBytes != 0 ? kRunBytes : copy.run_bytes);
  }
}

void copy_through_cache(const Copy& copy) {
  switch (copy.run_bytes) {
    case 1:
      copy_runs<1>(copy);
      break;
    case 2:
      copy_runs<2>(copy);
      break;
    case 4:
      copy_runs<4>(copy);
      break;
    case 8:
      copy_runs<8>(copy);
      break;
    default:
      copy_runs(copy);
  }
}

void run_copies(std::span<const Copy> copies, bool non_temporal) {
  constexpr std::size_t kPrefetchedBytes = 4 * kCacheLineBytes;
  while (!copies.empty()) {
    // The CPU cannot predict where the next copy starts.
    if (copies.size() > 1) {
      const Copy& next = copies[1];
      for (std::size_t at = 0; at < std::min(next.run_bytes, kPrefetchedBytes);
           at += kCacheLineBytes)
        __builtin_prefetch(next.source + at);
    }
    if (non_temporal && copies[0].run_bytes >= kMinNonTemporalRunBytes) {
      copies = copies.subspan(copy_non_temporal(copies));
    } else {
      copy_through_cache(copies[0]);
      copies = copies.subspan(1);
    }
  }
}

// Calls `run(i)` for each i below `count`, on the caller and its helpers. Each thread has its own
// copy of `run`. Returns false if `should_continue` has stopped them.
template <class Run>
bool share_out(std::size_t count, unsigned helpers, const std::function<bool()>& should_continue,
               const Run& run) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> stopped = false;
  const std::function<void()> work = [&] {
    Run own = run;
    for (std::size_t i = next++; i < count; i = next++) {
      if (stopped || !should_continue()) {
        stopped = true;
        break;
      }
      own(i);
    }
    fence_non_temporal();
  };
  run_with_helpers(helpers, work);
  return !stopped;
}

}  // namespace

unsigned helpers_for(unsigned threads, std::uint64_t bytes) {
  const auto useful = std::clamp<std::uint64_t>(bytes / kBytesPerThread, 1, kMaxCopyThreads);
  if (useful == 1) return 0;
  if (threads == 0) threads = std::min(usable_cores(), kDefaultThreads);
  return std::min(threads, static_cast<unsigned>(useful)) - 1;
}

void CopyPlan::gather(std::byte* target, std::span<const Source> pieces) {
  for (const Source& piece : pieces) {
    add({target, piece.data, piece.run_bytes, piece.runs,
         static_cast<std::ptrdiff_t>(piece.run_bytes), piece.stride});
    target += piece.size();
  }
}

void CopyPlan::scatter(std::span<const std::byte> source, std::span<const Target> pieces) {
  for (const Target& piece : pieces) {
    if (piece.size() == 0) continue;
    const bool whole = piece.size() <= source.size();
    const std::size_t runs = whole ? piece.runs : source.size() / piece.run_bytes;
    add({piece.data, source.data(), piece.run_bytes, runs, piece.stride,
         static_cast<std::ptrdiff_t>(piece.run_bytes)});
    source = source.subspan(runs * piece.run_bytes);
    if (!whole) {
      add({piece.data + distance(runs, piece.stride), source.data(), source.size(), 1, 0, 0});
      return;
    }
  }
}

// Splits the copy so that no part exceeds a slice.
void CopyPlan::add_in_parts(Copy copy) {
  const std::size_t runs_per_part =
      copy.runs == 1 ? 1 : std::max<std::size_t>(1, kSliceBytes / copy.run_bytes);
  for (std::size_t run = 0; run < copy.runs; run += runs_per_part) {
    for (std::size_t done = 0; done < copy.run_bytes; done += kSliceBytes) {
      Copy part = copy;
      part.target += distance(run, copy.target_stride) + static_cast<std::ptrdiff_t>(done);
      part.source += distance(run, copy.source_stride) + static_cast<std::ptrdiff_t>(done);
      part.run_bytes = std::min(kSliceBytes, copy.run_bytes - done);
      part.runs = std::min(runs_per_part, copy.runs - run);
      append(part);
    }
  }
}

void CopyPlan::rotate(const Rotation& rotation) {
  rotations_.push_back(rotation);
  const Copy& rows = rotation.rows;
  const std::size_t before = rotation.start * bytes_of(rotation.dtype);
  const std::size_t after = before + (rotation.size * bytes_of(rotation.dtype));
  rotated_bytes_ += (after - before) * rows.runs;
  add({rows.target, rows.source, before, rows.runs, rows.target_stride, rows.source_stride});
  add({rows.target + after, rows.source + after, rows.run_bytes - after, rows.runs,
       rows.target_stride, rows.source_stride});
}

void CopyPlan::clear() {
  copies_.clear();
  slice_ends_.clear();
  rotations_.clear();
  bytes_ = bytes_at_last_slice_ = rotated_bytes_ = 0;
}

bool CopyPlan::is_small() const { return bytes() < kMinNonTemporalBytes; }

void CopyPlan::run_on_caller() const {
  run_copies(copies_, false);
  for (const Rotation& rotation : rotations_) kernels::rotate(rotation, false);
}

std::size_t CopyPlan::slice_count() const {
  const bool has_rest = slice_ends_.empty() || slice_ends_.back() < copies_.size();
  return std::max<std::size_t>(slice_ends_.size() + (has_rest ? 1 : 0),
                               divide_up(rotations_.size(), kRotationsPerSlice));
}

void CopyPlan::run_slice(std::size_t slice, bool non_temporal) const {
  // Copies are bound by memory and rotations by arithmetic, so each slice has some of both.
  const std::size_t first = slice * kRotationsPerSlice;
  for (std::size_t i = first; i < std::min(first + kRotationsPerSlice, rotations_.size()); ++i)
    kernels::rotate(rotations_[i], non_temporal);
  // The slice after the last recorded end takes the remaining copies.
  if (slice > slice_ends_.size()) return;
  const std::size_t begin = slice == 0 ? 0 : slice_ends_[slice - 1];
  const std::size_t end = slice < slice_ends_.size() ? slice_ends_[slice] : copies_.size();
  run_copies(copies().subspan(begin, end - begin), non_temporal);
}

bool CopyPlan::run(unsigned threads, const std::function<bool()>& should_continue) const {
  return share_out(slice_count(), helpers_for(threads, bytes()), should_continue,
                   [&](std::size_t slice) { run_slice(slice, true); });
}

bool run_in_parts(std::size_t parts, std::uint64_t bytes, const PartPlanner& plan_part,
                  unsigned threads, const std::function<bool()>& should_continue) {
  const auto run_part = [&, plan = CopyPlan()](std::size_t part) mutable {
    plan.clear();
    plan_part(part, plan);
    for (std::size_t slice = 0; slice < plan.slice_count(); ++slice)
      plan.run_slice(slice, bytes >= kMinNonTemporalBytes);
  };
  return share_out(parts, helpers_for(threads, bytes), should_continue, run_part);
}

}  // namespace tiffin::kernels
