// Turns a range of a prompt, and its page tables, into the blocks to move.
#include <algorithm>

#include "client/leasing.h"
#include "kv/census.h"
#include "kv/moves.h"

namespace tiffin::kv {
namespace {

// A transfer that has been checked against its prompt and, if it has them, its rank's pages.
class Tables {
 public:
  static Result<Tables> check(const Prompt& prompt, const Transfer& transfer, Direction direction,
                              const Pages::State* rank) {
    const Layout& layout = prompt.layout();
    if (rank != nullptr && rank->layout.digest() != layout.digest()) {
      return invalid("the prompt and the pages are of different layouts; make both from one");
    }
    TIFFIN_LET(bounds, bounds_of(prompt, {transfer.start, transfer.stop}));
    if (direction == Direction::kLoad) bounds.stop = align_down(layout, bounds.stop);
    if (transfer.page_tables.size() != layout.groups().size()) {
      return invalid("{} page tables were given and the layout has {} groups; give one for each",
                     transfer.page_tables.size(), layout.groups().size());
    }
    const Tables tables(prompt.chains(), transfer, bounds, direction, rank);
    for (std::size_t group = 0; group < layout.groups().size(); ++group) {
      if (tables.is_held(group)) TIFFIN_TRY(tables.check_table(group));
    }
    return tables;
  }

  Bounds bounds() const { return bounds_; }
  bool is_held(std::size_t group) const {
    if (rank_ != nullptr) return rank_->groups[group].is_held();
    return direction_ == Direction::kLoad || !transfer_.page_tables[group].empty();
  }
  bool has_page(std::size_t group, std::uint64_t block) const {
    return !is_held(group) || transfer_.page_tables[group][block] != kNoPage;
  }

  // The blocks with a page among `blocks_of(group)`.
  template <class BlocksOf>
  std::vector<Move> moves(BlocksOf blocks_of) const {
    const Layout& layout = chains_.layout();
    std::vector<Move> moves;
    for (std::size_t group = 0; group < layout.groups().size(); ++group) {
      if (!is_held(group)) continue;
      const Blocks blocks = blocks_of(layout.groups()[group]);
      for (std::uint64_t block = blocks.first; block < blocks.end; ++block) {
        const PageId page = transfer_.page_tables[group][block];
        if (page != kNoPage) moves.push_back(chains_.move(group, block, page));
      }
    }
    sort_by_tokens(layout, moves);
    return moves;
  }

  std::vector<Move> all_moves() const {
    return moves([&](const Group& group) { return whole_blocks(group); });
  }

  std::vector<Move> moves_to_go_on_at(std::uint64_t end) const {
    return moves([&](const Group& group) { return needed_blocks(group, {bounds_.start, end}); });
  }

  // The longest prefix that the moves which are `done` make up.
  std::uint64_t completed(std::span<const Move> moves, const std::vector<bool>& done) const {
    const std::vector<Group>& groups = chains_.layout().groups();
    std::vector<std::vector<bool>> present;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      present.emplace_back(whole_blocks(groups[group]).end, !is_held(group));
    }
    for (std::size_t at = 0; at < moves.size(); ++at) {
      present[moves[at].group][moves[at].number] = done[at];
    }
    return longest_hit(chains_.layout(), bounds_, [&](std::size_t group, std::uint64_t block) {
      return static_cast<bool>(present[group][block]);
    });
  }

 private:
  Tables(const Chains& chains, const Transfer& transfer, Bounds bounds, Direction direction,
         const Pages::State* rank)
      : chains_(chains), transfer_(transfer), bounds_(bounds), direction_(direction), rank_(rank) {}

  Blocks whole_blocks(const Group& group) const {
    return {bounds_.start / group.block_tokens, bounds_.stop / group.block_tokens};
  }

  Status check_table(std::size_t number) const {
    const Group& group = chains_.layout().groups()[number];
    const std::span table(transfer_.page_tables[number]);
    const Blocks blocks = whole_blocks(group);
    if (table.size() < blocks.end) {
      return invalid(
          "the page table of group '{}' has {} entries, and {} tokens need {}; extend "
          "it, or stop earlier",
          printable(group.name), table.size(), bounds_.stop, blocks.end);
    }
    if (group.attention == Attention::kFull &&
        std::ranges::count(table.subspan(blocks.first, blocks.end - blocks.first), kNoPage) > 0) {
      return invalid("group '{}' is full attention, so each of its blocks needs a page",
                     printable(group.name));
    }
    return {};
  }

  const Chains& chains_;
  const Transfer& transfer_;
  Bounds bounds_;
  Direction direction_;
  const Pages::State* rank_;
};

Result<std::uint64_t> load_prefix(client::Call& call, const Prompt& prompt, const Pages& pages,
                                  const Tables& tables, LeaseId lease) {
  Census census(call, prompt.chains(), pages.state());
  const std::uint64_t end =
      longest_hit(prompt.layout(), tables.bounds(), [&](std::size_t group, std::uint64_t block) {
        return tables.has_page(group, block) && census.has(group, block);
      });
  TIFFIN_TRY(census.status());
  // A bad table is refused whether or not the store has the blocks.
  TIFFIN_TRY(check_moves(pages.state(), tables.all_moves(), Direction::kLoad));

  const std::vector<Move> moves = tables.moves_to_go_on_at(end);
  index::Tally counts;
  TIFFIN_LET(loaded, load_moves(call, pages.state(), moves, counts));
  const std::uint64_t completed = tables.completed(moves, loaded);
  if (lease == LeaseId::kNone) census.count(tables.bounds(), end, completed, counts);
  client::finish_read(call, lease, as_keys(census.keys(moves)), counts);
  return completed;
}

}  // namespace

Result<std::vector<Move>> plan_load(const Prompt& prompt, const Transfer& transfer) {
  TIFFIN_LET(tables, Tables::check(prompt, transfer, Direction::kLoad, nullptr));
  std::vector<Move> moves = tables.moves_to_go_on_at(tables.bounds().stop);
  if (tables.completed(moves, std::vector<bool>(moves.size(), true)) != tables.bounds().stop) {
    return invalid("a block that is needed to go on at token {} has no page; give it one",
                   tables.bounds().stop);
  }
  return moves;
}

Result<std::vector<Move>> plan_save(const Prompt& prompt, const Transfer& transfer) {
  TIFFIN_LET(tables, Tables::check(prompt, transfer, Direction::kSave, nullptr));
  return tables.all_moves();
}

Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease, const CallOptions& call) {
  TIFFIN_LET(tables, Tables::check(prompt, transfer, Direction::kLoad, &pages.state()));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, begin_transfer(scoped, pages.state().gpu, call));
  return begun.finish(client::Operation::kLoad, load_prefix(begun, prompt, pages, tables, lease));
}

Result<std::uint64_t> save(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, const PutOptions& options,
                           const CallOptions& call) {
  TIFFIN_LET(tables, Tables::check(prompt, transfer, Direction::kSave, &pages.state()));
  const std::vector<Move> moves = tables.all_moves();
  TIFFIN_LET(stored, save_blocks(client, pages, moves, options, call));
  return tables.completed(moves, stored.done);
}

}  // namespace tiffin::kv
