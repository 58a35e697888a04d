// Converts a range of a prompt and its page tables into the list of blocks to load or save.
#include <algorithm>

#include "client/leases.h"
#include "kv/block_transfer.h"
#include "kv/object_store_hit.h"

namespace tiffin::kv {
namespace {

// A Transfer that has been validated against its prompt and, if given, one rank's pages.
class CheckedTransfer {
 public:
  static Result<CheckedTransfer> check(const Prompt& prompt, const Transfer& transfer,
                                       Direction direction, const Pages::State* rank) {
    const Layout& layout = prompt.layout();
    if (rank != nullptr && rank->layout.engine_digest() != layout.engine_digest()) {
      return invalid("the prompt and the pages are of different layouts; make both from one");
    }
    TIFFIN_LET(bounds, bounds_of(prompt, {transfer.start, transfer.stop}));
    if (direction == Direction::kLoad) bounds.stop = align_down(layout, bounds.stop);
    if (transfer.page_tables.size() != layout.groups().size()) {
      return invalid("{} page tables were given and the layout has {} groups; give one for each",
                     transfer.page_tables.size(), layout.groups().size());
    }
    const CheckedTransfer checked(prompt.chains(), transfer, bounds, direction, rank);
    for (std::size_t group = 0; group < layout.groups().size(); ++group) {
      if (checked.is_on_rank(group)) TIFFIN_TRY(checked.check_table(group));
    }
    return checked;
  }

  Bounds bounds() const { return bounds_; }
  bool is_on_rank(std::size_t group) const {
    if (rank_ != nullptr) return rank_->groups[group].is_on_rank();
    return direction_ == Direction::kLoad || !transfer_.page_tables[group].empty();
  }
  bool has_page(std::size_t group, std::uint64_t block) const {
    return !is_on_rank(group) || page_of(group, block) != kNoPage;
  }

  // Returns the blocks in `blocks_of(group)` that have a page, in token order.
  template <class BlocksOf>
  std::vector<Move> moves(BlocksOf blocks_of) const {
    const Layout& layout = hashes_.layout();
    std::vector<Move> moves;
    for (std::size_t group = 0; group < layout.groups().size(); ++group) {
      if (!is_on_rank(group)) continue;
      const BlockRange blocks = blocks_of(layout.groups()[group]);
      moves.reserve(moves.size() + (blocks.end - std::min(blocks.first, blocks.end)));
      for (std::uint64_t block = blocks.first; block < blocks.end; ++block) {
        const PageId page = page_of(group, block);
        if (page != kNoPage) moves.push_back(hashes_.move(group, block, page));
      }
    }
    sort_by_tokens(layout, moves);
    return moves;
  }

  std::vector<Move> all_moves() const {
    return moves([&](const Group& group) { return whole_blocks(group); });
  }

  std::vector<Move> moves_to_resume_at(std::uint64_t end) const {
    return moves([&](const Group& group) { return needed_blocks(group, {bounds_.start, end}); });
  }

  // Returns the length of the longest prefix that the moves marked in `done` complete.
  std::uint64_t completed(std::span<const Move> moves, const std::vector<bool>& done) const {
    const std::vector<Group>& groups = hashes_.layout().groups();
    std::vector<std::vector<bool>> present;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      present.emplace_back(whole_blocks(groups[group]).end, !is_on_rank(group));
    }
    for (std::size_t i = 0; i < moves.size(); ++i) {
      present[moves[i].group][moves[i].number] = done[i];
    }
    return longest_hit(hashes_.layout(), bounds_, [&](std::size_t group, std::uint64_t block) {
      return static_cast<bool>(present[group][block]);
    });
  }

 private:
  CheckedTransfer(const PrefixHashes& hashes, const Transfer& transfer, Bounds bounds,
                  Direction direction, const Pages::State* rank)
      : hashes_(hashes), transfer_(transfer), bounds_(bounds), direction_(direction), rank_(rank) {}

  PageId page_of(std::size_t group, std::uint64_t block) const {
    return transfer_.page_tables[group][block / blocks_per_page(hashes_.layout().groups()[group])];
  }

  BlockRange whole_pages(const Group& group) const {
    return {bounds_.start / page_tokens(group), bounds_.stop / page_tokens(group)};
  }

  BlockRange whole_blocks(const Group& group) const {
    const BlockRange pages = whole_pages(group);
    return {pages.first * blocks_per_page(group), pages.end * blocks_per_page(group)};
  }

  Status check_table(std::size_t number) const {
    const Group& group = hashes_.layout().groups()[number];
    const std::span table(transfer_.page_tables[number]);
    const BlockRange blocks = whole_pages(group);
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

  const PrefixHashes& hashes_;
  const Transfer& transfer_;
  Bounds bounds_;
  Direction direction_;
  const Pages::State* rank_;
};

Result<std::uint64_t> load_prefix(client::Call& call, const Prompt& prompt, const Pages& pages,
                                  const CheckedTransfer& checked, LeaseId lease,
                                  const Locations& leased) {
  // A stale location record would make the load write pages beyond its result. Under a lease, the
  // records need no check, because the lease keeps the blocks in place.
  const bool is_leased = lease != LeaseId::kNone;
  PresenceCache presence(call, prompt.chains(), checked.bounds(),
                         {.verify = !is_leased, .is_read = !is_leased}, pages.state(), leased);
  const auto can_load = [&](std::size_t group, std::uint64_t block) {
    return checked.has_page(group, block) && presence.has(group, block);
  };
  const Bounds found{checked.bounds().start,
                     longest_hit(prompt.layout(), checked.bounds(), can_load)};
  TIFFIN_TRY(presence.status());
  // Reject an invalid page table even if the store lacks the blocks.
  TIFFIN_TRY(check_moves(pages.state(), checked.all_moves(), Direction::kLoad));
  TIFFIN_LET(end, start_object_store_hit(call, prompt.layout(), presence, found, 0, can_load));

  const std::vector<Move> moves = checked.moves_to_resume_at(end);
  const LoadHints hints{.locations = presence.locations(end),
                        .is_leased = is_leased,
                        .from_object_store = presence.object_store_ids({found.start, end})};
  shm::ReadCounters counts;
  TIFFIN_LET(loaded, load_moves(call, pages.state(), moves, hints, counts));
  const std::uint64_t completed = checked.completed(moves, loaded);
  if (!is_leased) presence.count(checked.bounds(), end, completed, counts);
  const std::vector<Digest> leased_keys = is_leased ? presence.keys(moves) : std::vector<Digest>();
  client::finish_read(call, lease, as_keys(leased_keys), counts);
  return completed;
}

}  // namespace

Result<std::vector<Move>> plan_load(const Prompt& prompt, const Transfer& transfer) {
  TIFFIN_LET(checked, CheckedTransfer::check(prompt, transfer, Direction::kLoad, nullptr));
  std::vector<Move> moves = checked.moves_to_resume_at(checked.bounds().stop);
  if (checked.completed(moves, std::vector<bool>(moves.size(), true)) != checked.bounds().stop) {
    return invalid("a block that is needed to resume at token {} has no page; give it one",
                   checked.bounds().stop);
  }
  return moves;
}

Result<std::vector<Move>> plan_save(const Prompt& prompt, const Transfer& transfer) {
  TIFFIN_LET(checked, CheckedTransfer::check(prompt, transfer, Direction::kSave, nullptr));
  return checked.all_moves();
}

Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease, const CallOptions& call) {
  return load(client, prompt, pages, transfer, lease, Locations(), call);
}

Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease, const Locations& locations,
                           const CallOptions& call) {
  TIFFIN_LET(checked, CheckedTransfer::check(prompt, transfer, Direction::kLoad, &pages.state()));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(active_call, begin_transfer(scoped, pages.state().gpu, call));
  return active_call.finish(client::Operation::kLoad,
                            load_prefix(active_call, prompt, pages, checked, lease, locations));
}

Result<std::uint64_t> save(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, const PutOptions& options,
                           const CallOptions& call) {
  TIFFIN_LET(checked, CheckedTransfer::check(prompt, transfer, Direction::kSave, &pages.state()));
  const std::vector<Move> moves = checked.all_moves();
  TIFFIN_LET(stored, save_blocks(client, pages, moves, options, call));
  return checked.completed(moves, stored.done);
}

}  // namespace tiffin::kv
