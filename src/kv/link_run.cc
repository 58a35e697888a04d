#include "kv/link_run.h"

#include <array>
#include <cstdint>
#include <cstring>

#include "kv/digest.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

// NOLINTBEGIN(portability-simd-intrinsics)
namespace tiffin::kv {
namespace {

constexpr std::size_t kLaneTokens = sizeof(__m128i) / sizeof(Token);

// FIPS 180-4 defines its constants as the first 32 bits after the point in roots of the primes.
template <std::size_t Count>
constexpr std::array<std::uint32_t, Count> fractions_of_roots(unsigned degree) {
  std::array<std::uint32_t, Count> fractions{};
  for (unsigned number = 2, found = 0; found < Count; ++number) {
    unsigned divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor != number) continue;
    std::uint64_t root = 0;
    for (std::uint64_t bit = std::uint64_t{1} << 36U; bit > 0; bit >>= 1U) {
      __uint128_t power = 1;
      for (unsigned step = 0; step < degree; ++step) power *= root | bit;
      if (power <= __uint128_t{number} << (32 * degree)) root |= bit;
    }
    fractions[found++] = static_cast<std::uint32_t>(root);
  }
  return fractions;
}

constexpr auto kFirstState = fractions_of_roots<8>(2);
constexpr auto kRoundWords = fractions_of_roots<64>(3);

// Four words of a message, as numbers.
struct Lane {
  __m128i words;
};
// The instructions want the eight words in this order, the first letter highest.
struct State {
  __m128i abef;
  __m128i cdgh;
};

__m128i load_lane(const void* bytes) { return _mm_loadu_si128(static_cast<const __m128i*>(bytes)); }

__m128i lane_of(std::uint64_t low, std::uint64_t high) {
  return load_lane(std::array{low, high}.data());
}

[[gnu::target("ssse3")]] __m128i swap_bytes(__m128i words) {
  return _mm_shuffle_epi8(words, lane_of(0x0405060700010203, 0x0c0d0e0f08090a0b));
}

[[gnu::target("sha,ssse3"), gnu::always_inline]] inline void compress(State& state,
                                                                      std::array<Lane, 4> block) {
  const State before = state;
#pragma GCC unroll 16
  for (std::size_t step = 0; step < 16; ++step) {
    __m128i& words = block[step % 4].words;
    if (step >= 4) {
      const __m128i last = block[(step + 3) % 4].words;
      words = _mm_add_epi32(_mm_sha256msg1_epu32(words, block[(step + 1) % 4].words),
                            _mm_alignr_epi8(last, block[(step + 2) % 4].words, 4));
      words = _mm_sha256msg2_epu32(words, last);
    }
    const __m128i sums = _mm_add_epi32(words, load_lane(&kRoundWords[4 * step]));
    state.cdgh = _mm_sha256rnds2_epu32(state.cdgh, state.abef, sums);
    state.abef = _mm_sha256rnds2_epu32(state.abef, state.cdgh, _mm_unpackhi_epi64(sums, sums));
  }
  state = {_mm_add_epi32(state.abef, before.abef), _mm_add_epi32(state.cdgh, before.cdgh)};
}

// A message is two lanes that hold the parent between two headers, the tokens, and the padding.
[[gnu::target("sha,ssse3")]] void hash_blocks(const Digest& parent, std::span<const Token> tokens,
                                              std::span<Digest> links) {
  const std::size_t lanes = tokens.size() / links.size() / kLaneTokens;
  const std::size_t all_lanes = (lanes + 6) / 4 * 4;
  const std::size_t token_bytes = lanes * sizeof(Lane);
  const __m128i headers =
      swap_bytes(lane_of(field_header('p', sizeof(Digest)), field_header('t', token_bytes)));
  const __m128i length = swap_bytes(lane_of(0, __builtin_bswap64((lanes + 2) * sizeof(Lane) * 8)));
  const auto pair = [](std::size_t at) {
    return std::uint64_t{kFirstState[at]} << 32U | kFirstState[at + 1];
  };
  const State first{lane_of(pair(4), pair(0)), lane_of(pair(6), pair(2))};
  constexpr int kReversed = 0x1b;

  __m128i last = swap_bytes(load_lane(parent.data()));
  for (Digest& link : links) {
    State state = first;
    for (std::size_t start = 0; start < all_lanes; start += 4) {
      std::array<Lane, 4> block{};
#pragma GCC unroll 4
      for (std::size_t lane = 0; lane < 4; ++lane) {
        const std::size_t at = start + lane;
        __m128i& words = block[lane].words;
        if (at < 2) {
          words = at == 0 ? _mm_unpacklo_epi64(headers, last) : _mm_unpackhi_epi64(last, headers);
        } else if (at < lanes + 2) {
          words = swap_bytes(load_lane(&tokens[(at - 2) * kLaneTokens]));
        } else {
          words = _mm_cvtsi32_si128(at == lanes + 2 ? INT32_MIN : 0);
          if (at + 1 == all_lanes) words = _mm_or_si128(words, length);
        }
      }
      compress(state, block);
    }
    last = _mm_shuffle_epi32(_mm_unpackhi_epi64(state.cdgh, state.abef), kReversed);
    const __m128i bytes = swap_bytes(last);
    std::memcpy(link.data(), &bytes, sizeof bytes);
    tokens = tokens.subspan(lanes * kLaneTokens);
  }
}

bool has_sha_instructions() {
  std::array<unsigned, 4> reply{};
  auto& [eax, ebx, ecx, edx] = reply;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (ebx & bit_SHA) != 0;
}

}  // namespace

bool make_link_run(const Digest& parent, std::span<const Token> tokens, std::span<Digest> links) {
  static const bool has_instructions = has_sha_instructions();
  if (!has_instructions || tokens.size() % (links.size() * kLaneTokens) != 0) return false;
  hash_blocks(parent, tokens, links);
  return true;
}

}  // namespace tiffin::kv
// NOLINTEND(portability-simd-intrinsics)
#else
bool tiffin::kv::make_link_run(const Digest& /*parent*/, std::span<const Token> /*tokens*/,
                               std::span<Digest> /*links*/) {
  return false;
}
#endif
