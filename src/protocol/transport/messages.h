// The messages of the TCP handshake and of payload transfers.
#pragma once

#include <algorithm>

#include "protocol/wire/messages.h"

namespace tiffin::transport {

using wire::Type;

struct Challenge {
  static constexpr Type kType{129};
  std::uint32_t version = 0;
  std::string nonce;
  bool requires_token = false;
  bool requires_tls = false;
  bool offers_ucx = false;
  TIFFIN_FIELDS(self.version, self.nonce, self.requires_token, self.requires_tls, self.offers_ucx)
};

// Starts with the fields of wire::Hello in every release, so any node can read the version.
struct ClientHello {
  static constexpr Type kType{128};
  using Reply = Challenge;
  std::uint64_t magic = wire::kMagic;
  std::uint32_t version = wire::kProtocolVersion;
  // Nodes of transport version 1 expect a range of versions, and quote it in their mismatch error.
  std::uint32_t max_version = version;
  std::string nonce;
  bool for_session = false;  // The connection then carries a session, as a Unix socket does.
  bool allows_plaintext = false;
  // Both addresses of a connection over loopback, as the caller sees them. If the node sees the
  // same ones, it need not encrypt.
  std::string route = {};
  TIFFIN_FIELDS(self.magic, self.version, self.max_version, self.nonce, self.for_session,
                self.allows_plaintext, self.route)
};

// Signs the bodies of the ClientHello and the Challenge. The node replies with its own proof.
struct Proof {
  static constexpr Type kType{130};
  using Reply = Proof;
  std::string signature;
  std::string key_id = {};  // The caller's. See key_id_of().
  TIFFIN_FIELDS(self.signature, self.key_id)
};

// After the reply, both ends test UCX, and each sends a UcxTestResult.
struct UseUcx {
  static constexpr Type kType{136};
  using Reply = UseUcx;
  std::string worker;
  std::uint64_t tag = 0;  // The tag of the UCX messages that the sender receives.
  bool only_shares_memory = false;
  std::uint32_t test_ms = 0;  // The caller's limit for the test.
  TIFFIN_FIELDS(self.worker, self.tag, self.only_shares_memory, self.test_ms)
};

// Payloads go through UCX if neither end has failed. A caller that cannot start UCX sends this
// instead of UseUcx, and gets no reply.
struct UcxTestResult {
  static constexpr Type kType{137};
  using Reply = UcxTestResult;
  std::string failure;
  TIFFIN_FIELDS(self.failure)
};

// Follows each payload.
struct Checksum {
  static constexpr Type kType{132};
  std::uint64_t checksum = 0;
  TIFFIN_FIELDS(self.checksum)
};

// The reply is a series of ReadChunks, each followed by the payload of its items.
struct Read {
  static constexpr Type kType{133};
  struct Item {
    std::string_view key;
    std::uint64_t offset = 0;
    std::uint64_t buffer_bytes = 0;
    bool needs_whole_value = true;
    std::uint64_t version = 0;  // If not 0, any other version counts as a miss.
    // If not 0, this is a stripe: other connections read the other ranges of the value. The reply
    // then has the value's id, and a value of any other size sends no bytes.
    std::uint64_t striped_size = 0;
    bool is_later_stripe = false;  // Only the first stripe counts as a use for eviction.
    TIFFIN_FIELDS(self.key, self.offset, self.buffer_bytes, self.needs_whole_value, self.version,
                  self.striped_size, self.is_later_stripe)

    // Returns how many bytes of a value of `size` are sent.
    std::uint64_t length(std::uint64_t size) const {
      if (striped_size != 0 && striped_size != size) return 0;
      return offset > size || (needs_whole_value && size > buffer_bytes)
                 ? 0
                 : std::min(buffer_bytes, size - offset);
    }
  };
  Scope scope;
  std::vector<Item> items;
  // Another node will store the values, so the read is not a use for eviction.
  bool for_replication = false;
  // The reader has not just looked this node up. The node may have left the cluster since then, and
  // missed an invalidation, so it serves even blocks only under a valid membership lease.
  bool needs_membership = false;
  TIFFIN_FIELDS(self.scope.namespace_name, self.scope.kind, self.items, self.for_replication,
                self.needs_membership)
};

// An empty chunk that is not the last is a keepalive while the node waits for its disk.
struct ReadChunk {
  static constexpr Type kType{134};
  struct Item {
    std::uint32_t item_index = 0;
    std::uint64_t size = 0;
    std::uint8_t element_bytes = 1;  // A hint. Any number is valid.
    // Only for a stripe. Stripes with equal ids are parts of the same stored value.
    std::uint64_t value_id = 0;
    std::uint32_t put_time = 0;  // See store::PutTime.
    TIFFIN_FIELDS(self.item_index, self.size, self.element_bytes, self.value_id, self.put_time)
  };
  std::vector<Item> items;
  bool last = false;  // Items that were in no chunk are misses.
  // The receiver must send a wire::NumberReply once it has the payload.
  bool wants_ack = false;
  TIFFIN_FIELDS(self.items, self.last, self.wants_ack)
};

// Writes some values of a session's reservation. Their payload follows.
struct Write {
  static constexpr Type kType{135};
  using Reply = wire::NumberReply;
  std::uint64_t session = 0;
  std::uint64_t reservation = 0;
  std::uint32_t first = 0;  // An index into the items that were reserved.
  std::vector<std::uint64_t> sizes;
  TIFFIN_FIELDS(self.session, self.reservation, self.first, self.sizes)
};

}  // namespace tiffin::transport
