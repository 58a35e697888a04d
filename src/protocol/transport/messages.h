// How a connection on the network begins, and how payloads cross it.
#pragma once

#include <algorithm>

#include "protocol/wire/messages.h"

namespace tiffin::net {

using wire::Type;

struct Challenge {
  static constexpr Type kType{129};
  std::uint32_t version = 0;
  std::string nonce;
  bool wants_token = false;
  bool wants_tls = false;
  bool offers_ucx = false;
  TIFFIN_FIELDS(self.version, self.nonce, self.wants_token, self.wants_tls, self.offers_ucx)
};

// Starts with the fields of wire::Hello in every release, so any node can read the version.
struct Knock {
  static constexpr Type kType{128};
  using Reply = Challenge;
  std::uint64_t magic = wire::kMagic;
  std::uint32_t version = wire::kProtocolVersion;
  // Nodes of transport version 1 read a range here, and need its end to name it in their refusal.
  std::uint32_t max_version = version;
  std::string nonce;
  bool for_session = false;  // The rest is what a client says on the Unix socket.
  bool allows_plaintext = false;
  // Both addresses of a connection over loopback, as the caller sees them. If the node sees the
  // same, it need not encrypt.
  std::string route = {};
  TIFFIN_FIELDS(self.magic, self.version, self.max_version, self.nonce, self.for_session,
                self.allows_plaintext, self.route)
};

// Signs the bodies of the knock and the challenge. The node answers with a proof of its own.
struct Proof {
  static constexpr Type kType{130};
  using Reply = Proof;
  std::string signature;
  TIFFIN_FIELDS(self.signature)
};

// After the answer both ends test UCX, and each sends a UcxOutcome. Type 131 is never used again.
struct UseUcx {
  static constexpr Type kType{136};
  using Reply = UseUcx;
  std::string worker;
  std::uint64_t tag = 0;  // Of the messages that the sender of this takes.
  bool only_shares_memory = false;
  std::uint32_t test_ms = 0;  // The caller's limit for the test.
  TIFFIN_FIELDS(self.worker, self.tag, self.only_shares_memory, self.test_ms)
};

// Payloads go through UCX if neither end has failed. A caller that cannot even try sends this in
// place of UseUcx, and gets no answer.
struct UcxOutcome {
  static constexpr Type kType{137};
  using Reply = UcxOutcome;
  std::string failure;
  TIFFIN_FIELDS(self.failure)
};

// Follows each payload.
struct Checksum {
  static constexpr Type kType{132};
  std::uint64_t sum = 0;
  TIFFIN_FIELDS(self.sum)
};

// Answered by parcels, each followed by the payload of its items.
struct Read {
  static constexpr Type kType{133};
  struct Item {
    std::string_view key;
    std::uint64_t offset = 0;
    std::uint64_t room = 0;
    bool whole = true;
    std::uint64_t version = 0;  // Unless 0, another version counts as absent.
    TIFFIN_FIELDS(self.key, self.offset, self.room, self.whole, self.version)

    // How much of a value of `size` is sent.
    std::uint64_t length(std::uint64_t size) const {
      return offset > size || (whole && size > room) ? 0 : std::min(room, size - offset);
    }
  };
  Scope scope;
  std::vector<Item> items;
  bool for_copy = false;  // Another node will store them. That is no use of them.
  TIFFIN_FIELDS(self.scope.space, self.scope.kind, self.items, self.for_copy)
};

// An empty one that is not the last says that the node is waiting for its disk.
struct Parcel {
  static constexpr Type kType{134};
  struct Item {
    std::uint32_t row = 0;
    std::uint64_t size = 0;
    TIFFIN_FIELDS(self.row, self.size)
  };
  std::vector<Item> items;
  bool last = false;           // The rows that no parcel had are absent.
  bool wants_receipt = false;  // A wire::Number, once the payload has arrived.
  TIFFIN_FIELDS(self.items, self.last, self.wants_receipt)
};

// Some values of a session's reservation. Their payload follows.
struct Fill {
  static constexpr Type kType{135};
  using Reply = wire::Number;
  std::uint64_t session = 0;
  std::uint64_t reservation = 0;
  std::uint32_t first = 0;  // Among the items that were granted.
  std::vector<std::uint64_t> sizes;
  TIFFIN_FIELDS(self.session, self.reservation, self.first, self.sizes)
};

}  // namespace tiffin::net
