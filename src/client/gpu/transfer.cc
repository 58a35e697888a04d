#include "client/gpu/transfer.h"

#include <algorithm>

#include "util/kernels/copy.h"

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

// One buffer's share of a staged transfer.
struct StagedPart {
  // Removes as many copies from the front of `copies` as the buffer holds.
  StagedPart(StagingRing::Buffer taken, std::span<const Copy>& copies, Direction direction)
      : buffer(std::move(taken)) {
    for (std::uint64_t filled = 0; !copies.empty(); copies = copies.subspan(1)) {
      const std::span<std::byte> in_arena = host_side(copies[0], direction);
      if (filled + in_arena.size() > StagingRing::kBufferBytes) break;
      std::byte* const in_buffer = buffer.data() + filled;
      filled += in_arena.size();
      set_host_side(on_gpu.emplace_back(copies[0]), direction, in_buffer);
      const bool to_host = direction == Direction::kToHost;
      on_cpu.copy({to_host ? in_arena.data() : in_buffer, in_arena.size()},
                  {to_host ? in_buffer : in_arena.data(), in_arena.size()});
    }
  }

  void copy_on_cpu(unsigned threads) const {
    on_cpu.run(threads, [] { return true; });
  }

  StagingRing::Buffer buffer;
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
  for (const Copy& copy : staged) host.staged_arena_bytes += copy.run_bytes * copy.runs;
  return stage(staged, *host.ring, threads, check_interrupt);
}

// The CPU works on one buffer while the GPU works on another.
Status Transfer::stage(std::span<const Copy> copies, StagingRing& ring, unsigned threads,
                       const InterruptCheck& check_interrupt) {
  std::optional<StagedPart> incoming;  // The part that the GPU is copying to the host.
  const auto deliver = [&]() -> Status {
    if (!incoming) return {};
    TIFFIN_TRY(incoming->buffer.wait());
    incoming->copy_on_cpu(threads);
    incoming.reset();
    return {};
  };
  while (!copies.empty()) {
    TIFFIN_TRY(check_interrupt());
    TIFFIN_LET(buffer, ring.acquire_next(deliver, check_interrupt));
    StagedPart part(std::move(buffer), copies, direction_);
    if (direction_ == Direction::kToDevice) part.copy_on_cpu(threads);
    TIFFIN_TRY(start(part.on_gpu, part.buffer));
    TIFFIN_TRY(deliver());
    if (direction_ == Direction::kToHost) incoming.emplace(std::move(part));
  }
  return deliver();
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
