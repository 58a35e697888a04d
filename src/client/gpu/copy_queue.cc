#include "client/gpu/copy_queue.h"

#include <cstring>
#include <map>

namespace tiffin::gpu {
namespace {

using kernels::Copy;
using kernels::Rotation;

// Rotation reads single elements, so it needs more multiprocessors to keep up with the bus.
constexpr unsigned kRotationBlocksPerCopyBlock = 4;

DriverError copy_one(Driver& driver, Stream stream, void* target, const void* source,
                     std::size_t bytes) {
  return driver.copy(stream, &target, &source, &bytes, 1);
}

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
  constexpr std::size_t kDeviceBytes = kListBytes + Settings::kMaxBatchBytes;
  std::unique_ptr<CopyQueue> queue(new CopyQueue(context));
  TIFFIN_LET(host_lists, context.allocate_pinned(kMaxBatchesInFlight * kListBytes));
  TIFFIN_LET(device_memory, context.allocate(kMaxBatchesInFlight * kDeviceBytes));
  TIFFIN_LET(engine_stream, context.create_stream());
  TIFFIN_LET(kernel_stream, context.create_stream());
  for (std::size_t i = 0; i < kMaxBatchesInFlight; ++i) {
    TIFFIN_LET(first_stage_ended, context.create_event());
    TIFFIN_LET(ended, context.create_event());
    std::byte* const on_device = device_memory.get() + (i * kDeviceBytes);
    queue->slots_[i] = {host_lists.get() + (i * kListBytes), on_device, on_device + kListBytes,
                        first_stage_ended, ended};
  }
  queue->host_lists_ = host_lists;
  queue->device_memory_ = device_memory;
  queue->engine_stream_ = engine_stream;
  queue->kernel_stream_ = kernel_stream;
  return queue;
}

template <class Enqueue>
Result<CopyQueue::Sequence> CopyQueue::submit(std::string_view action, Enqueue enqueue) {
  const std::scoped_lock lock(mutex_);
  const Sequence sequence = last_ + 1;
  TIFFIN_TRY(context_.run(action, [&](Driver& driver) {
    DriverError failed = sequence > kMaxBatchesInFlight
                             ? wait_with(driver, sequence - kMaxBatchesInFlight)
                             : nullptr;
    if (failed == nullptr) failed = enqueue(driver, slots_[sequence % kMaxBatchesInFlight]);
    if (failed != nullptr) {
      driver.synchronize_stream(engine_stream_.get());
      driver.synchronize_stream(kernel_stream_.get());
    }
    return failed;
  }));
  return last_ = sequence;
}

Result<CopyQueue::Sequence> CopyQueue::copy(std::span<const Copy>& copies, Direction direction,
                                            const HostMemory& host, const Settings& settings) {
  return submit("copy", [&](Driver& driver, const Slot& slot) {
    const std::span list(reinterpret_cast<Copy*>(slot.host_list), kListBytes / sizeof(Copy));
    copies = copies.subspan(batch_.fill(copies, direction, host, settings, {list, slot.buffer}));
    return direction == Direction::kToHost
               ? enqueue_to_host(driver, slot, settings.kernel_blocks)
               : enqueue_to_device(driver, slot, settings.kernel_blocks);
  });
}

// Every batch passes through both streams in the same order, which makes batches end in order.
DriverError CopyQueue::enqueue_to_device(Driver& driver, const Slot& slot, unsigned blocks) {
  if (const std::size_t count = batch_.kernel_copies(); count > 0)
    batch_.engine_copies().add(slot.device_list, slot.host_list, count * sizeof(Copy));
  TIFFIN_GPU_TRY(run_engines(driver, batch_.engine_copies()));
  TIFFIN_GPU_TRY(order(driver, engine_stream_.get(), kernel_stream_.get(), slot.first_stage_ended));
  TIFFIN_GPU_TRY(run_kernel(driver, slot, blocks));
  return driver.record(slot.ended.get(), kernel_stream_.get());
}

DriverError CopyQueue::enqueue_to_host(Driver& driver, const Slot& slot, unsigned blocks) {
  if (const std::size_t count = batch_.kernel_copies(); count > 0) {
    TIFFIN_GPU_TRY(copy_one(driver, kernel_stream_.get(), slot.device_list, slot.host_list,
                            count * sizeof(Copy)));
  }
  TIFFIN_GPU_TRY(run_kernel(driver, slot, blocks));
  TIFFIN_GPU_TRY(order(driver, kernel_stream_.get(), engine_stream_.get(), slot.first_stage_ended));
  TIFFIN_GPU_TRY(run_engines(driver, batch_.engine_copies()));
  return driver.record(slot.ended.get(), engine_stream_.get());
}

DriverError CopyQueue::run_engines(Driver& driver, const EngineCopies& copies) const {
  return driver.copy(engine_stream_.get(), copies.targets.data(), copies.sources.data(),
                     copies.sizes.data(), copies.sizes.size());
}

DriverError CopyQueue::run_kernel(Driver& driver, const Slot& slot, unsigned blocks) const {
  if (batch_.kernel_copies() == 0) return nullptr;
  return driver.gather(kernel_stream_.get(), reinterpret_cast<const Copy*>(slot.device_list),
                       batch_.kernel_copies(), batch_.bytes(), blocks);
}

Result<CopyQueue::Sequence> CopyQueue::rotate(std::span<const Rotation>& rotations,
                                              const Settings& settings) {
  static_assert(kMaxCosSinBytes + sizeof(Rotation) <= kListBytes);
  return submit("rotate keys", [&](Driver& driver, const Slot& slot) {
    const std::size_t count = pack(rotations, {slot.host_list, kListBytes}, slot.device_list);
    rotations = rotations.subspan(count);
    TIFFIN_GPU_TRY(
        copy_one(driver, engine_stream_.get(), slot.device_list, slot.host_list, kListBytes));
    TIFFIN_GPU_TRY(
        order(driver, engine_stream_.get(), kernel_stream_.get(), slot.first_stage_ended));
    TIFFIN_GPU_TRY(driver.rotate(kernel_stream_.get(),
                                 reinterpret_cast<const Rotation*>(slot.device_list), count,
                                 kRotationBlocksPerCopyBlock * settings.kernel_blocks));
    return driver.record(slot.ended.get(), kernel_stream_.get());
  });
}

Status CopyQueue::wait(Sequence sequence) {
  if (sequence <= last_known_ended_) return {};
  return context_.run("finish a copy", [&](Driver& driver) { return wait_with(driver, sequence); });
}

// If another thread has just reused the slot, this waits for that later batch, which is harmless.
DriverError CopyQueue::wait_with(Driver& driver, Sequence sequence) {
  Sequence known = last_known_ended_;
  if (sequence <= known) return nullptr;
  TIFFIN_GPU_TRY(driver.synchronize_event(slots_[sequence % kMaxBatchesInFlight].ended.get()));
  while (known < sequence && !last_known_ended_.compare_exchange_weak(known, sequence)) {
  }
  return nullptr;
}

}  // namespace tiffin::gpu
