#include "client/gpu/copy_queue.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "util/blocking.h"
#include "util/clock.h"

namespace tiffin::gpu {
namespace {

using kernels::Copy;
using kernels::Rotation;

// A kernel that accesses the host lasts as long as PCIe takes, which two blocks saturate on an
// H100.
constexpr unsigned kMaxBlocksForHost = 4;

// Makes `later` wait for all the work that is queued on `earlier`.
DriverError order(Driver& driver, Stream earlier, Stream later, const Handle& event) {
  TIFFIN_GPU_TRY(driver.record(event.get(), earlier));
  return driver.make_stream_wait(later, event.get());
}

// Writes rotations from the front of `list` upward, and their cos/sin caches from its end downward.
// All heads and layers share a cache, so each is written once. Returns how many rotations fit.
std::size_t pack(std::span<const Rotation> rotations, std::span<std::byte> list,
                 const std::byte* device_list) {
  std::map<std::pair<const float*, std::size_t>, std::size_t> offsets;
  std::size_t cos_sin_start = list.size();
  std::size_t count = 0;
  for (Rotation rotation : rotations) {
    const std::size_t bytes = rotation.rows.runs * 2 * rotation.size * sizeof(float);
    const auto [entry, is_new] = offsets.try_emplace({rotation.cos_sin_cache, bytes}, 0);
    if (((count + 1) * sizeof(Rotation)) + (is_new ? bytes : 0) > cos_sin_start) break;
    if (is_new) {
      entry->second = cos_sin_start -= bytes;
      std::memcpy(&list[cos_sin_start], rotation.cos_sin_cache, bytes);
    }
    rotation.cos_sin_cache = reinterpret_cast<const float*>(device_list + entry->second);
    std::memcpy(&list[count++ * sizeof(Rotation)], &rotation, sizeof rotation);
  }
  return count;
}

}  // namespace

Result<std::unique_ptr<CopyQueue>> CopyQueue::create(const Context& context) {
  std::unique_ptr<CopyQueue> queue(new CopyQueue(context));
  TIFFIN_LET(host_lists, context.allocate_pinned(kSlots * kSlotListBytes));
  TIFFIN_LET(device_memory, context.allocate(kSlots * (kSlotBytes + kSlotListBytes)));
  TIFFIN_LET(engine_stream, context.create_stream());
  TIFFIN_LET(kernel_stream, context.create_stream());
  for (Events& events : queue->events_) {
    TIFFIN_LET(first_stage_ended, context.create_event());
    TIFFIN_LET(ended, context.create_event());
    events = {first_stage_ended, ended};
  }
  queue->host_lists_ = host_lists;
  queue->device_memory_ = device_memory;
  queue->engine_stream_ = engine_stream;
  queue->kernel_stream_ = kernel_stream;
  return queue;
}

template <class Enqueue>
Result<CopyQueue::Sequence> CopyQueue::submit(std::string_view action, std::uint64_t buffer_bytes,
                                              std::size_t list_bytes, Enqueue enqueue) {
  const std::size_t count =
      std::max(divide_up(buffer_bytes, kSlotBytes), divide_up(list_bytes, kSlotListBytes));
  const std::size_t first = next_slot_ + count <= kSlots ? next_slot_ : 0;
  const std::span last_uses = std::span(last_use_of_slot_).subspan(first, count);
  const Sequence sequence = last_ + 1;
  const Resources taken{
      .host_list = host_lists_.get() + (first * kSlotListBytes),
      .device_list = device_memory_.get() + kMaxBytesInFlight + (first * kSlotListBytes),
      .buffer = device_memory_.get() + (first * kSlotBytes),
      .events = events_[sequence % kSlots]};
  TIFFIN_TRY(context_.run(action, [&](Driver& driver) {
    DriverError failed = wait_with(driver, std::ranges::max(last_uses));
    if (failed == nullptr) failed = enqueue(driver, taken);
    if (failed != nullptr) {
      driver.synchronize_stream(engine_stream_.get());
      driver.synchronize_stream(kernel_stream_.get());
    }
    return failed;
  }));
  std::ranges::fill(last_uses, sequence);
  next_slot_ = first + count;
  return last_ = sequence;
}

Result<CopyQueue::Sequence> CopyQueue::copy(std::span<const Copy>& copies, Direction direction,
                                            const HostMemory& host, const Settings& settings) {
  const std::scoped_lock lock(mutex_);
  copies = copies.subspan(batch_.select(copies, direction, settings));
  const unsigned blocks = batch_.kernel_accesses_host()
                              ? std::min(settings.kernel_blocks, kMaxBlocksForHost)
                              : settings.kernel_blocks;
  const auto enqueue = [&](Driver& driver, const Resources& taken) {
    batch_.write(host, reinterpret_cast<Copy*>(taken.host_list), taken.buffer);
    return direction == Direction::kToHost ? enqueue_to_host(driver, taken, blocks)
                                           : enqueue_to_device(driver, taken, blocks);
  };
  return submit("copy", batch_.buffer_bytes(), batch_.list_bytes(), enqueue);
}

// Every batch passes through both streams in the same order, which makes batches end in order.
DriverError CopyQueue::enqueue_to_device(Driver& driver, const Resources& taken, unsigned blocks) {
  // On an H100, a copy to the device of less than this stalls the engines for about 30 µs.
  constexpr std::size_t kMinListBytes = 48 * kKiB;
  static_assert(kMinListBytes <= kSlotListBytes);
  if (batch_.kernel_copies() > 0) {
    batch_.engine_copies().add(taken.device_list, taken.host_list,
                               std::max(batch_.list_bytes(), kMinListBytes));
  }
  TIFFIN_GPU_TRY(run_engines(driver, batch_.engine_copies()));
  TIFFIN_GPU_TRY(
      order(driver, engine_stream_.get(), kernel_stream_.get(), taken.events.first_stage_ended));
  TIFFIN_GPU_TRY(run_kernel(driver, taken.device_list, blocks));
  return driver.record(taken.events.ended.get(), kernel_stream_.get());
}

// The kernel reads its list from the host, in the direction of PCIe that a save leaves idle. A copy
// of the list would separate the queued kernels, and each would wait for the engine's next gap.
DriverError CopyQueue::enqueue_to_host(Driver& driver, const Resources& taken, unsigned blocks) {
  TIFFIN_GPU_TRY(run_kernel(driver, taken.host_list, blocks));
  TIFFIN_GPU_TRY(
      order(driver, kernel_stream_.get(), engine_stream_.get(), taken.events.first_stage_ended));
  TIFFIN_GPU_TRY(run_engines(driver, batch_.engine_copies()));
  return driver.record(taken.events.ended.get(), engine_stream_.get());
}

DriverError CopyQueue::run_engines(Driver& driver, const EngineCopies& copies) const {
  return driver.copy(engine_stream_.get(), copies.targets.data(), copies.sources.data(),
                     copies.sizes.data(), copies.sizes.size());
}

DriverError CopyQueue::run_kernel(Driver& driver, const std::byte* list, unsigned blocks) const {
  if (batch_.kernel_copies() == 0) return nullptr;
  return driver.gather(kernel_stream_.get(), reinterpret_cast<const Copy*>(list),
                       batch_.kernel_copies(), batch_.bytes(), blocks);
}

Result<CopyQueue::Sequence> CopyQueue::rotate(std::span<const Rotation>& rotations,
                                              const Settings& settings) {
  static constexpr std::size_t kListBytes = Batch::kMaxListBytes;
  static_assert(kMaxCosSinBytes + sizeof(Rotation) <= kListBytes);
  const std::scoped_lock lock(mutex_);
  return submit("rotate keys", 0, kListBytes, [&](Driver& driver, const Resources& taken) {
    const std::size_t count = pack(rotations, {taken.host_list, kListBytes}, taken.device_list);
    rotations = rotations.subspan(count);
    void* const target = taken.device_list;
    const void* const source = taken.host_list;
    TIFFIN_GPU_TRY(driver.copy(engine_stream_.get(), &target, &source, &kListBytes, 1));
    TIFFIN_GPU_TRY(
        order(driver, engine_stream_.get(), kernel_stream_.get(), taken.events.first_stage_ended));
    TIFFIN_GPU_TRY(driver.rotate(kernel_stream_.get(),
                                 reinterpret_cast<const Rotation*>(taken.device_list), count,
                                 settings.kernel_blocks));
    return driver.record(taken.events.ended.get(), kernel_stream_.get());
  });
}

Status CopyQueue::wait(Sequence sequence) {
  if (is_known_to_have_ended(sequence)) return {};
  return context_.run("finish a copy", [&](Driver& driver) { return wait_with(driver, sequence); });
}

Status CopyQueue::wait_promptly(Sequence sequence) {
  // A little more than the largest batch takes on PCIe 5.
  constexpr std::chrono::microseconds kMaxPollTime{400};
  if (is_known_to_have_ended(sequence)) return {};
  return context_.run("finish a copy", [&](Driver& driver) {
    TIFFIN_GPU_TRY(wait_with(driver, sequence - 1));
    const Time until = Clock::now() + kMaxPollTime;
    for (bool has_ended = false; !has_ended && Clock::now() < until; yield())
      TIFFIN_GPU_TRY(driver.query(end_of(sequence), &has_ended));
    return wait_with(driver, sequence);
  });
}

// If another thread has reused the event, this waits for that later batch, which is harmless.
DriverError CopyQueue::wait_with(Driver& driver, Sequence sequence) {
  Sequence known = last_known_ended_;
  if (sequence <= known) return nullptr;
  TIFFIN_GPU_TRY(driver.synchronize_event(end_of(sequence)));
  while (known < sequence && !last_known_ended_.compare_exchange_weak(known, sequence)) {
  }
  return nullptr;
}

}  // namespace tiffin::gpu
