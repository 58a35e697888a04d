// Fixtures for document tests: paged keys of seeded random shapes, and a reference implementation
// of RoPE to check loads against.
#pragma once

#include <cmath>
#include <numeric>

#include "support.h"
#include "tiffin/documents.h"
#include "util/kernels/rotation.h"

namespace tiffin::test {

struct TokenShape {
  std::string dtype;
  std::size_t width;
  kv::Rotary rotary;
  std::size_t page_tokens;
  std::size_t tokens;
  bool tokens_before_heads = false;
};

template <class T>
struct CacheLineAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming): a standard name.
  static constexpr std::align_val_t kAlignment{64};
  T* allocate(std::size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
  }
  void deallocate(T* memory, std::size_t /*count*/) { ::operator delete(memory, kAlignment); }
  bool operator==(const CacheLineAllocator&) const = default;
};

// One paged tensor. Its page table lists the pages in reverse order.
struct TokenCache {
  static constexpr std::size_t kHeads = 3;

  explicit TokenCache(TokenShape token_shape)
      : shape(std::move(token_shape)),
        tables{std::vector<kv::PageId>(shape.tokens / shape.page_tokens + 1)} {
    std::iota(tables[0].rbegin(), tables[0].rend(), 0);
    memory.assign(tables[0].size() * kHeads * shape.page_tokens * row_bytes(), '-');
  }

  std::size_t row_bytes() const { return shape.width * kv::dtype_bytes(shape.dtype); }

  std::vector<Axis> axes() const {
    const auto rows = [&](std::size_t count) {
      return static_cast<std::ptrdiff_t>(count * row_bytes());
    };
    return {{tables[0].size(), rows(kHeads * shape.page_tokens)},
            {kHeads, rows(shape.tokens_before_heads ? 1 : shape.page_tokens)},
            {shape.page_tokens, rows(shape.tokens_before_heads ? kHeads : 1)},
            {shape.width, static_cast<std::ptrdiff_t>(kv::dtype_bytes(shape.dtype))}};
  }

  kv::DocumentPages pages(int gpu = kHost) {
    const kv::PagedTensor tensor{reinterpret_cast<std::byte*>(memory.data()),
                                 kv::dtype_bytes(shape.dtype), axes(), true, gpu};
    return must(kv::DocumentPages::create("toy", "", {{tensor, shape.dtype, shape.rotary}}));
  }

  std::size_t offset(std::size_t head, std::size_t token) const {
    const std::vector<Axis> steps = axes();
    const auto along = [&](std::size_t axis, std::size_t count) {
      return count * static_cast<std::size_t>(steps[axis].stride);
    };
    return along(0, tables[0][token / shape.page_tokens]) + along(1, head) +
           along(2, token % shape.page_tokens);
  }

  std::string row(std::size_t head, std::size_t token) const {
    return {&memory[offset(head, token)], row_bytes()};
  }

  TokenShape shape;
  std::vector<std::vector<kv::PageId>> tables;
  std::basic_string<char, std::char_traits<char>, CacheLineAllocator<char>> memory;
};

// Stores a document whose shape and contents derive from `seed`, and loads it at another position.
class RelocatedDocument {
 public:
  RelocatedDocument(const Client& client, std::uint64_t seed)
      : element_type_(static_cast<kernels::DType>(seed % 3)),
        source_(shape_for(seed)),
        placement_{must(kv::Document::create(std::vector<kv::Token>(source_.shape.tokens - 9, 1),
                                             std::vector<kv::Token>(kOrigin, 2), "",
                                             std::to_string(seed))),
                   8, seed % 4 == 3 ? 40'000'000 : 1 + (seed * 5555)} {
    Random random(seed);
    for (std::size_t i = 0; i < source_.memory.size() / kernels::bytes_of(element_type_); ++i) {
      kernels::store_element(reinterpret_cast<std::byte*>(source_.memory.data()), i, element_type_,
                             (static_cast<float>(random.below(2000)) / 1000) - 1);
    }
    EXPECT_TRUE(
        must(kv::save_document(client, placement_.document, source_.pages(), source_.tables)));
  }

  // Returns empty pages of a different shape than those that the document was saved from.
  TokenCache empty_cache() const {
    TokenShape shape = source_.shape;
    shape.page_tokens += 3;
    shape.tokens_before_heads = !shape.tokens_before_heads;
    return TokenCache(shape);
  }

  void load_into(TokenCache& target, const Client& client, int gpu, kv::Range range = {}) const {
    EXPECT_TRUE(must(kv::load_documents(client, {&placement_, 1}, target.pages(gpu),
                                        {target.tables, range.start, range.stop}))[0]);
  }

  TokenCache load(const Client& client, kv::Range range = {}) const {
    TokenCache target = empty_cache();
    load_into(target, client, kHost, range);
    return target;
  }

  void expect_rotated(const TokenCache& target) const {
    const kv::Rotary& rotary = source_.shape.rotary;
    const double roundings[] = {0x1p-21, 0x1p-11 + 0x1p-21, 0x1p-8 + 0x1p-21};
    for (std::size_t token = 0; token < placement_.document.tokens; token += 3) {
      const std::size_t head = token / 3 % TokenCache::kHeads;
      std::vector<double> expected = numbers(source_.row(head, kOrigin + token));
      for (std::size_t pair = 0; pair < rotary.frequencies.size(); ++pair) {
        const auto angle_at = [&](std::uint64_t first) {
          return static_cast<double>(static_cast<float>(first + token) * rotary.frequencies[pair]);
        };
        const double angle = angle_at(placement_.turned_to.value_or(0)) - angle_at(kOrigin);
        const std::size_t first = rotary.start + (rotary.interleaved ? 2 * pair : pair);
        double& x = expected[first];
        double& y = expected[first + (rotary.interleaved ? 1 : rotary.size / 2)];
        std::tie(x, y) = std::pair((x * std::cos(angle)) - (y * std::sin(angle)),
                                   (y * std::cos(angle)) + (x * std::sin(angle)));
      }
      const auto near = ::testing::DoubleNear(roundings[static_cast<int>(element_type_)]);
      ASSERT_THAT(numbers(target.row(head, placement_.position + token)),
                  ::testing::Pointwise(near, expected));
    }
  }

 private:
  static constexpr std::size_t kOrigin = 5;

  // A third of the shapes are large and aligned enough for non-temporal copies.
  static TokenShape shape_for(std::uint64_t seed) {
    Random random(seed);
    const char* const dtypes[] = {"float32", "float16", "bfloat16"};
    const bool is_large = seed / 6 % 3 == 0;
    const auto padding = [&] { return is_large ? 32 * random.below(2) : random.below(9); };
    kv::Rotary rotary{std::vector<float>(is_large ? 64 : 1 + random.below(40)),
                      static_cast<std::uint32_t>(random.below(2) * padding()), 0,
                      seed / 3 % 2 == 1};
    rotary.size = static_cast<std::uint32_t>(2 * rotary.frequencies.size());
    for (std::size_t pair = 0; pair < rotary.frequencies.size(); ++pair)
      rotary.frequencies[pair] = std::pow(0.8F, static_cast<float>(pair));
    return {dtypes[seed % 3],
            rotary.start + rotary.size + padding(),
            rotary,
            1 + random.below(40),
            is_large ? 720U : 150U,
            random.below(2) == 1};
  }

  std::vector<double> numbers(const std::string& row) const {
    std::vector<double> read(source_.shape.width);
    for (std::size_t i = 0; i < read.size(); ++i)
      read[i] =
          kernels::load_element(reinterpret_cast<const std::byte*>(row.data()), i, element_type_);
    return read;
  }

  kernels::DType element_type_;
  TokenCache source_;
  kv::Placement placement_;
};

}  // namespace tiffin::test
