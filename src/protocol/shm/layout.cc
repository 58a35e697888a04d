#include "protocol/shm/layout.h"

#include <algorithm>
#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tiffin::shm {
namespace {

constexpr std::size_t kEntriesOffset = 4096;
static_assert(sizeof(Header) <= kEntriesOffset);

// Slots and cells are numbered from 1.
std::size_t cells_offset(std::size_t max_slots) {
  return kEntriesOffset + ((max_slots + 1) * sizeof(Entry));
}

std::size_t buckets_offset(std::size_t max_slots) {
  return cells_offset(max_slots) + (((max_slots * kCellsPerSlot) + 1) * sizeof(KeyCell));
}

std::size_t miss_reasons_offset(std::size_t max_slots) {
  return buckets_offset(max_slots) + (max_slots * sizeof(Bucket));
}

std::uint32_t miss_reason_count(std::uint32_t max_slots) {
  return std::bit_ceil(std::clamp(max_slots, 1U << 12U, 1U << 20U));
}

// Removes as much from the front of `key` as `words` hold, and compares the two.
bool consume_if_equal(std::span<const Shared<std::uint64_t>> words, std::string_view& key) {
  for (const auto& word : words) {
    if (key.empty()) break;
    if (word.get() != consume_word(key)) return false;
  }
  return true;
}

void append_words(std::span<const Shared<std::uint64_t>> words, std::string& key) {
  for (const auto& word : words) {
    const auto bytes = std::bit_cast<std::array<char, 8>>(word.get());
    key.append(bytes.data(), bytes.size());
  }
}

}  // namespace

std::uint64_t consume_word(std::string_view& key) {
  std::uint64_t word = 0;
  if (key.size() >= sizeof word) {
    std::memcpy(&word, key.data(), sizeof word);
    key.remove_prefix(sizeof word);
    return word;
  }
  static_assert(std::endian::native == std::endian::little);
  for (; !key.empty(); key.remove_suffix(1)) {
    word = word << 8U | static_cast<unsigned char>(key.back());
  }
  return word;
}

std::size_t Table::file_size(std::uint32_t max_slots) {
  return miss_reasons_offset(max_slots) + (miss_reason_count(max_slots) * sizeof(std::uint32_t));
}

Table::Table(const Mapping& mapping)
    : header_(mapping.at<Header>(0)),
      entries_(mapping.at<Entry>(kEntriesOffset)),
      cells_(mapping.at<KeyCell>(cells_offset(header_->max_slots))),
      buckets_(mapping.at<Bucket>(buckets_offset(header_->max_slots))),
      miss_reasons_(mapping.at<Shared<std::uint32_t>>(miss_reasons_offset(header_->max_slots))),
      miss_reason_mask_(miss_reason_count(header_->max_slots) - 1) {}

std::uint32_t Table::hash(Domain domain, std::string_view key) const {
  constexpr std::uint64_t kSpread = 0x9e3779b97f4a7c15;
  const std::uint64_t seed = header_->seed + (static_cast<std::uint64_t>(domain) * kSpread);
  return static_cast<std::uint32_t>(XXH3_64bits_withSeed(key.data(), key.size(), seed));
}

bool Table::matches(Slot slot, std::uint32_t hash, Domain domain, std::string_view key) const {
  const Entry& candidate = entry(slot);
  if (candidate.hash.get() != hash || candidate.domain.get() != domain ||
      candidate.key_size() != key.size() || !consume_if_equal(candidate.key, key)) {
    return false;
  }
  for (std::uint32_t next = candidate.first_cell.get(); !key.empty();
       next = cell(next).next.get()) {
    if (!consume_if_equal(cell(next).key, key)) return false;
  }
  return true;
}

std::string Table::key_of(Slot slot) const {
  const std::size_t size = entry(slot).key_size();
  std::string key;
  append_words(entry(slot).key, key);
  for (std::uint32_t next = entry(slot).first_cell.get(); key.size() < size;
       next = cell(next).next.get()) {
    append_words(cell(next).key, key);
  }
  key.resize(size);
  return key;
}

}  // namespace tiffin::shm
