#include "storage/disk/operation.h"

#include <algorithm>
#include <cstring>

#include "util/sizes.h"

namespace tiffin::disk {
namespace {

// A larger operation would delay the reads that queue behind a write.
constexpr std::uint64_t kMaxOperationBytes = kMiB;

}  // namespace

std::vector<std::unique_ptr<Operation>> Operation::plan(Direction direction,
                                                        std::vector<IoRequest> requests) {
  std::vector<Part> parts;
  for (IoRequest& request : requests) {
    const auto value = std::make_shared<Value>();
    value->request = std::move(request);
    std::span<std::byte> left = value->request.memory;
    for (const Piece& piece : value->request.pieces) {
      for (std::uint64_t done = 0; done < piece.bytes; done += kMaxOperationBytes) {
        const std::uint64_t bytes = std::min(kMaxOperationBytes, piece.bytes - done);
        parts.push_back({value, left.first(bytes), piece.offset + done});
        left = left.subspan(bytes);
        ++value->parts_left;
      }
    }
  }
  std::ranges::sort(parts, {}, &Part::offset);

  std::vector<std::unique_ptr<Operation>> operations;
  for (Part& part : parts) {
    if (operations.empty() || !operations.back()->can_append(part)) {
      operations.push_back(std::make_unique<Operation>(direction, page_start(part.offset)));
    }
    operations.back()->end_ = round_up(part.offset + part.memory.size(), kPageBytes);
    operations.back()->parts_.push_back(std::move(part));
  }
  return operations;
}

// Each page needs at most one iovec, so the limit on bytes also keeps within IOV_MAX.
bool Operation::can_append(const Part& part) const {
  const Part& last = parts_.back();
  if (last.value != part.value && (last.value->request.no_merge || part.value->request.no_merge))
    return false;
  return page_start(part.offset) <= end_ &&
         round_up(part.offset + part.memory.size(), kPageBytes) - start_ <= kMaxOperationBytes;
}

std::size_t Operation::Part::direct_bytes() const {
  const bool aligned = (reinterpret_cast<std::uintptr_t>(memory.data()) | offset) % kPageBytes == 0;
  return aligned ? page_start(memory.size()) : 0;
}

void Operation::prepare() {
  std::uint64_t direct = 0;
  for (const Part& part : parts_) direct += part.direct_bytes();
  buffer_ = PageBuffer(bytes() - direct);
  // Zero the padding, so that no stale memory of this process reaches the drive.
  if (direction_ == Direction::kWrite) std::ranges::fill(buffer_.bytes(), std::byte{0});

  std::byte* next = buffer_.bytes().data();
  std::uint64_t covered = start_;
  const auto add = [&](std::byte* memory, std::size_t size) {
    if (size == 0) return;
    covered += size;
    if (!memory_.empty() &&
        static_cast<std::byte*>(memory_.back().iov_base) + memory_.back().iov_len == memory) {
      memory_.back().iov_len += size;
    } else {
      memory_.push_back({memory, size});
    }
  };
  for (Part& part : parts_) {
    add(part.memory.data(), part.direct_bytes());
    const std::span<std::byte> rest = part.memory.subspan(part.direct_bytes());
    if (rest.empty()) continue;
    const std::size_t pages = round_up(part.offset + part.memory.size(), kPageBytes) - covered;
    add(std::exchange(next, next + pages), pages);
    part.buffered = next - (covered - (part.offset + part.direct_bytes()));
    if (direction_ == Direction::kWrite) std::memcpy(part.buffered, rest.data(), rest.size());
  }
}

bool Operation::advance(std::size_t transferred) {
  transferred_ += transferred;
  first_left_ = memory_.size() - skip_bytes(memory_left(), transferred).size();
  return transferred_ == bytes();
}

void Operation::finish(bool ok, std::vector<IoCompletion>& completions) {
  for (const Part& part : parts_) {
    Value& value = *part.value;
    if (!ok) value.failed = true;
    if (ok && direction_ == Direction::kRead && part.buffered != nullptr) {
      const std::span<std::byte> rest = part.memory.subspan(part.direct_bytes());
      std::memcpy(rest.data(), part.buffered, rest.size());
    }
    if (--value.parts_left > 0) continue;
    const std::uint64_t sum =
        value.request.needs_checksum && !value.failed ? checksum(value.request.memory) : 0;
    completions.push_back({value.request.tag, direction_, !value.failed, sum});
  }
}

}  // namespace tiffin::disk
