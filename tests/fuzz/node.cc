// Fuzzes the code behind the decoders: a real node, started for each input, acts on well-formed
// requests and disk records.
#include <poll.h>

#include <fstream>
#include <set>

#include "fake_numa.h"
#include "messages.h"
#include "protocol/transport/connection_pool.h"
#include "protocol/wire/socket.h"
#include "server/cluster/common/view.h"
#include "storage/disk/check.h"
#include "storage/disk/format.h"
#include "test_cluster.h"

namespace tiffin::fuzz {
namespace {

using namespace std::chrono_literals;
using test::must;
using test::TestNode;

constexpr std::size_t kMaxSteps = 128;

NodeOptions small_node() { return {.memory_bytes = 256 * kKiB, .max_objects = 64}; }

DiskOptions small_disk(const test::TemporaryFolder& folder) {
  return {.folder = folder.path(), .size_bytes = kMiB};
}

// Adjusts a request to pass the first validation, which few random ones would.
template <class Request>
void make_plausible(Request& request) {
  if constexpr (requires { request.scope; }) request.scope.namespace_name = {};
  if constexpr (requires { request.keys.scope; }) request.keys.scope.namespace_name = {};
  if constexpr (requires { request.preferred_numa_node; }) request.preferred_numa_node %= 3;
  const auto make_valid = [&](const auto& items, auto& key, auto& parent, std::uint64_t& size) {
    if (!check_key(key).ok()) key = kKeys[items.size() % kKeys.size()];
    if (items.empty() || !check_key(parent).ok()) parent = {};
    size = 1 + (size % (100 * kKiB));
  };
  if constexpr (std::is_same_v<Request, wire::Reserve>) {
    const bool named = request.scope.kind == KeyKind::kNamed;
    request.replicas = 1;
    request.overwrite = request.overwrite && named;
    for (wire::Reserve::Item& item : request.items) {
      make_valid(request.items, item.key, item.parent, item.size);
      if (named) item.parent = {};
    }
  } else if constexpr (requires { request.blocks; }) {
    constexpr std::string_view kTwoKeys = "the first block.the other block.";
    request.blocks = {{}, kTwoKeys};
    if constexpr (requires { request.hints; })
      request.hints.packed.resize(2 * sizeof(wire::BlockLocation));
  } else if constexpr (std::is_same_v<Request, wire::PullBlocks>) {
    request.namespace_name = {};
    request.nodes.resize(1);
    for (wire::PullBlocks::Item& item : request.items) {
      make_valid(request.items, item.key, item.parent, item.size);
      item.node = 0;
    }
  } else if constexpr (std::is_same_v<Request, cluster::PullReplicas>) {
    const bool named = request.scope.kind == KeyKind::kNamed;
    for (cluster::ObjectDescriptor& descriptor : request.descriptors) {
      make_valid(request.descriptors, descriptor.key, descriptor.parent, descriptor.meta.size);
      if (named) descriptor.parent = {};
      descriptor.meta = {descriptor.meta.size, named ? descriptor.meta.version | 1U : 0};
    }
  }
}

// A client that sends any requests, in any order.
class Session {
 public:
  explicit Session(const TestNode& test_node)
      : stream_(must(wire::connect_to(test_node.node.address()))) {
    stream_.queue(1, wire::Hello{});
  }

  void step(Choices& choices) {
    // Most requests need stored objects, so Reserve and Commit are chosen more often.
    const unsigned kind = choices.below(ClientRequests::kCount + 12);
    ClientRequests::visit(kind < ClientRequests::kCount ? kind : kind % 2, [&](auto request) {
      const std::uint64_t id = choices.below(16);
      MessageGenerator{choices}(request);
      if (!choices.one_in(8)) {
        make_plausible(request);
        if constexpr (requires { request.reservation; }) request.reservation = last_reserve_;
        if constexpr (requires { request.lease; }) request.lease = last_lease_;
      }
      if constexpr (requires { request.budget_ms; }) request.budget_ms = 20;
      if constexpr (std::is_same_v<decltype(request), wire::Reserve>) {
        last_reserve_ = id;
        namespaces.emplace(request.scope.namespace_name);
      }
      stream_.queue(id, request);
    });
    if (choices.one_in(8)) catch_up();
  }

  // Reads replies until the node has processed every request that was sent.
  void catch_up() {
    constexpr std::uint64_t kLastId = 100;
    stream_.queue(kLastId, wire::GetStats{});
    while (true) {
      while (const std::optional<wire::Frame> frame = stream_.next_frame()) {
        check(Replies::recognise(frame->type, frame->body), "the node's answer is well formed");
        if (frame->id == kLastId) return;
        if (frame->type != wire::Outcomes::kType) continue;
        const LeaseId lease = wire::decode<wire::Outcomes>(frame->body).value().lease;
        if (lease != LeaseId::kNone) last_lease_ = lease;
      }
      stream_.flush();
      pollfd socket{stream_.socket().get(), POLLIN, 0};
      ::poll(&socket, 1, 1);
      check(stream_.receive(), "the node keeps the session");
    }
  }

  std::set<std::string> namespaces{""};

 private:
  wire::Stream stream_;
  std::uint64_t last_reserve_ = 0;
  LeaseId last_lease_ = LeaseId::kNone;
};

void put_some(const TestNode& test_node, bool has_disk) {
  for (const KeyKind kind : {KeyKind::kNamed, KeyKind::kBlock}) {
    const Client client = test_node.client.with_kind(kind);
    test::put(client, kKeys[0], "small");
    test::put(client, kKeys[1], std::string(20'000, 'v'));
    if (has_disk) must(client.demote(std::span(kKeys).first(2)));
  }
}

void check_stats_reach_zero(const TestNode& test_node, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    check(test::eventually([&] { return test_node.stat(name) == 0; }),
          fmt::format("{} ends at 0", name));
  }
}

void run_session(std::string_view input) {
  Choices choices(input);
  const test::TemporaryFolder folder;
  NodeOptions options = small_node();
  if (choices.one_in(2)) options.disks = {small_disk(folder)};
  if (choices.one_in(4)) options.lookup_lease = 1s;
  const test::FakeNuma two_nodes({{0, kGiB}, {1, kGiB}});
  if (choices.one_in(4)) {
    // A segment starts at a huge page, so the second is the small one.
    options.memory_bytes += kHugePageBytes;
    options.numa_system = &two_nodes;
  }
  const TestNode test_node(options);
  put_some(test_node, !options.disks.empty());
  std::set<std::string> namespaces;
  for (std::size_t steps = 0; steps < kMaxSteps && !choices.rest().empty();) {
    Session session(test_node);
    do {
      session.step(choices);
    } while (++steps < kMaxSteps && !choices.rest().empty() && !choices.one_in(64));
    session.catch_up();
    namespaces.merge(session.namespaces);
  }
  namespaces.emplace();
  for (const std::string& namespace_name : namespaces) {
    if (const Result<Client> client = test_node.client.in_namespace(namespace_name); client.ok())
      must(client->invalidate());
  }
  check_stats_reach_zero(
      test_node, {"leases", "leased_keys", "waiting_calls", "waiting_subscribers", "objects",
                  "memory_used_bytes", "hard_pinned_objects", "soft_pinned_objects",
                  "soft_pinned_bytes", "disk_objects"});
  check(test::put(test_node.client, "key", std::string(options.memory_bytes, 'v')),
        "all memory is free");
}

void call_as_peer(Choices& choices, transport::ConnectionPool& connections,
                  const membership::Snapshot& snapshot) {
  const membership::Member& member = snapshot.members.at(0);
  PeerRequests::visit(choices.below(PeerRequests::kCount), [&](auto request) {
    MessageGenerator{choices}(request);
    if (!choices.one_in(8)) make_plausible(request);
    constexpr bool kHasEnvelope = requires { request.envelope; };
    if constexpr (kHasEnvelope) {
      request.envelope.to = member.incarnation;
      if (!choices.one_in(16)) request.envelope.from = member.incarnation;
      if (!choices.one_in(16))
        request.envelope.view_fingerprint = cluster::fingerprint_of(snapshot);
    }
    std::ignore = connections.with_connection(
        member.address, {.idle_timeout = 100ms}, [&](transport::Connection& connection) -> Status {
          TIFFIN_TRY(connection.send(request));
          TIFFIN_LET(message, connection.receive());
          check(Replies::recognise(message.type, message.body), "the node's answer is well formed");
          const bool more_follows = !kHasEnvelope || message.type == wire::Progress::kType;
          return more_follows ? connection.mark_broken(invalid("the rest is not read")) : Status();
        });
  });
}

// A member trusts its peers, so they can make it store wrong data. It must still respond.
void run_member(std::string_view input) {
  static const test::Etcd etcd;
  static unsigned clusters = 0;
  NodeOptions options = small_node();
  options.network = {
      .etcd = {{etcd.url()}}, .cluster = std::to_string(++clusters), .liveness = 60s};
  const TestNode test_node(options);
  put_some(test_node, false);
  const membership::Snapshot snapshot = must(
      must(membership::make_etcd_membership_store(options.network.etcd, options.network.cluster))
          ->read());
  {
    Choices choices(input);
    Session session(test_node);
    transport::ConnectionPool connections({});
    for (std::size_t steps = 0; steps < kMaxSteps && !choices.rest().empty(); ++steps) {
      choices.one_in(2) ? call_as_peer(choices, connections, snapshot) : session.step(choices);
    }
    session.catch_up();
  }
  check_stats_reach_zero(test_node, {"waiting_calls", "reserved_bytes"});
}

// A drive whose records have valid checksums, but may overlap, repeat or lie beyond its size.
class Drive {
 public:
  explicit Drive(Choices& choices) {
    records_.resize(disk::kPageBytes);
    add_namespace(1, "");
    for (std::size_t steps = 0; steps < kMaxSteps && !choices.rest().empty(); ++steps) {
      if (choices.one_in(8)) {
        const std::uint64_t version = choices.number();
        add_namespace(version, choices.one_in(4) ? "" : kKeys[0]);
      } else if (choices.one_in(64)) {
        records_.resize(std::max(records_.size(), choices.byte() * disk::kPageBytes));
      } else {
        add_object(choices);
      }
    }
  }

  void write(const std::string& folder) const {
    std::ofstream(fmt::format("{}/{}", folder, disk::kRecordsName)) << records_;
    std::ofstream(fmt::format("{}/{}", folder, disk::kPayloadsName)) << payloads();
  }

  void check_values(const TestNode& test_node) const {
    for (const std::string_view namespace_name : {std::string_view(), kKeys[0]}) {
      for (const KeyKind kind : {KeyKind::kNamed, KeyKind::kBlock}) {
        const Client client = must(test_node.client.in_namespace(namespace_name)).with_kind(kind);
        for (const ObjectInfo& object : must(client.list("", kMaxSteps))) {
          const std::optional<std::string> value = test::get(client, object.key);
          check(!value || values_.contains({object.key, *value}), "a value is that of a record");
        }
      }
    }
  }

 private:
  static const std::string& payloads() {
    static const std::string bytes =
        disk::encode(disk::Header{}) + test::pattern(kMiB + (128 * kKiB) - sizeof(disk::Header), 0);
    return bytes;
  }

  void add_namespace(std::uint64_t version, std::string_view name) {
    records_ +=
        disk::encode({.type = disk::RecordType::kNamespace, .version = version}, {}, name, {});
  }

  void add_object(Choices& choices) {
    disk::RecordHead head{.epoch = 1};
    std::string_view key;
    std::string_view parent;
    MessageGenerator fill(choices);
    fill(head.kind, head.state.pin, head.state.times, head.version, key, parent);
    if (choices.one_in(4))
      fill(head.epoch, head.group, head.state.sealed, head.state.extra_replicas);
    if (head.kind == KeyKind::kNamed) parent = choices.one_in(4) ? "8 bytes!" : "";
    std::vector<disk::Piece> pieces(1 + choices.below(3));
    std::string value;
    for (disk::Piece& piece : pieces) {
      piece.offset = disk::kPageBytes * (choices.one_in(2) ? choices.byte() : choices.below(8));
      piece.bytes = disk::kPageBytes * (1 + choices.below(8));
      if (&piece == &pieces.back()) piece.bytes = choices.number() % (64 * kKiB);
      if (pieces.size() == 1 && piece.bytes <= disk::kMaxPackedBytes)
        piece.offset += choices.byte();
      value.append(payloads(), piece.offset, piece.bytes);
    }
    // These bytes do not decompress, so a value that is marked as compressed must be a miss.
    head.is_compressed = choices.one_in(16);
    head.size = (value.size() << head.is_compressed) & disk::kSizeMask;
    head.payload_checksum =
        disk::checksum(std::as_bytes(std::span(value))) + (choices.one_in(16) ? 1 : 0);
    records_ += disk::encode(head, pieces, key, parent);
    values_.emplace(key, std::move(value));
  }

  std::string records_ = disk::encode(disk::Header{});
  std::set<std::pair<std::string, std::string>> values_;
};

void run_restart(std::string_view input) {
  Choices choices(input);
  const Drive drive(choices);
  const test::TemporaryFolder folder;
  drive.write(folder.path());
  must(disk::check(folder.path(), {[](auto, auto) {}, [](auto) {}}));
  NodeOptions options = small_node();
  options.disks = {small_disk(folder)};
  if (const Result<Node> node = Node::start(options); !accepted(node)) {
    check(node.error().message.ends_with("None was lost"),
          "only hard pins keep a node from starting");
    return;
  }
  const TestNode test_node(options);
  drive.check_values(test_node);
  for (const std::string_view namespace_name : {std::string_view(), kKeys[0]}) {
    must(must(test_node.client.in_namespace(namespace_name)).invalidate());
  }
  check_stats_reach_zero(test_node,
                         {"objects", "memory_used_bytes", "disk_objects", "disk_used_bytes"});
}

}  // namespace

std::vector<Target> node_targets() {
  return {{"session", run_session, random_seeds, 150},
          {"member", run_member, random_seeds, 50},
          {"restart", run_restart, random_seeds, 80}};
}

}  // namespace tiffin::fuzz
