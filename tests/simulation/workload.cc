#include "workload.h"

#include <array>

namespace tiffin::simulation {

Workload::Workload(Scheduler& scheduler)
    : scheduler_(scheduler),
      random_(scheduler.random),
      tick_(random_.between(50ms, 400ms)),
      max_size_(std::size_t{256} << random_.below(7)),
      max_replicas_(1 + static_cast<unsigned>(random_.below(3))),
      pins_blocks_(random_.one_in(2)) {
  const std::array<std::pair<Action, std::size_t>, 15> max_weights{{
      {&Workload::put_contended, 12},
      {&Workload::put_pin_once, 8},
      {&Workload::overwrite_pin, 6},
      {&Workload::put_blocks, 6},
      {&Workload::remove, 8},
      {&Workload::remove_old_pin, 3},
      {&Workload::get, 20},
      {&Workload::lease, 3},
      {&Workload::save_kv, 3},
      {&Workload::load_kv, 6},
      {&Workload::set_pin, 2},
      {&Workload::invalidate, 1},
      {&Workload::flush, 4},
      {&Workload::wait, 1},
      {&Workload::demote, 3},
  }};
  actions_ = {&Workload::put_contended, &Workload::put_pin_once, &Workload::get, &Workload::get};
  for (const auto& [action, most] : max_weights)
    actions_.insert(actions_.end(), random_.below(most + 1), action);
  for (std::size_t count = 1 + random_.below(6); contended_.size() < count;)
    contended_.push_back({"contended", KeyKind::kNamed, fmt::format("c{}", contended_.size())});
  for (std::size_t count = 1 + random_.below(4); overwritten_.size() < count;)
    overwritten_.push_back({"pins", KeyKind::kNamed, fmt::format("o{}", overwritten_.size())});
}

// Calls start just after common ticks, so that those of different clients overlap.
void Workload::run(RecordingClient& client, Time end) {
  constexpr std::array<Duration, 4> kTimeouts{50ms, 300ms, 1s, 4s};
  while (true) {
    const Time now = scheduler_.now();
    const Time tick = now + tick_ - (now.time_since_epoch() % tick_);
    scheduler_.sleep_until(tick + random_.between(0ms, 1ms));
    if (scheduler_.now() >= end) return;
    if (random_.one_in(2)) continue;
    do {
      client.timeout = random_.pick(kTimeouts);
      if (scheduler_.now() < start_seen_until_ && random_.one_in(8)) client.invalidate("blocks");
      (this->*random_.pick(actions_))(client);
    } while (random_.one_in(4) && scheduler_.now() < end);
  }
}

void Workload::run_during_start(RecordingClient& client, const Host& host) {
  constexpr std::array kActions{&Workload::put_blocks, &Workload::save_kv, &Workload::load_kv};
  client.timeout = 300ms;
  for (std::vector<Key> own; host.state() == Host::State::kStarting;) {
    start_seen_until_ = scheduler_.now() + 1s;
    const Action action = random_.one_in(8) ? random_.pick(actions_) : random_.pick(kActions);
    const std::size_t next_block = blocks_.size();
    (this->*action)(client);
    if (action == &Workload::put_blocks) own.push_back(blocks_[next_block]);
    scheduler_.sleep_for(random_.between(1ms, 100ms));
    if (!own.empty()) client.get({&random_.pick(own), 1});
  }
}

std::vector<Key> Workload::keys() const {
  std::vector<Key> all;
  for (const auto* const group : {&contended_, &overwritten_, &pins_, &blocks_})
    all.insert(all.end(), group->begin(), group->end());
  return all;
}

void Workload::put_contended(RecordingClient& client) {
  std::vector<Key> keys{random_.pick(contended_)};
  if (const Key& other = random_.pick(contended_); other != keys[0] && random_.one_in(4))
    keys.push_back(other);
  constexpr std::array kPins{Pin::kNone, Pin::kSoft, Pin::kHard, Pin::kHard};
  PutOptions options = put_options(random_.pick(kPins), random_.one_in(2));
  options.atomic = keys.size() > 1 && random_.one_in(2);
  client.put(keys, options, max_size_);
}

void Workload::put_pin_once(RecordingClient& client) {
  if (std::exchange(last_pin_at_, scheduler_.now()) < scheduler_.now() - 1ms)
    pins_.push_back({"pins", KeyKind::kNamed, fmt::format("p{}", pins_.size())});
  const Key key = pins_.back();
  client.put({&key, 1}, put_options(Pin::kHard, false), std::min<std::size_t>(max_size_, 4096));
}

void Workload::overwrite_pin(RecordingClient& client) {
  client.put({&random_.pick(overwritten_), 1}, put_options(Pin::kHard, true), max_size_);
}

// A block's key determines its value, so each key is put only once.
void Workload::put_blocks(RecordingClient& client) {
  std::vector<Key> chain;
  for (std::size_t count = 1 + random_.below(3); chain.size() < count;) {
    blocks_.push_back({"blocks", KeyKind::kBlock, fmt::format("b{}", blocks_.size())});
    chain.push_back(blocks_.back());
  }
  client.put(chain, put_options(pins_blocks_ && random_.one_in(4) ? Pin::kHard : Pin::kNone, false),
             max_size_);
}

void Workload::remove(RecordingClient& client) {
  client.remove(random_.pick(contended_), random_.one_in(2));
}

// Nothing overwrites such a key afterwards, so an old value that returns stays visible.
void Workload::remove_old_pin(RecordingClient& client) {
  if (!pins_.empty()) client.remove(Key(random_.pick(pins_)), true);
}

void Workload::load_kv(RecordingClient& client) {
  const std::size_t number = random_.below(16);
  const std::size_t loaded = load_prompt(client, number, random_.one_in(2));
  loaded_blocks_ += loaded;
}

void Workload::set_pin(RecordingClient& client) {
  client.set_pin(random_.pick(contended_), random_.one_in(2) ? Pin::kHard : Pin::kNone);
}

void Workload::invalidate(RecordingClient& client) {
  constexpr std::array<std::string_view, 4> kNames{"contended", "contended", "blocks",
                                                   kPromptNamespace};
  client.invalidate(std::string(random_.pick(kNames)));
}

std::vector<Key> Workload::any_keys() {
  const std::array groups{&contended_, &contended_, &overwritten_, &pins_, &blocks_};
  const std::vector<Key>* group = random_.pick(groups);
  if (group->empty()) group = &contended_;
  const std::size_t first = random_.below(group->size());
  const std::size_t count = 1 + random_.below(std::min<std::size_t>(3, group->size() - first));
  const auto chosen = std::span(*group).subspan(first, count);
  return {chosen.begin(), chosen.end()};
}

PutOptions Workload::put_options(Pin pin, bool overwrite) {
  return {.pin = pin,
          .soft_pin_ttl = 2s,
          .overwrite = overwrite,
          .replicas = random_.one_in(2) ? max_replicas_
                                        : 1 + static_cast<unsigned>(random_.below(max_replicas_))};
}

}  // namespace tiffin::simulation
