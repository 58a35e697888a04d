#include "server/cluster/drainer.h"

#include <thread>

#include "server/cluster/lots.h"

namespace tiffin::cluster {
namespace {

constexpr std::uint64_t kStepBytes = 64 * kMiB;
constexpr std::chrono::seconds kStepPatience{5};
constexpr std::chrono::milliseconds kRest{250};

}  // namespace

wire::DrainState Drainer::turn(bool on) {
  if (std::exchange(site_.holdings.draining, on) != on) {
    if (on) state_ = {};
    chore_.wake();
  }
  state_.objects_left =
      site_.desk.objects().spaces().visible_objects() + site_.desk.objects().hidden().size();
  return state_;
}

Status Drainer::hand_over(Clock::duration patience) {
  chore_.stop();
  const Time end = Clock::now() + kLongestHandOver;
  {
    StoreLock lock(site_.desk);
    site_.holdings.draining = true;
    store::DiskTier& disk = site_.desk.store().disk();
    if (site_.desk.objects().occupancy().hard_pinned_objects == 0 ||
        site_.peers.view()->size() == 1)
      return {};
    const auto flush = [&](auto then) { disk.flush(std::move(then)); };
    if (disk.exists() && site_.desk.await_disk(Clock::now() + kDiskPatience, flush).ok()) return {};
  }
  const auto would_be_lost = [](const store::Object& object) {
    return object.pin == Pin::kHard && object.copy == store::DiskCopy::kNone;
  };
  cursor_ = 0;
  for (Time progress = Clock::now();;) {
    Moved pass;
    for (bool more = true; more;) {
      const std::uint64_t before = pass.objects;
      more = move_some(would_be_lost, Urgency::kStopping, pass);
      if (pass.objects > before) progress = Clock::now();
      if (Clock::now() > end)
        return fail(Code::kUnavailable, "moving them took over {} s", kLongestHandOver.count());
      if (!pass.obstacle.ok() && Clock::now() > progress + patience) return pass.obstacle;
    }
    if (pass.objects > 0) continue;
    if (pass.obstacle.ok() || pass.obstacle.error().code == Code::kStoreFull ||
        site_.peers.view()->size() == 1)
      return pass.obstacle;
    std::this_thread::sleep_for(kRest);
  }
}

bool Drainer::move_some(const std::function<bool(const store::Object&)>& is_wanted, Urgency urgency,
                        Moved& moved) {
  Lots lots;
  Slot first_left = store::kNoSlot;
  bool more = site_.holdings.scan(cursor_, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    if (!is_wanted(site_.desk.objects()[slot])) return;
    if (lots.bytes() < kStepBytes) return lots.add(site_.desk.objects(), slot);
    if (first_left == store::kNoSlot) first_left = slot;
  });
  if (first_left != store::kNoSlot) cursor_ = first_left, more = true;
  for (const wire::Keys& keys : lots.batches()) {
    Budget budget(kStepPatience);
    move_out(site_, keys, urgency, budget, moved);
  }
  if (!more) cursor_ = 0;
  return more;
}

// Repeats its pass for as long as the node is draining, since local clients may still put values.
Time Drainer::run() {
  if (const StoreLock lock(site_.desk); !site_.holdings.draining) return Time::max();
  Moved step;
  const bool more =
      move_some([](const store::Object& /*object*/) { return true; }, Urgency::kEvict, step);

  const StoreLock lock(site_.desk);
  state_.objects_moved += step.objects;
  state_.bytes_moved += step.bytes;
  in_pass_.objects += step.objects;
  if (!step.obstacle.ok()) in_pass_.obstacle = step.obstacle;
  if (step.objects > 0) state_.obstacle.clear();
  if (more) return Clock::now();
  const Moved pass = std::exchange(in_pass_, {});
  if (pass.objects > 0) return Clock::now();
  state_.obstacle = pass.obstacle.ok() ? "" : pass.obstacle.error().message;
  if (pass.obstacle.ok() && !site_.desk.objects().hidden().empty())
    state_.obstacle = "they are hidden; restore or discard them with `tiffin hidden`";
  return Clock::now() + kRest;
}

}  // namespace tiffin::cluster
