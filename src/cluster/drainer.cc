#include "cluster/drainer.h"

#include "cluster/lots.h"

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
  state_.objects_left = site_.desk.catalog().spaces().visible_objects();
  return state_;
}

// Goes round for as long as it is on, since local clients may still put.
Time Drainer::run() {
  if (const Desk::Lock lock = site_.desk.lock(); !site_.holdings.draining) return Time::max();
  Lots lots;
  Slot first_left = store::kNoSlot;
  bool more = site_.holdings.scan(cursor_, [&](Slot slot) {
    if (lots.bytes() < kStepBytes) return lots.add(site_.desk.catalog(), slot);
    if (first_left == store::kNoSlot) first_left = slot;
  });
  if (first_left != store::kNoSlot) cursor_ = first_left, more = true;
  Moved step;
  for (const wire::Keys& keys : lots.batches()) {
    Budget budget(kStepPatience);
    move_out(site_, keys, true, budget, step);
  }

  const Desk::Lock lock = site_.desk.lock();
  state_.objects_moved += step.objects;
  state_.bytes_moved += step.bytes;
  in_pass_.objects += step.objects;
  if (!step.obstacle.ok()) in_pass_.obstacle = step.obstacle;
  if (step.objects > 0) state_.obstacle.clear();
  if (more) return Clock::now();
  cursor_ = 0;
  const Moved pass = std::exchange(in_pass_, {});
  if (pass.objects > 0) return Clock::now();
  state_.obstacle = pass.obstacle.ok() ? "" : pass.obstacle.error().message;
  return Clock::now() + kRest;
}

}  // namespace tiffin::cluster
