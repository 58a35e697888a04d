#include "util/kernels/compression.h"

#include <zstd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include "util/kernels/byte_planes.h"
#include "util/kernels/exponent_deltas.h"
#include "util/sizes.h"

namespace tiffin::kernels {
namespace {

using Bytes = std::span<const std::uint8_t>;

// A chunk's planes stay in a core's L2 cache.
constexpr std::size_t kMaxChunkBytes = 256 * kKiB;
constexpr std::size_t kMaxElementBytes = 8;
constexpr std::size_t kMaxLiterals = 32 * kKiB;
// A smaller value or plane gains less than the coder's tables take.
constexpr std::size_t kMinCodedBytes = 64;

enum class PlaneCoding : std::uint8_t { kRaw, kZstd, kDeltas };

bool is_element_size(std::size_t bytes) {
  return std::has_single_bit(bytes) && bytes <= kMaxElementBytes;
}

// Chunks consist of whole tiles.
std::size_t chunk_elements(std::size_t element_bytes, std::size_t row_width) {
  const std::size_t most = kMaxChunkBytes / element_bytes;
  return row_width == 0 ? most : most - (most % (kTileRows * row_width));
}

// Estimates from a sample whether entropy coding would gain less than about 2%. The measure is how
// often two of its bytes are equal, compared with uniformly random bytes.
bool looks_random(Bytes plane) {
  constexpr std::size_t kRuns = 32;
  const std::size_t run_bytes = std::min<std::size_t>(32, plane.size() / kRuns);
  std::array<std::uint16_t, 256> counts{};
  std::size_t equal_pairs = 0;
  for (std::size_t run = 0; run < kRuns; ++run) {
    for (const std::uint8_t byte : plane.subspan(plane.size() / kRuns * run, run_bytes))
      equal_pairs += counts[byte]++;
  }
  const std::size_t sampled = kRuns * run_bytes;
  return equal_pairs * counts.size() <= sampled * (sampled - 1) / 2 * 5 / 4;
}

// The memory that a thread keeps between calls.
struct Scratch {
  alignas(64) std::array<std::uint8_t, kMaxChunkBytes> planes;
  alignas(64) std::array<std::uint8_t, kMaxChunkBytes / 2> deltas;
  alignas(64) std::array<std::uint8_t, kMaxLiterals> literals;
};

template <class Context>
Context* check_allocated(Context* context) {
  if (context == nullptr) throw std::bad_alloc();
  return context;
}

class Encoder {
 public:
  Encoder() {
    // Matches are rare in numbers, and short ones cost more than they save. With these settings
    // zstd finds little but runs, and leaves the rest to its Huffman coder.
    ::ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_compressionLevel, 1);
    ::ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_minMatch, 7);
    ::ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_hashLog, 6);
  }

  // Only split_planes() and the copy of the tail read `value`, so a value that changes meanwhile
  // cannot mislead the coder.
  std::optional<std::size_t> encode(Bytes value, std::size_t element_bytes,
                                    std::span<std::uint8_t> output) {
    constexpr std::size_t kSampledElements = 32 * kKiB;
    output_ = output;
    size_ = 0;
    element_bytes_ = element_bytes;
    const std::size_t count = value.size() / element_bytes;
    row_width_ = choose_row_width(split(value, std::min(count, kSampledElements)));
    append_byte(element_bytes);
    append_byte(row_width_ / kRowWidthUnit);
    const std::size_t step = chunk_elements(element_bytes, row_width_);
    for (std::size_t first = 0; first < count && fits(); first += step) {
      const std::size_t elements = std::min(step, count - first);
      split(value.subspan(first * element_bytes), elements);
      for (std::size_t plane = 0; plane < element_bytes; ++plane)
        append_plane({planes_[plane], elements}, plane == element_bytes - 1);
    }
    append(value.subspan(count * element_bytes));
    return fits() ? std::optional(size_) : std::nullopt;
  }

 private:
  // Returns the top plane.
  Bytes split(Bytes elements, std::size_t count) {
    for (std::size_t plane = 0; plane < element_bytes_; ++plane)
      planes_[plane] = &scratch_.planes[plane * (kMaxChunkBytes / element_bytes_)];
    split_planes(elements.data(), count, std::span(planes_).first(element_bytes_));
    return {planes_[element_bytes_ - 1], count};
  }

  void append_plane(Bytes plane, bool is_top) {
    const std::size_t start = size_;
    if (plane.size() >= kMinCodedBytes && !looks_random(plane)) {
      const bool is_coded = (is_top && append_deltas(plane)) || append_zstd(plane);
      if (is_coded && size_ - start < plane.size() - (plane.size() / 64)) return;
    }
    size_ = start;
    append_byte(PlaneCoding::kRaw);
    append(plane);
  }

  bool append_zstd(Bytes plane) {
    append_byte(PlaneCoding::kZstd);
    return append_frame(plane);
  }

  // Appends nothing if it returns false.
  bool append_deltas(Bytes plane) {
    if (row_width_ == 0 || delta_bytes(plane.size(), row_width_) == 0) return false;
    const std::optional<std::size_t> literals =
        encode_deltas(plane, row_width_, scratch_.deltas.data(), scratch_.literals);
    if (!literals) return false;
    const std::size_t start = size_;
    append_byte(PlaneCoding::kDeltas);
    if (append_frame({scratch_.literals.data(), *literals}) &&
        append_frame({scratch_.deltas.data(), delta_bytes(plane.size(), row_width_)})) {
      return true;
    }
    size_ = start;
    return false;
  }

  bool append_frame(Bytes bytes) {
    const std::size_t size =
        ::ZSTD_compress2(zstd_.get(), frame_.data(), frame_.size(), bytes.data(), bytes.size());
    if (::ZSTD_isError(size) != 0) return false;
    append(std::bit_cast<std::array<std::uint8_t, 4>>(static_cast<std::uint32_t>(size)));
    append({frame_.data(), size});
    return true;
  }

  template <class Number>
  void append_byte(Number number) {
    append(std::array{static_cast<std::uint8_t>(number)});
  }

  // Bytes beyond the output's end are only counted.
  void append(Bytes bytes) {
    const std::size_t start = std::exchange(size_, size_ + bytes.size());
    if (fits()) std::memcpy(output_.data() + start, bytes.data(), bytes.size());
  }
  bool fits() const { return size_ <= output_.size(); }

  std::unique_ptr<ZSTD_CCtx, decltype(&::ZSTD_freeCCtx)> zstd_{check_allocated(::ZSTD_createCCtx()),
                                                               ::ZSTD_freeCCtx};
  std::span<std::uint8_t> output_;
  std::size_t size_ = 0;
  std::size_t element_bytes_ = 1;
  std::size_t row_width_ = 0;
  std::array<std::uint8_t*, kMaxElementBytes> planes_{};
  Scratch scratch_{};
  // zstd's fast Huffman loop runs only if the output has room for 11 bits a byte.
  std::array<std::uint8_t, kMaxChunkBytes * 3 / 2> frame_{};
};

class Decoder {
 public:
  bool decode(Bytes compressed, std::span<std::uint8_t> value) {
    input_ = compressed;
    const std::uint8_t* const header = take(2);
    if (header == nullptr) return false;
    const std::size_t element_bytes = header[0];
    row_width_ = header[1] * kRowWidthUnit;
    if (!is_element_size(element_bytes) || row_width_ > kMaxRowWidth) return false;
    while (value.size() >= element_bytes) {
      const std::size_t count =
          std::min(chunk_elements(element_bytes, row_width_), value.size() / element_bytes);
      std::array<const std::uint8_t*, kMaxElementBytes> planes{};
      for (std::size_t plane = 0; plane < element_bytes; ++plane) {
        planes[plane] = take_plane(std::span(scratch_.planes).subspan(plane * count, count));
        if (planes[plane] == nullptr) return false;
      }
      join_planes(std::span(planes).first(element_bytes), count, value.data());
      value = value.subspan(count * element_bytes);
    }
    if (input_.size() != value.size()) return false;
    std::ranges::copy(input_, value.begin());
    return true;
  }

 private:
  // Returns the plane, which is in the input or in `buffer`, or null if it is malformed.
  const std::uint8_t* take_plane(std::span<std::uint8_t> buffer) {
    const std::uint8_t* const coding = take(1);
    if (coding == nullptr) return nullptr;
    switch (static_cast<PlaneCoding>(*coding)) {
      case PlaneCoding::kRaw:
        return take(buffer.size());
      case PlaneCoding::kZstd:
        return take_frame(buffer) == buffer.size() ? buffer.data() : nullptr;
      case PlaneCoding::kDeltas:
        return row_width_ > 0 && take_deltas(buffer) ? buffer.data() : nullptr;
    }
    return nullptr;
  }

  bool take_deltas(std::span<std::uint8_t> plane) {
    const auto deltas = std::span(scratch_.deltas).first(delta_bytes(plane.size(), row_width_));
    const std::optional<std::size_t> literals = take_frame(scratch_.literals);
    return literals && take_frame(deltas) == deltas.size() &&
           decode_deltas(deltas.data(), {scratch_.literals.data(), *literals}, row_width_, plane);
  }

  // Returns the decoded size.
  std::optional<std::size_t> take_frame(std::span<std::uint8_t> buffer) {
    struct {
      std::uint32_t size;
      std::uint32_t magic;
    } start{};
    if (input_.size() < sizeof start) return std::nullopt;
    std::memcpy(&start, input_.data(), sizeof start);
    take(sizeof start.size);
    const std::uint8_t* const frame = take(start.size);
    // Another magic number would select one of zstd's decoders for its obsolete formats.
    if (frame == nullptr || start.magic != ZSTD_MAGICNUMBER) return std::nullopt;
    const std::size_t size =
        ::ZSTD_decompressDCtx(zstd_.get(), buffer.data(), buffer.size(), frame, start.size);
    return ::ZSTD_isError(size) != 0 ? std::nullopt : std::optional(size);
  }

  // Returns null if the input is too short.
  const std::uint8_t* take(std::size_t bytes) {
    if (bytes > input_.size()) return nullptr;
    return std::exchange(input_, input_.subspan(bytes)).data();
  }

  std::unique_ptr<ZSTD_DCtx, decltype(&::ZSTD_freeDCtx)> zstd_{check_allocated(::ZSTD_createDCtx()),
                                                               ::ZSTD_freeDCtx};
  Bytes input_;
  std::size_t row_width_ = 0;
  Scratch scratch_{};
};

// Neither coder ever waits, so the fibers of a thread can share its instance.
template <class Coder>
Coder& coder_of_this_thread() {
  thread_local const auto coder = std::make_unique<Coder>();
  return *coder;
}

Bytes as_numbers(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
}

std::span<std::uint8_t> as_numbers(std::span<std::byte> bytes) {
  return {reinterpret_cast<std::uint8_t*>(bytes.data()), bytes.size()};
}

}  // namespace

std::optional<std::size_t> compress(std::span<const std::byte> value, unsigned element_bytes,
                                    std::span<std::byte> output) {
  if (value.size() < kMinCodedBytes || !is_element_size(element_bytes)) return std::nullopt;
  const std::size_t limit = std::min(output.size(), value.size() - (value.size() / 16));
  return coder_of_this_thread<Encoder>().encode(as_numbers(value), element_bytes,
                                                as_numbers(output.first(limit)));
}

bool decompress(std::span<const std::byte> compressed, std::span<std::byte> value) {
  return coder_of_this_thread<Decoder>().decode(as_numbers(compressed), as_numbers(value));
}

}  // namespace tiffin::kernels
