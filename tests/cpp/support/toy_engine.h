// A toy inference engine for tests of the block manager. Each token's KV is a hash of the prefix
// that ends with it, so reading a wrong page is detected.
#pragma once

#include <map>
#include <numeric>

#include "support.h"
#include "tiffin/block_manager.h"

namespace tiffin::test {

using kv::Attention;
using kv::PageId;
using kv::SequenceId;
using Tokens = std::vector<kv::Token>;

inline Tokens count_from(kv::Token first, std::size_t count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// Returns a group of one layer, with 8 bytes per token or per recurrent state.
inline kv::Group toy_group(Attention attention, std::uint64_t window = 0,
                           std::uint32_t block_tokens = 4) {
  return {.name = "toy",
          .layers = {0},
          .dtype = "int64",
          .block_tokens = block_tokens,
          .page_shape = {attention == Attention::kRecurrent ? 1 : block_tokens},
          .attention = attention,
          .window = window};
}

class ToyPages {
 public:
  static constexpr std::uint64_t kGarbage = 0xbad;

  ToyPages(const kv::Layout& layout, const std::vector<std::uint64_t>& page_counts)
      : layout_(layout), pages_(must(kv::Pages::create(layout, allocate(page_counts)))) {}

  const kv::Pages& pages() const { return pages_; }

  std::uint64_t& slot(std::size_t group, std::span<const PageId> table, std::uint64_t token) {
    const kv::Group& spec = layout_.groups()[group];
    if (spec.attention == Attention::kRecurrent) return memory_[group].at(table.back());
    const std::uint64_t block = token / spec.block_tokens;
    if (block >= table.size()) throw std::out_of_range("the table is too short");
    return memory_[group].at((std::uint64_t{table[block]} * spec.block_tokens) +
                             (token % spec.block_tokens));
  }

  // Returns, for each prefix length, the value that the prefix's last token writes in `group`.
  static std::vector<std::uint64_t> values(const Tokens& tokens, std::size_t group) {
    std::vector<std::uint64_t> values{group + 1};
    for (const kv::Token token : tokens) {
      values.push_back((values.back() ^ token ^ (values.back() >> 29U)) * 0x9e3779b97f4a7c15);
    }
    return values;
  }

  // Returns whether the pages hold everything that attention reads to resume after `start` tokens.
  bool can_resume(std::size_t group, std::span<const PageId> table, const Tokens& tokens,
                  std::uint64_t start) {
    const kv::Group& spec = layout_.groups()[group];
    const std::vector<std::uint64_t> expected = values(tokens, group);
    std::uint64_t seen = start;
    if (spec.attention == Attention::kSliding) seen = std::min(start, spec.window - 1);
    if (spec.attention == Attention::kChunked) seen = start % spec.window;
    if (spec.attention == Attention::kRecurrent) seen = std::min<std::uint64_t>(start, 1);
    for (std::uint64_t token = start - seen; token < start; ++token) {
      if (slot(group, table, token) != expected[token + 1]) return false;
    }
    return true;
  }

 private:
  std::vector<kv::GroupPages> allocate(const std::vector<std::uint64_t>& page_counts) {
    std::vector<kv::GroupPages> groups;
    for (const kv::Group& group : layout_.groups()) {
      const std::uint64_t count = page_counts[groups.size()];
      const std::uint64_t slots = group.page_shape[0];
      auto* const data =
          reinterpret_cast<std::byte*>(memory_.emplace_back(count * slots, kGarbage).data());
      groups.push_back(
          {{{data, 8, {{count, static_cast<std::ptrdiff_t>(slots * 8)}, {slots, 8}}}}});
    }
    return groups;
  }

  kv::Layout layout_;
  std::vector<std::vector<std::uint64_t>> memory_;
  kv::Pages pages_;
};

class ToyEngine {
 public:
  ToyEngine(const std::vector<kv::Group>& groups, const kv::Budget& budget,
            const kv::ManagerOptions& options = {}, const std::optional<Client>& store = {})
      : pools(must(kv::Pools::create(must(kv::Layout::create("toy", "", groups)), budget))),
        memory(pools.layout(), page_counts()),
        manager(must(kv::BlockManager::create(pools, options))) {
    must(manager.attach(memory.pages(), store));
  }

  SequenceId add(const Tokens& prompt, kv::Request request = {}) {
    request.prompt = prompt;
    const SequenceId id = must(manager.add(request));
    tokens[id] = prompt;
    return id;
  }

  bool grow(SequenceId id, const Tokens& more = {}, std::uint64_t max_step_tokens = UINT64_MAX) {
    const Status grown = manager.grow(id, more, max_step_tokens);
    if (code_of(grown) == Code::kStoreFull) return false;
    must(grown);
    tokens[id].insert(tokens[id].end(), more.begin(), more.end());
    return true;
  }

  void rewind(SequenceId id, std::uint64_t count) {
    must(manager.rewind(id, count));
    tokens[id].resize(tokens[id].size() - count);
  }

  SequenceId fork(SequenceId id) {
    const SequenceId child = must(manager.fork(id));
    tokens[child] = tokens[id];
    return child;
  }

  void free(SequenceId id) {
    must(manager.free(id));
    tokens.erase(id);
  }

  // Runs the step. Like a real kernel, it leaves the last `rejected` tokens out of recurrent state.
  void forward(SequenceId id, std::uint64_t rejected = 0) {
    const kv::SequenceInfo step = info(id);
    for (std::size_t group = 0; group < pools.layout().groups().size(); ++group) {
      const std::vector<PageId> pages = table(id, group);
      if (!memory.can_resume(group, pages, tokens[id], step.start)) {
        throw std::runtime_error("a step read wrong KV in group " + std::to_string(group));
      }
      const std::vector<std::uint64_t> values = ToyPages::values(tokens[id], group);
      if (pools.layout().groups()[group].attention == Attention::kRecurrent) {
        memory.slot(group, pages, 0) = values[step.stop - rejected];
        continue;
      }
      for (std::uint64_t token = step.start; token < step.stop + pools.extra_tokens(); ++token) {
        memory.slot(group, pages, token) =
            token < step.stop ? values[token + 1] : ToyPages::kGarbage;
      }
    }
  }

  // Runs steps until all of the sequence's tokens are computed.
  void compute_all(SequenceId id) {
    while (must(manager.grow(id)), info(id).start < tokens[id].size()) {
      forward(id);
      must(manager.advance(id));
    }
  }

  // Runs a request from start to end, and returns the number of tokens reused.
  std::uint64_t serve(const Tokens& prompt, kv::Request request = {}) {
    const SequenceId id = add(prompt, std::move(request));
    compute_all(id);
    const std::uint64_t reused = info(id).reused_tokens;
    free(id);
    return reused;
  }

  kv::SequenceInfo info(SequenceId id) { return must(manager.info(id)); }
  std::vector<PageId> table(SequenceId id, std::size_t group = 0) const {
    const std::span<const PageId> pages = must(manager.page_table(id, group));
    return {pages.begin(), pages.end()};
  }

  kv::Pools pools;
  ToyPages memory;
  kv::BlockManager manager;
  std::map<SequenceId, Tokens> tokens;

 private:
  std::vector<std::uint64_t> page_counts() const {
    std::vector<std::uint64_t> counts;
    for (std::size_t group = 0; group < pools.layout().groups().size(); ++group) {
      counts.push_back(pools.pools()[pools.pool_of(group)].pages);
    }
    return counts;
  }
};

}  // namespace tiffin::test
