#include "util/kernels/byte_planes.h"

#include <cstring>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "util/kernels/byte_planes.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

#include "util/kernels/dispatch.h"

HWY_BEFORE_NAMESPACE();
namespace tiffin::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
using Bytes = hn::ScalableTag<std::uint8_t>;

// The CPU's own prefetcher stops at the end of each page.
HWY_INLINE void prefetch_ahead(const std::uint8_t* array, std::size_t at, std::size_t size) {
  constexpr std::size_t kDistance = 2048;
  if (at + kDistance < size) __builtin_prefetch(array + at + kDistance);
}

// These two handle whole vectors of elements of 2 or 4 bytes, and return how many elements that is.
std::size_t split_vectors(const std::uint8_t* elements, std::size_t count,
                          std::span<std::uint8_t* const> planes) {
  const Bytes tag;
  const auto top_bit = hn::Set(tag, 0x80);
  const std::size_t size = planes.size();
  std::uint8_t* const mantissas = planes[size - 2];
  std::uint8_t* const exponents = planes[size - 1];
  std::size_t at = 0;
  for (; at + hn::Lanes(tag) <= count; at += hn::Lanes(tag)) {
    prefetch_ahead(elements, at * size, count * size);
    hn::Vec<Bytes> low;
    hn::Vec<Bytes> high;
    if (size == 2) {
      hn::LoadInterleaved2(tag, elements + (2 * at), low, high);
    } else {
      hn::Vec<Bytes> first;
      hn::Vec<Bytes> second;
      hn::LoadInterleaved4(tag, elements + (4 * at), first, second, low, high);
      hn::StoreU(first, tag, planes[0] + at);
      hn::StoreU(second, tag, planes[1] + at);
    }
    hn::StoreU(hn::Or(hn::And(top_bit, high), hn::AndNot(top_bit, low)), tag, mantissas + at);
    hn::StoreU(hn::Or(hn::Add(high, high), hn::ShiftRight<7>(low)), tag, exponents + at);
  }
  return at;
}

std::size_t join_vectors(std::span<const std::uint8_t* const> planes, std::size_t count,
                         std::uint8_t* elements) {
  const Bytes tag;
  const auto top_bit = hn::Set(tag, 0x80);
  const std::size_t size = planes.size();
  const std::uint8_t* const mantissas = planes[size - 2];
  const std::uint8_t* const exponents = planes[size - 1];
  std::size_t at = 0;
  for (; at + hn::Lanes(tag) <= count; at += hn::Lanes(tag)) {
    prefetch_ahead(elements, at * size, count * size);
    prefetch_ahead(mantissas, at, count);
    const auto mantissa = hn::LoadU(tag, mantissas + at);
    const auto exponent = hn::LoadU(tag, exponents + at);
    const auto low = hn::Or(hn::ShiftLeft<7>(exponent), hn::AndNot(top_bit, mantissa));
    const auto high = hn::Or(hn::And(top_bit, mantissa), hn::ShiftRight<1>(exponent));
    if (size == 2) {
      hn::StoreInterleaved2(low, high, tag, elements + (2 * at));
    } else {
      hn::StoreInterleaved4(hn::LoadU(tag, planes[0] + at), hn::LoadU(tag, planes[1] + at), low,
                            high, tag, elements + (4 * at));
    }
  }
  return at;
}

}  // namespace tiffin::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tiffin::kernels {

void split_planes(const std::uint8_t* elements, std::size_t count,
                  std::span<std::uint8_t* const> planes) {
  const std::size_t size = planes.size();
  if (size == 1) return static_cast<void>(std::memcpy(planes[0], elements, count));
  std::size_t at = size <= 4 ? TIFFIN_CHOOSE_KERNEL(split_vectors)(elements, count, planes) : 0;
  for (; at < count; ++at) {
    const std::uint8_t* const element = elements + (at * size);
    for (std::size_t plane = 0; plane < size - 2; ++plane) planes[plane][at] = element[plane];
    const unsigned low = element[size - 2];
    const unsigned high = element[size - 1];
    planes[size - 2][at] = static_cast<std::uint8_t>((high & 0x80U) | (low & 0x7fU));
    planes[size - 1][at] = static_cast<std::uint8_t>((high << 1U) | (low >> 7U));
  }
}

void join_planes(std::span<const std::uint8_t* const> planes, std::size_t count,
                 std::uint8_t* elements) {
  const std::size_t size = planes.size();
  if (size == 1) return static_cast<void>(std::memcpy(elements, planes[0], count));
  std::size_t at = size <= 4 ? TIFFIN_CHOOSE_KERNEL(join_vectors)(planes, count, elements) : 0;
  for (; at < count; ++at) {
    std::uint8_t* const element = elements + (at * size);
    for (std::size_t plane = 0; plane < size - 2; ++plane) element[plane] = planes[plane][at];
    const unsigned mantissa = planes[size - 2][at];
    const unsigned exponent = planes[size - 1][at];
    element[size - 2] = static_cast<std::uint8_t>((exponent << 7U) | (mantissa & 0x7fU));
    element[size - 1] = static_cast<std::uint8_t>((mantissa & 0x80U) | (exponent >> 1U));
  }
}

}  // namespace tiffin::kernels
#endif
