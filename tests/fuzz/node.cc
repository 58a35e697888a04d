// Fuzzes the code behind the decoders: a real node, started for each input, acts on well-formed
// requests and disk records.
#include <poll.h>

#include <fstream>
#include <set>

#include "cluster_rig.h"
#include "messages.h"
#include "pretend_numa.h"
#include "protocol/transport/links.h"
#include "protocol/wire/socket.h"
#include "server/cluster/view.h"
#include "storage/disk/check.h"
#include "storage/disk/format.h"

namespace tiffin::fuzz {
namespace {

using namespace std::chrono_literals;
using test::must;
using test::Rig;

constexpr std::size_t kMaxSteps = 128;

NodeOptions small_node() { return {.memory_bytes = 256 * kKiB, .max_objects = 64}; }

DiskOptions small_disk(const test::TemporaryFolder& folder) {
  return {.folder = folder.path(), .size_bytes = kMiB};
}

// Adjusts a request to pass the first validation, which few random ones would.
template <class Request>
void make_plausible(Request& request) {
  if constexpr (requires { request.scope; }) request.scope.space = {};
  if constexpr (requires { request.keys.scope; }) request.keys.scope.space = {};
  if constexpr (requires { request.preferred_numa_node; }) request.preferred_numa_node %= 3;
  const auto mend = [&](const auto& items, auto& key, auto& parent, std::uint64_t& size) {
    if (!check_key(key).ok()) key = kKeys[items.size() % kKeys.size()];
    if (items.empty() || !check_key(parent).ok()) parent = {};
    size = 1 + (size % (100 * kKiB));
  };
  if constexpr (std::is_same_v<Request, wire::Reserve>) {
    const bool named = request.scope.kind == KeyKind::kNamed;
    request.replicas = 1;
    request.overwrite = request.overwrite && named;
    for (wire::Reserve::Item& item : request.items) {
      mend(request.items, item.key, item.parent, item.size);
      if (named) item.parent = {};
    }
  } else if constexpr (std::is_same_v<Request, cluster::Pull>) {
    const bool named = request.scope.kind == KeyKind::kNamed;
    for (cluster::Cargo& cargo : request.cargo) {
      mend(request.cargo, cargo.key, cargo.parent, cargo.facts.size);
      if (named) cargo.parent = {};
      cargo.facts = {cargo.facts.size, named ? cargo.facts.version | 1U : 0};
    }
  }
}

// A client that sends any requests, in any order.
class Session {
 public:
  explicit Session(const Rig& rig) : stream_(must(wire::connect_to(rig.node.address()))) {
    stream_.queue(1, wire::Hello{});
  }

  void step(Choices& choices) {
    // Most requests need stored objects, so Reserve and Commit are chosen more often.
    const unsigned kind = choices.below(ClientRequests::kCount + 12);
    ClientRequests::visit(kind < ClientRequests::kCount ? kind : kind % 2, [&](auto request) {
      const std::uint64_t id = choices.below(16);
      Filler{choices}(request);
      if (!choices.one_in(8)) {
        make_plausible(request);
        if constexpr (requires { request.reservation; }) request.reservation = last_reserve_;
        if constexpr (requires { request.lease; }) request.lease = last_lease_;
      }
      if constexpr (requires { request.budget_ms; }) request.budget_ms = 20;
      if constexpr (std::is_same_v<decltype(request), wire::Reserve>) {
        last_reserve_ = id;
        spaces.emplace(request.scope.space);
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
        check(Answers::recognise(frame->type, frame->body), "the node's answer is well formed");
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

  std::set<std::string> spaces{""};

 private:
  wire::Stream stream_;
  std::uint64_t last_reserve_ = 0;
  LeaseId last_lease_ = LeaseId::kNone;
};

void put_some(const Rig& rig, bool has_disk) {
  for (const KeyKind kind : {KeyKind::kNamed, KeyKind::kBlock}) {
    const Client client = rig.client.with_kind(kind);
    test::put(client, kKeys[0], "small");
    test::put(client, kKeys[1], std::string(20'000, 'v'));
    if (has_disk) must(client.demote(std::span(kKeys).first(2)));
  }
}

void check_that_all_ends(const Rig& rig, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    check(test::eventually([&] { return rig.stat(name) == 0; }), fmt::format("{} ends at 0", name));
  }
}

void run_session(std::string_view input) {
  Choices choices(input);
  const test::TemporaryFolder folder;
  NodeOptions options = small_node();
  if (choices.one_in(2)) options.disks = {small_disk(folder)};
  if (choices.one_in(4)) options.lookup_lease = 1s;
  const test::PretendNuma two_nodes({{0, kGiB}, {1, kGiB}});
  if (choices.one_in(4)) {
    // A segment starts at a huge page, so the second is the small one.
    options.memory_bytes += kHugePageBytes;
    options.numa_system = &two_nodes;
  }
  const Rig rig(options);
  put_some(rig, !options.disks.empty());
  std::set<std::string> spaces;
  for (std::size_t steps = 0; steps < kMaxSteps && !choices.rest().empty();) {
    Session session(rig);
    do {
      session.step(choices);
    } while (++steps < kMaxSteps && !choices.rest().empty() && !choices.one_in(64));
    session.catch_up();
    spaces.merge(session.spaces);
  }
  spaces.emplace();
  for (const std::string& space : spaces) {
    if (const Result<Client> client = rig.client.in_namespace(space); client.ok())
      must(client->invalidate());
  }
  check_that_all_ends(
      rig, {"leases", "leased_keys", "waiting_calls", "waiting_subscribers", "objects",
            "memory_used_bytes", "hard_pinned_objects", "soft_pinned_objects", "disk_objects"});
  check(test::put(rig.client, "key", std::string(options.memory_bytes, 'v')), "all memory is free");
}

void ask_as_peer(Choices& choices, net::Links& links, const roster::Snapshot& roster) {
  const roster::Member& member = roster.members.at(0);
  PeerRequests::visit(choices.below(PeerRequests::kCount), [&](auto request) {
    Filler{choices}(request);
    if (!choices.one_in(8)) make_plausible(request);
    constexpr bool kHasEnvelope = requires { request.envelope; };
    if constexpr (kHasEnvelope) {
      request.envelope.to = member.incarnation;
      if (!choices.one_in(16)) request.envelope.from = member.incarnation;
      if (!choices.one_in(16)) request.envelope.view = cluster::fingerprint_of(roster);
    }
    std::ignore = links.with(member.address, {.silence = 100ms}, [&](net::Link& link) -> Status {
      TIFFIN_TRY(link.send(request));
      TIFFIN_LET(letter, link.receive());
      check(Answers::recognise(letter.type, letter.body), "the node's answer is well formed");
      const bool more_follows = !kHasEnvelope || letter.type == wire::Progress::kType;
      return more_follows ? link.fail_for_good(invalid("the rest is not read")) : Status();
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
  const Rig rig(options);
  put_some(rig, false);
  const roster::Snapshot roster =
      must(must(roster::make_etcd_roster(options.network.etcd, options.network.cluster))->read());
  {
    Choices choices(input);
    Session session(rig);
    net::Links links({});
    for (std::size_t steps = 0; steps < kMaxSteps && !choices.rest().empty(); ++steps) {
      choices.one_in(2) ? ask_as_peer(choices, links, roster) : session.step(choices);
    }
    session.catch_up();
  }
  check_that_all_ends(rig, {"waiting_calls", "reserved_bytes"});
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

  void check_values(const Rig& rig) const {
    for (const std::string_view space : {std::string_view(), kKeys[0]}) {
      for (const KeyKind kind : {KeyKind::kNamed, KeyKind::kBlock}) {
        const Client client = must(rig.client.in_namespace(space)).with_kind(kind);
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
    Filler fill(choices);
    fill(head.kind, head.state.pin, head.state.soft_until_ms, head.version, key, parent);
    if (choices.one_in(4)) fill(head.epoch, head.group, head.state.sealed, head.state.extra_copies);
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
    head.size = value.size();
    head.payload_sum =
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
  const Rig rig(options);
  drive.check_values(rig);
  for (const std::string_view space : {std::string_view(), kKeys[0]}) {
    must(must(rig.client.in_namespace(space)).invalidate());
  }
  check_that_all_ends(rig, {"objects", "memory_used_bytes", "disk_objects", "disk_used_bytes"});
}

}  // namespace

std::vector<Target> node_targets() {
  return {{"session", run_session, noise, 150},
          {"member", run_member, noise, 50},
          {"restart", run_restart, noise, 80}};
}

}  // namespace tiffin::fuzz
