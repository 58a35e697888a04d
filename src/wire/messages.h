// What clients and nodes say to each other. Payloads never travel here.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "base/key.h"
#include "tiffin/types.h"
#include "wire/codec.h"

#define TIFFIN_FIELDS(...)                                          \
  template <class Self, class Visitor>                              \
  static void fields([[maybe_unused]] Self& self, Visitor& visit) { \
    visit(__VA_ARGS__);                                             \
  }

namespace tiffin::wire {

// Covers these messages and the layout of the shared memory.
inline constexpr std::uint32_t kProtocolVersion = 2;
inline constexpr std::uint64_t kMagic = 0x0a0d'4e49'4646'4954;  // "TIFFIN\r\n"

enum class Type : std::uint32_t {
  // These three never change, so that any two versions can tell each other apart.
  kHello = 1,
  kWelcome = 2,
  kRefusal = 3,

  kReserve = 16,
  kCommit,
  kCancel,
  kRemove,
  kSetPin,
  kLease,
  kEndLease,
  kWait,
  kInvalidate,
  kList,
  kGetStats,
  kFetch,
  kReadAhead,
  kDemote,
  kFlush,
  kLocate,

  kParked = 64,
  kGrants,
  kOutcomes,
  kNumber,
  kListing,
  kStats,
  kPlaces,
};

enum class Outcome : std::uint8_t { kNo, kYes, kLeased, kNoRoom };

constexpr Outcome wire_limit(Outcome, const Decoder&) { return Outcome::kNoRoom; }
constexpr Pin wire_limit(Pin, const Decoder&) { return Pin::kHard; }
constexpr KeyKind wire_limit(KeyKind, const Decoder&) { return KeyKind::kBlock; }
constexpr Code wire_limit(Code, const Decoder&) { return Code::kCancelled; }
constexpr LeaseId wire_limit(LeaseId, const Decoder&) {
  return LeaseId{std::numeric_limits<std::uint64_t>::max()};
}

struct Hello {
  static constexpr Type kType = Type::kHello;
  std::uint64_t magic = kMagic;
  std::uint32_t version = kProtocolVersion;
  TIFFIN_FIELDS(self.magic, self.version)
};

// Comes with four descriptors: the arena, the index, the reader's table and its bell.
struct Welcome {
  static constexpr Type kType = Type::kWelcome;
  static constexpr std::size_t kDescriptors = 4;
  std::uint32_t version = kProtocolVersion;
  std::uint64_t capacity = 0;
  TIFFIN_FIELDS(self.version, self.capacity)
};

// May answer any request.
struct Refusal {
  static constexpr Type kType = Type::kRefusal;
  Code code = Code::kUnavailable;
  std::string message;
  TIFFIN_FIELDS(self.code, self.message)
};

struct PinSetting {
  Pin pin = Pin::kNone;
  std::uint64_t ttl_ms = 0;
  TIFFIN_FIELDS(self.pin, self.ttl_ms)
};

struct Keys {
  Scope scope;
  std::vector<std::string_view> keys;
  TIFFIN_FIELDS(self.scope.space, self.scope.kind, self.keys)
};

struct Outcomes {
  static constexpr Type kType = Type::kOutcomes;
  std::vector<Outcome> outcomes;
  LeaseId lease = LeaseId::kNone;
  TIFFIN_FIELDS(self.outcomes, self.lease)
};

struct Number {
  static constexpr Type kType = Type::kNumber;
  std::uint64_t value = 0;
  TIFFIN_FIELDS(self.value)
};

struct Grants {
  static constexpr Type kType = Type::kGrants;
  struct Item {
    Outcome outcome = Outcome::kNoRoom;  // kYes: fill it. kNo: the key has a value.
    std::uint64_t offset = 0;
    TIFFIN_FIELDS(self.outcome, self.offset)
  };
  std::vector<Item> items;
  TIFFIN_FIELDS(self.items)
};

// Says that a Reserve waits for room. Its answer follows.
struct Parked {
  static constexpr Type kType = Type::kParked;
  TIFFIN_FIELDS()
};

// The frame's id names the reservation.
struct Reserve {
  static constexpr Type kType = Type::kReserve;
  using Reply = Grants;
  struct Item {
    std::string_view key;
    std::string_view parent;
    std::uint64_t size = 0;
    TIFFIN_FIELDS(self.key, self.parent, self.size)
  };
  Scope scope;
  PinSetting pin;
  bool overwrite = false;
  bool atomic = false;
  bool wait = false;     // Park if no item can be answered.
  bool starved = false;  // An earlier block found no room, so none that has a parent is taken.
  std::vector<Item> items;
  TIFFIN_FIELDS(self.scope.space, self.scope.kind, self.pin, self.overwrite, self.atomic, self.wait,
                self.starved, self.items)
};

// Answered with an outcome for each item that was granted.
struct Commit {
  static constexpr Type kType = Type::kCommit;
  using Reply = Outcomes;
  std::uint64_t reservation = 0;
  TIFFIN_FIELDS(self.reservation)
};

// Ends whatever an earlier request holds or waits for. Has no answer.
struct Cancel {
  static constexpr Type kType = Type::kCancel;
  std::uint64_t request = 0;
  TIFFIN_FIELDS(self.request)
};

struct Remove {
  static constexpr Type kType = Type::kRemove;
  using Reply = Outcomes;
  Keys keys;
  bool force = false;
  TIFFIN_FIELDS(self.keys, self.force)
};

struct SetPin {
  static constexpr Type kType = Type::kSetPin;
  using Reply = Outcomes;
  Keys keys;
  PinSetting pin;
  TIFFIN_FIELDS(self.keys, self.pin)
};

// Requests with the same `origin`, an id of the client's, add to one lease.
struct Lease {
  static constexpr Type kType = Type::kLease;
  using Reply = Outcomes;
  Keys keys;
  std::uint64_t origin = 0;
  std::uint64_t ttl_ms = 0;
  bool read_ahead = true;
  TIFFIN_FIELDS(self.keys, self.origin, self.ttl_ms, self.read_ahead)
};

// With no keys, ends the whole lease.
struct EndLease {
  static constexpr Type kType = Type::kEndLease;
  using Reply = Number;
  Keys keys;
  LeaseId lease = LeaseId::kNone;
  TIFFIN_FIELDS(self.keys, self.lease)
};

// Answered once the key has a value.
struct Wait {
  static constexpr Type kType = Type::kWait;
  using Reply = Number;
  Scope scope;
  std::string_view key;
  TIFFIN_FIELDS(self.scope.space, self.scope.kind, self.key)
};

struct Invalidate {
  static constexpr Type kType = Type::kInvalidate;
  using Reply = Number;
  std::string_view space;
  TIFFIN_FIELDS(self.space)
};

// Names entries of the index that the client holds. Answered when at least one has arrived from the
// disk (kYes) or is lost (kNo).
struct Fetch {
  static constexpr Type kType = Type::kFetch;
  using Reply = Outcomes;
  std::vector<std::uint32_t> slots;
  TIFFIN_FIELDS(self.slots)
};

// Has no answer.
struct ReadAhead {
  static constexpr Type kType = Type::kReadAhead;
  std::vector<std::uint32_t> slots;
  TIFFIN_FIELDS(self.slots)
};

struct Places {
  static constexpr Type kType = Type::kPlaces;
  struct Piece {
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
    TIFFIN_FIELDS(self.offset, self.bytes)
  };
  struct Item {
    std::uint8_t file = 0;
    std::uint64_t sum = 0;
    std::vector<Piece> pieces;  // None if the value is not on a drive.
    TIFFIN_FIELDS(self.file, self.sum, self.pieces)
  };
  std::vector<std::string> files;
  std::vector<Item> items;
  TIFFIN_FIELDS(self.files, self.items)
};

// Asks where on the drives the values of some entries lie, for a client that reads them itself.
struct Locate {
  static constexpr Type kType = Type::kLocate;
  using Reply = Places;
  std::vector<std::uint32_t> slots;
  TIFFIN_FIELDS(self.slots)
};

struct Demote {
  static constexpr Type kType = Type::kDemote;
  using Reply = Outcomes;
  Keys keys;
  TIFFIN_FIELDS(self.keys)
};

struct Flush {
  static constexpr Type kType = Type::kFlush;
  using Reply = Number;
  TIFFIN_FIELDS()
};

struct Listing {
  static constexpr Type kType = Type::kListing;
  struct Item : ObjectInfo {
    TIFFIN_FIELDS(self.key, self.size, self.pin)
  };
  std::vector<Item> items;
  std::uint32_t cursor = 0;
  TIFFIN_FIELDS(self.items, self.cursor)
};

struct List {
  static constexpr Type kType = Type::kList;
  using Reply = Listing;
  Scope scope;
  std::string_view prefix;
  std::uint32_t cursor = 0;
  TIFFIN_FIELDS(self.scope.space, self.scope.kind, self.prefix, self.cursor)
};

struct StatsReply {
  static constexpr Type kType = Type::kStats;
  struct Item {
    std::string name;
    bool is_text = false;
    std::uint64_t number = 0;
    std::string text;
    TIFFIN_FIELDS(self.name, self.is_text, self.number, self.text)
  };
  std::vector<Item> items;
  TIFFIN_FIELDS(self.items)
};

struct GetStats {
  static constexpr Type kType = Type::kGetStats;
  using Reply = StatsReply;
  TIFFIN_FIELDS()
};

}  // namespace tiffin::wire

#undef TIFFIN_FIELDS
