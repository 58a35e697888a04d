#include "client/gpu/batch.h"

#include <algorithm>

namespace tiffin::gpu {
namespace {

using kernels::Copy;

// Below this average size, the copy engines cannot saturate PCIe with the caller's pages. On an
// H100 they reach 0.96 of its speed with copies of 64 KiB, 0.8 with 32 KiB, and 0.15 with 8 KiB.
constexpr std::uint64_t kMinEngineBytes = 64 * kKiB;
// Below this average size on the host, a kernel is faster than the engines even with the buffer.
constexpr std::uint64_t kMinBufferedBytes = 32 * kKiB;
// A range keeps its address modulo this in the buffer, since aligned copies are faster.
constexpr std::uint64_t kBufferAlignment = 256;

bool is_strided(const Copy& copy) {
  const auto run_bytes = static_cast<std::ptrdiff_t>(copy.run_bytes);
  return copy.runs != 1 && (copy.target_stride != run_bytes || copy.source_stride != run_bytes);
}

std::uint64_t padding_before(const std::byte* host, std::uint64_t buffer_offset) {
  return (reinterpret_cast<std::uintptr_t>(host) - buffer_offset) % kBufferAlignment;
}

}  // namespace

void EngineCopies::clear() {
  targets.clear();
  sources.clear();
  sizes.clear();
}

void EngineCopies::add(std::byte* target, const std::byte* source, std::size_t bytes) {
  targets.push_back(target);
  sources.push_back(source);
  sizes.push_back(bytes);
}

std::size_t Batch::select(std::span<const Copy> copies, Direction direction,
                          const Settings& settings) {
  direction_ = direction;
  copies = copies.first(std::min(copies.size(), kMaxListBytes / sizeof(Copy)));
  copies_ = copies.first(measure(copies, settings.batch_bytes));
  method_ = choose(settings.method);
  return copies_.size();
}

void Batch::write(const HostMemory& host, Copy* kernel_list, std::byte* device_buffer) {
  engines_.clear();
  if (method_ == Method::kKernel) {
    std::ranges::copy(copies_, kernel_list);
    return;
  }

  // The range that is being merged.
  std::byte* target = nullptr;
  const std::byte* source = nullptr;
  std::size_t bytes = 0;
  const bool to_host = direction_ == Direction::kToHost;
  std::uint64_t buffered = 0;
  for (const Copy& copy : copies_) {
    const std::span<std::byte> on_host = host_side(copy, direction_);
    std::byte* next_target = copy.target;
    const std::byte* next_source = copy.source;
    if (method_ == Method::kBuffered) {
      buffered += padding_before(on_host.data(), buffered);
      std::byte* const in_buffer = device_buffer + buffered;
      buffered += on_host.size();
      set_host_side(*kernel_list++ = copy, direction_, in_buffer);
      next_target = to_host ? on_host.data() : in_buffer;
      next_source = to_host ? in_buffer : on_host.data();
    }
    if (next_target != target + bytes || next_source != source + bytes) {
      add_for_engines(host, target, source, std::exchange(bytes, 0));
      target = next_target;
      source = next_source;
    }
    bytes += on_host.size();
  }
  add_for_engines(host, target, source, bytes);
}

std::size_t Batch::measure(std::span<const Copy> copies, std::uint64_t max_bytes) {
  bytes_ = buffer_bytes_ = host_ranges_ = merged_copies_ = 0;
  is_strided_ = false;
  const std::byte* target_end = nullptr;
  const std::byte* source_end = nullptr;
  std::size_t count = 0;
  for (const Copy& copy : copies) {
    const std::span<std::byte> on_host = host_side(copy, direction_);
    const std::uint64_t padded = padding_before(on_host.data(), buffer_bytes_) + on_host.size();
    if (buffer_bytes_ + padded > max_bytes && count > 0) break;
    ++count;
    buffer_bytes_ += padded;
    bytes_ += on_host.size();
    is_strided_ = is_strided_ || is_strided(copy);
    host_ranges_ += on_host.data() != (direction_ == Direction::kToHost ? target_end : source_end);
    merged_copies_ += copy.target != target_end || copy.source != source_end;
    target_end = copy.target + on_host.size();
    source_end = copy.source + on_host.size();
  }
  return count;
}

Method Batch::choose(std::optional<Method> preferred) const {
  if (direction_ == Direction::kWithinDevice) return Method::kKernel;
  if (preferred && (preferred != Method::kEngines || !is_strided_)) return *preferred;
  if (!is_strided_ && (merged_copies_ == 1 || bytes_ / merged_copies_ >= kMinEngineBytes))
    return Method::kEngines;
  return bytes_ / host_ranges_ >= kMinBufferedBytes ? Method::kBuffered : Method::kKernel;
}

// Splits at the boundaries of registrations, because the driver rejects a copy that crosses one.
void Batch::add_for_engines(const HostMemory& host, std::byte* target, const std::byte* source,
                            std::size_t bytes) {
  while (bytes > 0) {
    const std::byte* const on_host = direction_ == Direction::kToHost ? target : source;
    const auto offset = static_cast<std::uint64_t>(on_host - host.base);
    const std::size_t taken = std::min(bytes, host.part_bytes - (offset % host.part_bytes));
    engines_.add(target, source, taken);
    target += taken;
    source += taken;
    bytes -= taken;
  }
}

}  // namespace tiffin::gpu
