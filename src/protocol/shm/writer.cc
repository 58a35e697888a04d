#include "protocol/shm/writer.h"

#include <algorithm>
#include <numeric>

namespace tiffin::shm {
namespace {

constexpr std::uint32_t kFirstBucketCount = 4096;

void store_words(std::span<Shared<std::uint64_t>> words, std::string_view& key) {
  for (auto& word : words) word.set(consume_word(key));
}

}  // namespace

Result<Writer> Writer::create(std::uint32_t max_slots, std::uint64_t seed) {
  TIFFIN_LET(memory,
             SharedMemory::create("tiffin-index", Table::file_size(max_slots), Access::kRead));
  Header& header = *memory.mapping.at<Header>(0);
  header.seed = seed;
  header.max_slots = max_slots;
  header.bucket_count.set(std::min(kFirstBucketCount, max_slots));
  return Writer(std::move(memory));
}

Writer::Writer(SharedMemory memory) : memory_(std::move(memory)), table_(memory_.mapping) {}

bool Writer::has_capacity(std::uint32_t slots, std::uint32_t cells) const {
  const std::uint32_t max_slots = table_.header().max_slots;
  return slots_.in_use() + slots <= max_slots &&
         cells_.in_use() + cells <= max_slots * kCellsPerSlot;
}

Slot Writer::find(Domain domain, std::string_view key) const {
  const std::uint32_t hash = table_.hash(domain, key);
  Slot slot = first_slot(table_.bucket(table_.bucket_number(hash)));
  while (slot != kNoSlot && !table_.matches(slot, hash, domain, key)) {
    slot = table_.entry(slot).next.get();
  }
  return slot;
}

Slot Writer::find_same_key(Slot slot) const {
  const Entry& entry = table_.entry(slot);
  for (Slot other = first_slot(table_.bucket(bucket_of(slot))); other != kNoSlot;
       other = table_.entry(other).next.get()) {
    if (table_.entry(other).hash.get() == entry.hash.get()) {
      return find(entry.domain.get(), table_.key_of(slot));
    }
  }
  return kNoSlot;
}

[[gnu::flatten]] std::uint32_t Writer::prefetch(Domain domain,
                                                std::span<const std::string_view> keys) const {
  std::array<std::uint32_t, kMaxPrefetched> hashes;
  for (std::size_t i = 0; i < keys.size(); ++i) hashes[i] = table_.hash(domain, keys[i]);
  return prefetch_chains(std::span(hashes).first(keys.size()));
}

void Writer::prefetch(std::span<const Slot> slots) const {
  std::array<std::uint32_t, kMaxPrefetched> hashes;
  for (std::size_t i = 0; i < slots.size(); ++i) hashes[i] = table_.entry(slots[i]).hash.get();
  prefetch_chains(std::span(hashes).first(slots.size()));
  if (linked_ + slots.size() <= table_.header().bucket_count.get()) return;
  // Each link will split a bucket. A bucket's number is one of its hashes.
  const std::uint32_t count = table_.header().bucket_count.get();
  std::iota(hashes.begin(), hashes.end(), count - std::bit_floor(count));
  prefetch_chains(std::span(hashes).first(slots.size()));
}

// Follows all the chains in step and without branches, which would be unpredictable. Entry 0 links
// to itself. Returns a bit for each chain that has its hash, or is too long to tell.
std::uint32_t Writer::prefetch_chains(std::span<const std::uint32_t> hashes) const {
  constexpr unsigned kFollowedLinks = 3;
  std::array<std::uint32_t, kMaxPrefetched> at;  // First a bucket's number, and then a slot.
  for (std::size_t i = 0; i < hashes.size(); ++i) {
    at[i] = table_.bucket_number(hashes[i]);
    __builtin_prefetch(&table_.bucket(at[i]), 1);
  }
  for (std::size_t i = 0; i < hashes.size(); ++i) {
    at[i] = first_slot(table_.bucket(at[i]).load(std::memory_order_relaxed));
    __builtin_prefetch(&table_.entry(at[i]));
  }
  std::uint32_t may_exist = 0;
  for (unsigned link = 1; link <= kFollowedLinks; ++link) {
    for (std::size_t i = 0; i < hashes.size(); ++i) {
      const Entry& entry = table_.entry(at[i]);
      at[i] = entry.next.get();
      __builtin_prefetch(&table_.entry(at[i]));
      may_exist |= static_cast<std::uint32_t>(entry.hash.get() == hashes[i]) << i;
      if (link == kFollowedLinks) may_exist |= static_cast<std::uint32_t>(at[i] != kNoSlot) << i;
    }
  }
  return may_exist;
}

[[gnu::flatten]] Slot Writer::prepare(Domain domain, std::string_view key, std::uint64_t offset,
                                      std::uint64_t size) {
  const Slot slot = slots_.allocate();
  // The next slots and cells to be allocated are most likely the adjacent ones.
  constexpr std::uint32_t kAhead = 8;
  __builtin_prefetch(&table_.entry(slot + kAhead), 1);
  Entry& entry = table_.entry(slot);
  entry.domain.set(domain);
  entry.offset.set(offset);
  entry.sizes.set(std::uint64_t{key.size()} << 48U | size);
  entry.hash.set(table_.hash(domain, key));
  entry.group.set(0);
  store_words(entry.key, key);
  Shared<std::uint32_t>* link = &entry.first_cell;
  while (!key.empty()) {
    const std::uint32_t number = cells_.allocate();
    __builtin_prefetch(&table_.cell(number + kAhead), 1);
    link->set(number);
    store_words(table_.cell(number).key, key);
    link = &table_.cell(number).next;
  }
  link->set(0);
  return slot;
}

void Writer::recycle(Slot slot) {
  for (std::uint32_t number = table_.entry(slot).first_cell.get(); number != 0;
       number = table_.cell(number).next.get()) {
    cells_.release(number);
  }
  slots_.release(slot);
}

[[gnu::flatten]] void Writer::link(Slot slot) {
  const Transaction transaction(*this);
  const std::uint32_t number = bucket_of(slot);
  lock_bucket(number);
  table_.entry(slot).next.set(first_slot(table_.bucket(number)));
  set_first(number, slot);
  ++linked_;
}

void Writer::unlink(Slot slot) {
  const Transaction transaction(*this);
  const std::uint32_t number = bucket_of(slot);
  lock(slot);
  const Slot after = table_.entry(slot).next.get();
  Slot before = first_slot(table_.bucket(number));
  if (before == slot) {
    set_first(number, after);
  } else {
    while (table_.entry(before).next.get() != slot) before = table_.entry(before).next.get();
    table_.entry(before).next.set(after);
  }
  --linked_;
}

// The second step is sequentially consistent, like ReaderTable::add_reference(). So either the
// reader sees the lock, or the node's next check of the ReaderTable sees the reference.
void Writer::lock(Slot slot) {
  const std::uint32_t number = bucket_of(slot);
  lock_bucket(number);
  Bucket& bucket = table_.bucket(number);
  bucket.store(bucket.load(std::memory_order_relaxed), std::memory_order_seq_cst);
}

bool Writer::grow_towards(std::uint64_t entries) {
  const Header& header = table_.header();
  if (header.bucket_count.get() >= std::min<std::uint64_t>(entries, header.max_slots)) return false;
  split_next_bucket();
  return true;
}

void Writer::mark_as_group(std::span<const Slot> slots) {
  const std::uint32_t group = std::max(1U, table_.header().last_group.get() + 1);
  for (const Slot slot : slots) table_.entry(slot).group.set(group);
  table_.header().last_group.set(group);
}

std::uint32_t Writer::bucket_of(Slot slot) const {
  return table_.bucket_number(table_.entry(slot).hash.get());
}

// Only the node writes a bucket, and its later changes have release order, so a plain store is
// enough for a reader's version check. An atomic update would wait for all earlier stores.
void Writer::lock_bucket(std::uint32_t number) {
  Bucket& bucket = table_.bucket(number);
  const std::uint64_t word = bucket.load(std::memory_order_relaxed);
  if (is_locked(word)) return;
  bucket.store(word + kVersionStep, std::memory_order_release);
  locked_.push_back(number);
}

void Writer::set_first(std::uint32_t number, Slot slot) {
  Bucket& bucket = table_.bucket(number);
  const std::uint64_t version = bucket.load(std::memory_order_relaxed) & ~(kVersionStep - 1);
  bucket.store(version | slot, std::memory_order_release);
}

void Writer::unlock_buckets() {
  for (const std::uint32_t number : locked_) {
    Bucket& bucket = table_.bucket(number);
    bucket.store(bucket.load(std::memory_order_relaxed) + kVersionStep, std::memory_order_release);
  }
  locked_.clear();
}

void Writer::end_transaction() {
  unlock_buckets();
  while (linked_ > table_.header().bucket_count.get()) split_next_bucket();
}

void Writer::split_next_bucket() {
  const std::uint32_t added = table_.header().bucket_count.get();
  const std::uint32_t split = added - std::bit_floor(added);
  lock_bucket(split);
  lock_bucket(added);
  table_.header().bucket_count.set(added + 1);
  Slot slot = first_slot(table_.bucket(split));
  set_first(split, kNoSlot);
  while (slot != kNoSlot) {
    Entry& entry = table_.entry(slot);
    const Slot following = entry.next.get();
    const std::uint32_t number = bucket_of(slot);
    entry.next.set(first_slot(table_.bucket(number)));
    set_first(number, slot);
    slot = following;
  }
  unlock_buckets();
}

}  // namespace tiffin::shm
