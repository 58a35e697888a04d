#include "server/cluster/hidden.h"

#include <algorithm>

#include "server/cluster/survey.h"

namespace tiffin::cluster {
namespace {

// Restores hidden values of distinct keys in one scope.
class Restoration {
 public:
  Restoration(const Site& site, std::span<const wire::Hidden> items, std::span<Outcome> outcomes)
      : site_(site), items_(items), outcomes_(outcomes), scope_{items[0].space, items[0].kind} {}

  // A block has only one possible value, so it needs no claim.
  void restore_blocks() {
    const StoreLock lock(site_.desk);
    for (std::size_t row = 0; row < items_.size(); ++row) {
      if (!reveal(site_.desk.store(), items_[row])) continue;
      site_.holdings.queue(
          site_.holdings.enter(items_[row].slot, digest_of(scope_, items_[row].key)));
      outcomes_[row] = Outcome::kYes;
    }
  }

  Status restore_names(const View& view, const Time& until) {
    TIFFIN_TRY(site_.prepare_to_write(view, scope_));
    wire::Keys keys{scope_, {}};
    for (const wire::Hidden& item : items_) keys.keys.emplace_back(item.key);
    const std::vector<Digest> digests = digests_of(scope_, keys.keys);
    StoreLock lock(site_.desk);
    TIFFIN_TRY(site_.holdings.await_turn(digests, until));
    const auto is_there = [&](const auto& item) TIFFIN_REQUIRES(store_mutex) {
      return is_hidden(site_.desk.objects(), item);
    };
    if (!std::ranges::all_of(items_, is_there))
      return invalid("the hidden objects have changed; list them again");
    Holdings::Turn turn(site_.holdings, scope_);
    std::vector<Entry> claims;
    for (std::size_t row = 0; row < items_.size(); ++row)
      claims.push_back(turn.add(items_[row].slot, digests[row], keys.keys[row]));
    lock.unlock();
    Survey survey(site_.peers, view, keys, digests,
                  {.depth = Survey::Depth::kAll, .writing = true, .claims = claims}, until);
    const Status surveyed = survey.run();
    lock.lock();
    TIFFIN_TRY(surveyed);

    Rows free;
    std::vector<LoggedWrite> writes;
    for (std::size_t row = 0; row < items_.size(); ++row) {
      if (survey[row].pending || turn.is_doomed(digests[row]))
        return fail(Code::kUnavailable, "others keep writing the same key; try again");
      const auto differs = [&](const Survey::Holder& holder) {
        return holder.facts.version != claims[row].facts.version;
      };
      if (std::ranges::any_of(survey[row].holders, differs)) continue;
      free.push_back(row);
      writes.push_back({digests[row].low, claims[row].facts.version});
    }
    TIFFIN_TRY(site_.membership.check_fence());
    TIFFIN_TRY(site_.absentees.log(view, writes));
    for (const std::size_t row : free) {
      if (reveal(site_.desk.store(), items_[row])) outcomes_[row] = Outcome::kYes;
    }
    return {};
  }

 private:
  const Site& site_;
  std::span<const wire::Hidden> items_;
  std::span<Outcome> outcomes_;
  Scope scope_;
};

}  // namespace

wire::HiddenList list_hidden(const store::ObjectTable& objects, Slot first_slot) {
  constexpr std::size_t kPageItems = 1024;
  wire::HiddenList reply;
  for (auto next = objects.hidden().lower_bound(first_slot);
       next != objects.hidden().end() && reply.items.size() < kPageItems; ++next) {
    const store::Object& object = objects[*next];
    if (!objects.spaces().is_valid(object.space)) continue;
    reply.items.push_back({*next, objects.spaces().name_of(object.space), object.kind,
                           objects.key_of(*next), objects.size_of(*next), object.version});
  }
  return reply;
}

bool is_hidden(const store::ObjectTable& objects, const wire::Hidden& item) {
  if (!objects.hidden().contains(item.slot)) return false;
  const store::Object& object = objects[item.slot];
  return object.space == objects.spaces().find(item.space) && object.kind == item.kind &&
         object.version == item.version && objects.key_of(item.slot) == item.key;
}

// The same value may have been replicated from another node. Keep the hidden one, which is on disk.
bool reveal(store::Store& store, const wire::Hidden& item) {
  const store::ObjectTable& objects = store.objects();
  if (!is_hidden(objects, item)) return false;
  const Slot visible = objects.find({item.space, item.kind}, item.key);
  if (visible != store::kNoSlot) {
    if (objects[visible].version != item.version) return false;
    store.unlink(visible, store::Exit::kReplaced);
  }
  return store.reveal(item.slot);
}

Result<wire::Outcomes> restore_hidden(const Site& site, std::span<const wire::Hidden> items,
                                      const Time& until) {
  wire::Outcomes reply{std::vector(items.size(), Outcome::kNo)};
  for (std::size_t first = 0, end = 0; first < items.size(); first = end) {
    std::unordered_set<std::string_view> keys;
    {
      const StoreLock lock(site.desk);
      while (end < items.size() && items[end].space == items[first].space &&
             items[end].kind == items[first].kind && is_hidden(site.desk.objects(), items[end]) &&
             keys.insert(items[end].key).second) {
        ++end;
      }
    }
    if (end == first) {
      ++end;
      continue;
    }
    Restoration restoration(site, items.subspan(first, end - first),
                            std::span(reply.outcomes).subspan(first, end - first));
    if (items[first].kind == KeyKind::kBlock) {
      restoration.restore_blocks();
    } else {
      TIFFIN_TRY(site.peers.persist(
          until, [&](const View& view) { return restoration.restore_names(view, until); }));
    }
    site.desk.bell().ring();
  }
  return reply;
}

}  // namespace tiffin::cluster
