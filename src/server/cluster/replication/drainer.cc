#include "server/cluster/replication/drainer.h"

#include "server/cluster/common/key_batches.h"
#include "util/blocking.h"

namespace tiffin::cluster {
namespace {

constexpr std::uint64_t kStepBytes = 64 * kMiB;
constexpr std::chrono::seconds kDrainStepTimeout{5};
constexpr std::chrono::milliseconds kDrainRetryDelay{250};

}  // namespace

wire::DrainState Drainer::set_draining(bool enabled) {
  if (std::exchange(context_.local_replicas.draining, enabled) != enabled) {
    if (enabled) state_ = {};
    thread_.wake();
  }
  state_.objects_left =
      context_.objects().namespaces().visible_objects() + context_.objects().hidden().size();
  return state_;
}

Status Drainer::hand_over(Clock::duration timeout) {
  thread_.stop();
  const Time end = Clock::now() + kMaxHandOverTime;
  {
    StoreLock lock(context_.locked_store);
    context_.local_replicas.draining = true;
    store::DiskTier& disk = context_.store().disk();
    context_.local_replicas.refuses_hard_pins = !disk.exists();
    if (context_.objects().occupancy().hard_pinned_objects == 0 ||
        context_.peers.view()->size() == 1)
      return {};
    const auto flush = [&](auto done) { disk.flush(std::move(done)); };
    if (disk.exists() &&
        context_.locked_store.wait_for_disk(Clock::now() + kDiskTimeout, flush).ok())
      return {};
  }
  const auto would_be_lost = [](const store::Object& object) {
    return object.pin == Pin::kHard && object.copy == store::DiskCopy::kNone;
  };
  cursor_ = 0;
  for (Time progress = Clock::now();;) {
    MoveResult pass;
    for (bool more = true; more;) {
      const std::uint64_t before = pass.objects;
      more = move_some(would_be_lost, MoveMode::kShutdown, pass);
      if (pass.objects > before) progress = Clock::now();
      if (Clock::now() > end)
        return fail(Code::kUnavailable, "moving them took over {} s", kMaxHandOverTime.count());
      if (!pass.failure.ok() && Clock::now() > progress + timeout) return pass.failure;
    }
    if (pass.objects > 0) continue;
    if (pass.failure.ok() || pass.failure.error().code == Code::kStoreFull ||
        context_.peers.view()->size() == 1)
      return pass.failure;
    sleep_for(kDrainRetryDelay);
  }
}

bool Drainer::move_some(const std::function<bool(const store::Object&)>& is_wanted, MoveMode mode,
                        MoveResult& moved) {
  KeyBatches batches;
  Slot first_left = store::kNoSlot;
  bool more = context_.local_replicas.scan(cursor_, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    if (!is_wanted(context_.objects()[slot])) return;
    if (batches.bytes() < kStepBytes) return batches.add(context_.objects(), slot);
    if (first_left == store::kNoSlot) first_left = slot;
  });
  if (first_left != store::kNoSlot) cursor_ = first_left, more = true;
  for (const wire::Keys& keys : batches.to_requests()) {
    TimeBudget budget(kDrainStepTimeout);
    move_out(context_, keys, mode, budget, moved);
  }
  if (!more) cursor_ = 0;
  return more;
}

// Repeats its pass for as long as the node is draining, since local clients may still put values.
Time Drainer::run() {
  if (const StoreLock lock(context_.locked_store); !context_.local_replicas.draining)
    return Time::max();
  MoveResult step;
  const bool more =
      move_some([](const store::Object& /*object*/) { return true; }, MoveMode::kEvict, step);

  const StoreLock lock(context_.locked_store);
  state_.objects_moved += step.objects;
  state_.bytes_moved += step.bytes;
  in_pass_.objects += step.objects;
  if (!step.failure.ok()) in_pass_.failure = step.failure;
  if (step.objects > 0) state_.obstacle.clear();
  if (more) return Clock::now();
  const MoveResult pass = std::exchange(in_pass_, {});
  if (pass.objects > 0) return Clock::now();
  state_.obstacle = pass.failure.ok() ? "" : pass.failure.error().message;
  if (pass.failure.ok() && !context_.objects().hidden().empty())
    state_.obstacle = "they are hidden; restore or discard them with `tiffin hidden`";
  return Clock::now() + kDrainRetryDelay;
}

}  // namespace tiffin::cluster
