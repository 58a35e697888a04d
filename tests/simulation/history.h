// The record of a run: each call of the clients, and the faults that excuse a lost value. All times
// are true time.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "network.h"

namespace tiffin::simulation {

struct Key {
  bool operator==(const Key&) const = default;
  std::string text() const { return fmt::format("{}/{}", namespace_name, name); }

  std::string namespace_name;
  KeyKind kind = KeyKind::kNamed;
  std::string name;  // Empty for a call on the whole namespace.
};

// Every put has a value of its own, whose id is the put's index in the history.
using ValueId = std::size_t;

// One key's part of a call.
struct Operation {
  enum class Kind : std::uint8_t { kPut, kGet, kRemove, kUnpin, kInvalidate, kFlush };
  // kUnknown: the call failed, or its host died. It may take effect at any later time.
  enum class Outcome : std::uint8_t { kUnknown, kYes, kNo };

  bool has_returned() const { return outcome != Outcome::kUnknown; }
  std::string text() const;

  Kind kind;
  Key key = {};
  // These three are for puts.
  bool overwrite = false;
  bool is_hard_pin = false;
  unsigned replicas = 1;
  ValueId value = 0;  // What a put wrote, or a get returned.
  std::size_t size = 0;

  HostId host = 0;
  std::size_t boot = 0;
  bool host_has_disk = false;
  bool ended_before_join = false;
  Time begin = {};
  Time end = Time::max();
  Outcome outcome = Outcome::kUnknown;
};

// A period in which a host may have been missing from the cluster.
struct Outage {
  HostId host;
  Time begin;
  Time end;
};

// A period in which a node gave up its replicas: by a crash, a stop or a drain.
struct Departure {
  Time begin;
  Time end;
  bool is_clean;  // The node saved at least one copy of each hard pin.
};

struct History {
  // The bytes of a put's value: its id, and then noise that follows from the id. Every other value
  // shrinks when it is compressed.
  std::string value_of(ValueId id) const;
  void violate(std::string_view promise, std::string_view details) {
    violations.push_back(fmt::format("{}: {}", promise, details));
  }

  std::deque<Operation> operations;
  std::deque<Outage> outages;
  std::vector<Departure> departures;
  // From when the cluster may have run as two, in one of the ways that the manual excepts.
  Time split_at = Time::max();
  Time etcd_lost_data_at = Time::min();
  std::vector<std::string> violations;
};

}  // namespace tiffin::simulation
