#include "client/gpu/transfer.h"

#include <algorithm>
#include <mutex>

#include "util/kernels/copy.h"
#include "util/thread_pool.h"

namespace tiffin::gpu {
namespace {

using kernels::Copy;
using kernels::Rotation;

// Checks whether ranges of the arena are registered, and caches the last part that it found.
class RegisteredParts {
 public:
  explicit RegisteredParts(const ArenaRegistration& arena) : arena_(arena) {}

  bool cover(std::span<const std::byte> range) {
    const std::byte* const end = range.data() + range.size();
    for (const std::byte* next = range.data(); next < end; next = known_.data() + known_.size()) {
      if (known_.empty() || next < known_.data() || next >= known_.data() + known_.size())
        known_ = arena_.registered_part(next);
      if (known_.empty()) return false;
    }
    return true;
  }

 private:
  const ArenaRegistration& arena_;
  std::span<const std::byte> known_;
};

std::uint64_t bytes_of(const Copy& copy) { return copy.run_bytes * copy.runs; }

// Removes copies of up to `max_bytes` from the front of `copies`, and at least one if there is any.
std::span<const Copy> take_front(std::span<const Copy>& copies, std::uint64_t max_bytes) {
  std::size_t count = 0;
  for (std::uint64_t bytes = 0; count < copies.size(); ++count) {
    bytes += bytes_of(copies[count]);
    if (bytes > max_bytes && count > 0) break;
  }
  return std::exchange(copies, copies.subspan(count)).first(count);
}

// The two steps of copies that pass through one staging buffer.
struct StagedPart {
  StagedPart(std::span<const Copy> copies, std::byte* in_buffer, Direction direction)
      : on_gpu(copies.begin(), copies.end()) {
    const bool to_host = direction == Direction::kToHost;
    on_cpu.reserve(copies.size());
    for (Copy& copy : on_gpu) {
      const std::span<std::byte> in_arena = host_side(copy, direction);
      set_host_side(copy, direction, in_buffer);
      on_cpu.copy({to_host ? in_arena.data() : in_buffer, in_arena.size()},
                  {to_host ? in_buffer : in_arena.data(), in_arena.size()});
      in_buffer += in_arena.size();
    }
  }

  void copy_on_cpu() const {
    on_cpu.run(1, [] { return true; });
  }

  std::vector<Copy> on_gpu;
  kernels::CopyPlan on_cpu;
};

}  // namespace

Status Transfer::start_batch(std::span<const Copy>& copies, const HostMemory& memory) {
  TIFFIN_LET(sequence, queue_.copy(copies, direction_, memory, settings_));
  last_ = sequence;
  return {};
}

Status Transfer::start(std::span<const Copy> copies, const HostMemory& memory) {
  while (!copies.empty()) TIFFIN_TRY(start_batch(copies, memory));
  return {};
}

Status Transfer::start(std::span<const Copy> copies, StagingRing::Buffer& buffer) {
  Status started = start(copies, HostMemory{buffer.data()});
  buffer.set_last_use(queue_, last_);
  return started;
}

Status Transfer::start_with_arena(std::span<const Copy> copies, HostAccess& host, unsigned threads,
                                  const InterruptCheck& check_interrupt) {
  ArenaRegistration& arena = *host.arena;
  RegisteredParts parts(arena);
  const auto is_registered = [&](const Copy& copy) {
    return parts.cover(host_side(copy, direction_));
  };
  std::vector<Copy> registered;
  std::vector<Copy> staged;
  if (!std::ranges::all_of(copies, is_registered)) {
    std::ranges::partition_copy(copies, std::back_inserter(registered), std::back_inserter(staged),
                                is_registered);
    copies = registered;
  }
  while (!copies.empty()) {
    TIFFIN_TRY(check_interrupt());
    TIFFIN_TRY(start_batch(copies, arena.memory()));
  }
  if (staged.empty()) return {};
  arena.prefer(host_side(staged[0], direction_).data());
  return stage(staged, host, threads, check_interrupt);
}

// Each thread works on a buffer of its own, so their copies overlap each other and the GPU's. A
// thread never waits for a buffer while it holds one.
Status Transfer::stage(std::span<const Copy> copies, HostAccess& host, unsigned threads,
                       const InterruptCheck& check_interrupt) {
  std::uint64_t bytes = 0;
  for (const Copy& copy : copies) bytes += bytes_of(copy);
  host.staged_arena_bytes += bytes;
  // Each thread needs a second buffer while the GPU has its first.
  constexpr unsigned kMaxThreads = StagingRing::kBuffers / 2;
  const unsigned helpers = std::min(kernels::helpers_for(threads, bytes), kMaxThreads - 1);
  const std::uint64_t part_bytes =
      std::min(divide_up(bytes, helpers + 1), StagingRing::kBufferBytes);

  std::mutex mutex;  // Guards `copies`, `status` and `last_`.
  Status status;
  const auto stage_part = [&](std::span<const Copy> taken) -> Status {
    TIFFIN_TRY(check_interrupt());
    TIFFIN_LET(buffer, host.ring->acquire(check_interrupt));
    const StagedPart part(taken, buffer.data(), direction_);
    if (direction_ == Direction::kToDevice) part.copy_on_cpu();
    {
      const std::scoped_lock lock(mutex);
      TIFFIN_TRY(start(part.on_gpu, buffer));
    }
    if (direction_ == Direction::kToDevice) return {};
    TIFFIN_TRY(buffer.wait());
    part.copy_on_cpu();
    return {};
  };
  run_with_helpers(helpers, [&] {
    std::unique_lock lock(mutex);
    while (status.ok() && !copies.empty()) {
      const std::span<const Copy> taken = take_front(copies, part_bytes);
      lock.unlock();
      const Status staged = stage_part(taken);
      lock.lock();
      if (status.ok()) status = staged;
    }
  });
  return status;
}

Status Transfer::start(std::span<const Rotation> rotations) {
  std::vector<Rotation> parts;
  for (Rotation rest : rotations) {
    const std::size_t floats_per_row = std::size_t{2} * rest.size;
    const std::size_t max_rows = CopyQueue::kMaxCosSinBytes / (floats_per_row * sizeof(float));
    for (; rest.rows.runs > max_rows; rest.rows.runs -= max_rows) {
      parts.emplace_back(rest).rows.runs = max_rows;
      rest.rows.target += static_cast<std::ptrdiff_t>(max_rows) * rest.rows.target_stride;
      rest.rows.source += static_cast<std::ptrdiff_t>(max_rows) * rest.rows.source_stride;
      rest.cos_sin_cache += max_rows * floats_per_row;
    }
    parts.push_back(rest);
  }
  for (rotations = parts; !rotations.empty();) {
    TIFFIN_LET(sequence, queue_.rotate(rotations, settings_));
    last_ = sequence;
  }
  return {};
}

}  // namespace tiffin::gpu
