#include "checker.h"

#include <algorithm>
#include <set>

namespace tiffin::simulation {
namespace {

using Kind = Operation::Kind;
using Outcome = Operation::Outcome;

// Whether `operation` can take effect after `put` has.
bool may_follow(const Operation& operation, const Operation& put) {
  return !operation.has_returned() || operation.end > put.begin;
}

bool replaces_values(const Operation& operation) {
  return operation.kind == Kind::kRemove || operation.kind == Kind::kInvalidate ||
         (operation.kind == Kind::kPut && operation.overwrite);
}

bool is_acknowledged_pin(const Operation& operation) {
  return operation.kind == Kind::kPut && operation.is_hard_pin &&
         operation.outcome == Outcome::kYes;
}

// Whether the call's result depends on the key's presence, and if so, whether it found the key.
std::optional<bool> found_key(const Operation& operation) {
  if (!operation.has_returned()) return std::nullopt;
  if (operation.kind == Kind::kGet || operation.kind == Kind::kRemove)
    return operation.outcome == Outcome::kYes;
  if (operation.kind == Kind::kPut && !operation.overwrite)
    return operation.outcome == Outcome::kNo;
  return std::nullopt;
}

class KeyChecker {
 public:
  KeyChecker(History& history, const FinalState& final_state, Time calm_at, Coverage& coverage)
      : history_(history), final_(final_state), calm_at_(calm_at), coverage_(coverage) {
    for (const Operation& operation : history.operations) {
      if (operation.key == final_.key ||
          (operation.kind == Kind::kInvalidate &&
           operation.key.namespace_name == final_.key.namespace_name))
        operations_.push_back(&operation);
    }
  }

  void run() {
    for (const Operation* const operation : operations_) {
      if (operation->kind == Kind::kGet && operation->has_returned()) check_read(*operation);
      // A block may miss at any time while there are faults.
      if (final_.key.kind == KeyKind::kNamed) check_presence(*operation);
      if (is_acknowledged_pin(*operation)) check_survival(*operation);
    }
    coverage_.hidden_pins += final_.hidden_sizes.size();
  }

 private:
  // What the calls that began before a time may have done to a hard pin.
  struct Protection {
    unsigned replicas;  // 0 if the pin may be gone on request.
    bool may_be_overwritten = false;
    bool stays_on_disks = true;
  };

  void check_read(const Operation& read) {
    const bool is_hit = read.outcome == Outcome::kYes;
    // Until it rejoins, a partitioned node serves invalidated blocks to its own clients.
    const bool must_be_current =
        read.key.kind == KeyKind::kNamed || read.begin >= calm_at_ || read.ended_before_join;
    const auto precedes_read = [&](const Operation* write) {
      return replaces_values(*write) && write->has_returned() && write->end < read.begin &&
             write->end < history_.split_at;
    };
    if (must_be_current && std::ranges::any_of(operations_, precedes_read))
      ++coverage_.reads_after_deletion;
    if (!is_hit) return;
    ++coverage_.hits;
    if (read.ended_before_join) ++coverage_.hits_before_join;
    const Operation& put = history_.operations[read.value];
    if (put.outcome == Outcome::kNo)
      history_.violate("a read returns a value that lost its put", read.text() + put.text());
    if (!must_be_current) return;
    const Time stored_by = first_sign_of(put);
    for (const Operation* const write : operations_) {
      if (precedes_read(write) && write->begin > stored_by)
        return history_.violate("a removed value returns",
                                put.text() + write->text() + read.text());
    }
  }

  // When the put had certainly taken effect.
  Time first_sign_of(const Operation& put) const {
    Time earliest = put.has_returned() ? put.end : Time::max();
    for (const Operation* const read : operations_) {
      if (read->kind == Kind::kGet && read->outcome == Outcome::kYes && read->value == put.value)
        earliest = std::min(earliest, read->end);
    }
    return earliest;
  }

  // A put without `overwrite` that succeeds has missed, so this also finds a race with two winners.
  void check_presence(const Operation& call) {
    const std::optional<bool> found = found_key(call);
    if (!found) return;
    for (const Operation* const put : operations_) {
      if (put == &call || !is_acknowledged_pin(*put)) continue;
      const bool races =
          call.kind == Kind::kPut && !put->overwrite && call.is_hard_pin && put->end < call.end;
      if (put->end >= call.begin && !races) continue;
      const Operation& first = put->begin < call.begin ? *put : call;
      const unsigned replicas = protection_of(first, call.end, &call).replicas;
      // Neither of two racing puts has made its replicas yet.
      const unsigned needed = put->end >= call.begin ? std::min(replicas, 1U) : replicas;
      if (hosts_out_between(first.begin, call.end) >= needed) continue;
      ++coverage_.reads_that_had_to_hit;
      if (!*found) history_.violate("a stored hard pin is missed", put->text() + call.text());
      return;
    }
  }

  void check_survival(const Operation& put) {
    const Protection protection = protection_of(put, Time::max(), nullptr);
    // After a split, a value of either side may replace one of the other.
    if (protection.replicas == 0 || (put.end > history_.split_at && final_.served)) return;
    if (may_have_lost(protection.replicas, put.begin) &&
        !(protection.stays_on_disks && is_flushed(put)))
      return;
    ++coverage_.pins_that_had_to_survive;
    const bool survives =
        protection.may_be_overwritten
            ? final_.served || !final_.hidden_sizes.empty()
            : final_.served == put.value || std::ranges::count(final_.hidden_sizes, put.size) > 0;
    if (!survives) history_.violate("an acknowledged hard pin is lost", put.text());
  }

  // An overwrite with another hard pin passes the protection on to the new value.
  Protection protection_of(const Operation& put, Time until, const Operation* except) const {
    Protection protection{put.replicas};
    for (const Operation* const other : operations_) {
      if (other == &put || other == except || other->begin > until || !may_follow(*other, put))
        continue;
      if (other->kind == Kind::kPut && other->overwrite && other->is_hard_pin) {
        const bool has_replicas = other->has_returned() && other->end < until;
        // A node that dies during an overwrite may take the only copy of the new value with it.
        protection.replicas = std::min(protection.replicas, has_replicas ? other->replicas : 1U);
        protection.may_be_overwritten = true;
        protection.stays_on_disks = protection.stays_on_disks && other->host_has_disk;
      } else if (replaces_values(*other) || other->kind == Kind::kUnpin) {
        protection.replicas = 0;
      }
    }
    return protection;
  }

  // A flush reaches only the current members, so it counts only through the put's own node.
  bool is_flushed(const Operation& put) const {
    return put.host_has_disk &&
           std::ranges::any_of(history_.operations, [&](const Operation& flush) {
             return flush.kind == Kind::kFlush && flush.outcome == Outcome::kYes &&
                    flush.host == put.host && flush.boot == put.boot && flush.begin > put.end;
           });
  }

  std::size_t hosts_out_between(Time begin, Time end) const {
    std::set<HostId> hosts;
    for (const Outage& outage : history_.outages) {
      if (outage.begin <= end && outage.end >= begin) hosts.insert(outage.host);
    }
    return hosts.size();
  }

  // A node that departs cleanly never takes the last copy with it, but may take any other.
  bool may_have_lost(unsigned replicas, Time since) const {
    return std::ranges::any_of(history_.departures, [&](const Departure& last) {
      const auto has_begun = [&](const Departure& each) {
        return each.end >= since && each.begin <= last.end;
      };
      return !last.is_clean && last.end >= since &&
             std::cmp_greater_equal(std::ranges::count_if(history_.departures, has_begun),
                                    replicas);
    });
  }

  History& history_;
  const FinalState& final_;
  const Time calm_at_;
  Coverage& coverage_;
  std::vector<const Operation*> operations_;
};

}  // namespace

Coverage check(History& history, std::span<const FinalState> final_states, Time calm_at) {
  Coverage coverage;
  for (const FinalState& state : final_states) KeyChecker(history, state, calm_at, coverage).run();
  return coverage;
}

}  // namespace tiffin::simulation
