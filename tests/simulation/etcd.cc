#include "etcd.h"

#include <optional>

#include "util/errors.h"

namespace tiffin::simulation {

using membership::NodeRecord;

class SimulatedEtcd::Store final : public membership::MembershipStore {
 public:
  Store(SimulatedEtcd& etcd, HostId host) : etcd_(etcd), host_(host) {}

  Result<membership::Snapshot> read() override {
    ++etcd_.full_reads;
    Result<membership::Snapshot> result =
        call<membership::Snapshot>(kRequestTimeout, [](const State& state) {
          membership::Snapshot snapshot{
              {}, state.records, state.revision, version_of(state), state.cluster_id};
          for (const auto& [name, registration] : state.members)
            snapshot.members.push_back(registration.member);
          return snapshot;
        });
    if (result.ok()) etcd_.last_read_[host_] = result->members;
    return result;
  }

  Result<std::int64_t> revision(std::chrono::milliseconds timeout) override {
    return call<std::int64_t>(timeout, [](const State& state) { return state.revision; });
  }

  Result<membership::Summary> read_summary() override {
    return call<membership::Summary>(kRequestTimeout, [](const State& state) {
      return membership::Summary{version_of(state), state.revision};
    });
  }

  Result<bool> register_member(const membership::Member& member, const NodeRecord& record,
                               std::chrono::seconds liveness) override {
    const auto grant = [&scheduler = etcd_.scheduler_, liveness](State& state) {
      const std::uint64_t id = scheduler.random.next();
      state.leases[id] = {liveness, scheduler.now() + liveness};
      return id;
    };
    TIFFIN_LET(lease, write<std::uint64_t>(grant));
    lease_ = lease;
    return write<bool>(
        [member, record, lease, &etcd = etcd_, host = host_](State& state) -> Result<bool> {
          if (!is_unchanged(state, member.name, record)) return false;
          if (!state.leases.contains(lease))
            return fail(Code::kUnavailable, "etcd: lease not found");
          state.members[member.name] = {member, lease};
          etcd.registered_at_[host] = etcd.scheduler_.now();
          return put(state, member.name, record);
        });
  }

  Result<membership::Renewal> renew(std::chrono::milliseconds timeout) override {
    return call<membership::Renewal>(
        timeout, [&scheduler = etcd_.scheduler_, id = lease_](State& state) {
          const auto lease = state.leases.find(id);
          if (lease != state.leases.end())
            lease->second.expiry = scheduler.now() + lease->second.ttl;
          return membership::Renewal{lease != state.leases.end(), state.revision};
        });
  }

  Status deregister() override {
    return call<std::monostate>(1s, [&etcd = etcd_, lease = lease_](State& /*state*/) {
      etcd.revoke(lease);
      return std::monostate();
    });
  }

  Result<bool> update_record(const std::string& name, const NodeRecord& record,
                             bool is_member) override {
    return write<bool>([=](State& state) {
      return is_unchanged(state, name, record) && state.members.contains(name) == is_member &&
             put(state, name, record);
    });
  }

  Result<bool> delete_record(const std::string& name, const NodeRecord& record) override {
    return write<bool>([=](State& state) {
      if (!is_unchanged(state, name, record) || state.members.contains(name)) return false;
      state.records.erase(name);
      state.last_write = ++state.revision;
      return true;
    });
  }

 private:
  static constexpr std::chrono::seconds kRequestTimeout{3};

  static membership::Version version_of(const State& state) {
    return {state.last_write,
            std::ssize(state.members) + std::ssize(state.records) + (state.last_write > 0 ? 1 : 0)};
  }

  static bool is_unchanged(const State& state, const std::string& name, const NodeRecord& record) {
    const auto stored = state.records.find(name);
    return record.revision == (stored != state.records.end() ? stored->second.revision : 0);
  }

  static bool put(State& state, const std::string& name, NodeRecord record) {
    record.revision = state.last_write = ++state.revision;
    state.records[name] = std::move(record);
    return true;
  }

  template <class Response, class Apply>
  Result<Response> write(const Apply& apply) {
    return call<Response>(kRequestTimeout,
                          [&etcd = etcd_, apply](State& state) -> Result<Response> {
                            if (etcd.scheduler_.now() < etcd.is_full_until)
                              return fail(Code::kUnavailable, "etcd: database space exceeded");
                            return apply(state);
                          });
  }

  // `apply` may run after the caller has gone, so it must own what it uses.
  template <class Response, class Apply>
  Result<Response> call(Duration timeout, const Apply& apply) {
    struct Exchange {
      SimulatedThread* caller;
      std::optional<Result<Response>> response = std::nullopt;
      Time responds_at = Time::max();
    };
    Scheduler& scheduler = etcd_.scheduler_;
    SimulatedThread& thread = SimulatedThread::current();
    thread.process().step();
    ++etcd_.requests;
    const Time deadline = thread.process().machine.to_true(Clock::now() + timeout);
    const auto exchange = std::make_shared<Exchange>(Exchange{&thread});
    const Link& link = etcd_.links[host_];
    const auto delay = [&scheduler, &link] {
      return scheduler.random.between(100us,
                                      scheduler.now() < link.is_slow_until ? link.slow_delay : 1ms);
    };
    // A request that cannot connect in time is never sent.
    if (link.drops_until < deadline) {
      const Time arrives_at = std::max(scheduler.now(), link.drops_until) + delay();
      scheduler.at(arrives_at, [&etcd = etcd_, &scheduler, &link, exchange, apply, delay] {
        if (scheduler.now() < etcd.down_until_) return;
        etcd.expire_leases();
        exchange->response = Result<Response>(apply(etcd.state_));
        exchange->responds_at = std::max(scheduler.now(), link.refuses_until) + delay();
        if (exchange->caller != nullptr) exchange->caller->wake_at(exchange->responds_at);
      });
    }
    while (scheduler.now() < std::min(deadline, exchange->responds_at))
      thread.park_until(std::min(deadline, exchange->responds_at));
    exchange->caller = nullptr;
    if (exchange->responds_at > deadline) return fail(Code::kUnavailable, "etcd did not respond");
    return std::move(exchange->response).value();
  }

  SimulatedEtcd& etcd_;
  const HostId host_;
  std::uint64_t lease_ = 0;
};

std::shared_ptr<membership::MembershipStore> SimulatedEtcd::connect(HostId host) {
  return std::make_shared<Store>(*this, host);
}

const SimulatedEtcd::State& SimulatedEtcd::state() {
  if (scheduler_.now() >= down_until_) expire_leases();
  return state_;
}

bool SimulatedEtcd::has_member_known_to(HostId host) {
  const auto& members = state().members;
  return std::ranges::any_of(last_read_[host], [&](const membership::Member& known) {
    const auto now = members.find(known.name);
    return now != members.end() && now->second.member.incarnation == known.incarnation;
  });
}

void SimulatedEtcd::go_down(Time until) {
  state();
  down_until_ = std::max(down_until_, until);
  for (auto& [id, lease] : state_.leases) lease.expiry = down_until_ + lease.ttl;
}

void SimulatedEtcd::restore(State backup) {
  state_ = std::move(backup);
  const Time up_at = std::max(scheduler_.now(), down_until_);
  for (auto& [id, lease] : state_.leases) lease.expiry = up_at + lease.ttl;
}

void SimulatedEtcd::expire_leases() {
  constexpr std::chrono::seconds kMinTtl{2};
  if (scheduler_.now() < next_expiry_) return;
  next_expiry_ = scheduler_.now() + kMinTtl;
  for (auto next = state_.leases.begin(); next != state_.leases.end();) {
    const auto [id, lease] = *next++;
    if (lease.expiry <= scheduler_.now()) {
      revoke(id);
    } else {
      next_expiry_ = std::min(next_expiry_, lease.expiry);
    }
  }
}

void SimulatedEtcd::revoke(std::uint64_t lease) {
  state_.leases.erase(lease);
  const auto has_lease = [&](const auto& member) { return member.second.lease == lease; };
  if (std::erase_if(state_.members, has_lease) > 0) ++state_.revision;
}

}  // namespace tiffin::simulation
