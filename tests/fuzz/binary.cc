// Fuzzes the decoders of frames, the handshake, disk records and tensor headers.
#include <sys/socket.h>

#include <cstring>

#include "apps/mooncake/tensor_header.h"
#include "messages.h"
#include "protocol/transport/handshake.h"
#include "protocol/transport/secret.h"
#include "storage/disk/format.h"
#include "util/kernels/compression.h"
#include "util/kernels/hash.h"
#include "util/sizes.h"

namespace tiffin::fuzz {
namespace {

constexpr std::size_t kHeadBytes = sizeof(wire::FrameHeader);
constexpr std::size_t kMessageTypeCount =
    ClientRequests::kCount + PeerRequests::kCount + Replies::kCount + HandshakeMessages::kCount;

template <class Visit>
void visit_message_type(std::size_t number, Visit visit) {
  ClientRequests::visit(number, visit);
  PeerRequests::visit(number -= ClientRequests::kCount, visit);
  Replies::visit(number -= PeerRequests::kCount, visit);
  HandshakeMessages::visit(number - Replies::kCount, visit);
}

template <class Message>
std::string body_of(const Message& message) {
  return wire::encode_frame(0, message).substr(kHeadBytes);
}

std::span<const std::byte> as_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

// Each seed is the index of a message type, followed by a body.
Seeds message_seeds() {
  Seeds seeds;
  const Seeds random = random_seeds();
  for (std::size_t kind = 0; kind < kMessageTypeCount; ++kind) {
    Choices choices(random[kind % random.size()]);
    visit_message_type(kind, [&](auto message) {
      MessageGenerator{choices}(message);
      seeds.push_back(static_cast<char>(kind) + body_of(message));
    });
  }
  return seeds;
}

// Decodes the body and encodes it again. Returns nothing if it does not decode.
std::optional<std::string> recode(std::size_t kind, std::string_view body) {
  std::optional<std::string> recoded;
  visit_message_type(kind, [&]<class Message>(const Message&) {
    if (const auto message = wire::decode<Message>(body)) recoded = body_of(*message);
  });
  return recoded;
}

void run_message(std::string_view input) {
  Choices choices(input);
  const unsigned kind = choices.below(kMessageTypeCount);
  const std::optional<std::string> body = recode(kind, choices.rest());
  if (!body) return;
  check(recode(kind, *body) == body, "a message survives a round trip");
  check(recode(kind, *body + "more") == body, "later fields are ignored");
  // Only a bool may change, from any nonzero value to 1.
  const auto [ours, theirs] = std::ranges::mismatch(
      *body, choices.rest(), [](char out, char in) { return out == in || (out == 1 && in != 0); });
  check(ours == body->end() || theirs == choices.rest().end(), "the fields are those sent");
}

std::array<Fd, 2> socket_pair() {
  std::array<int, 2> ends{};
  ForkLock lock;
  check(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "it connects");
  return {Fd(ends[0], lock), Fd(ends[1], lock)};
}

void send_all(const Fd& socket, std::string_view bytes) {
  check(::send(socket.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes), "it sends");
}

Seeds stream_seeds() {
  const std::string frames = wire::encode_frame(1, wire::Hello{}) +
                             wire::encode_frame(2, wire::Blocked{}) +
                             wire::encode_frame(3, wire::Wait{{}, "key"});
  return {'\x06' + frames, '\xff' + frames + std::string(kHeadBytes, '\xff') + frames};
}

// However the bytes are split in transit, the received frames are those that were sent.
void run_stream(std::string_view input) {
  Choices choices(input);
  const std::size_t step = 1 + choices.byte() + (input.size() / 32);
  std::string_view unread = choices.rest();
  auto [ours, theirs] = socket_pair();
  wire::Stream stream(std::move(theirs));
  wire::FrameHeader header{};
  while (!choices.rest().empty()) {
    send_all(ours, choices.bytes(step));
    check(stream.receive(), "the stream goes on");
    while (const std::optional<wire::Frame> frame = stream.next_frame()) {
      header = {static_cast<std::uint32_t>(frame->body.size()), frame->type, frame->id};
      const std::string again =
          std::string(reinterpret_cast<const char*>(&header), kHeadBytes).append(frame->body);
      check(unread.starts_with(again), "the frame was sent");
      unread.remove_prefix(again.size());
    }
  }
  if (unread.size() < kHeadBytes) return;
  std::memcpy(&header, unread.data(), kHeadBytes);
  check(header.body_bytes > unread.size() - kHeadBytes, "no whole frame is left");
  check(stream.oversized() == (header.body_bytes > wire::kMaxBodyBytes), "the limit holds");
}

Seeds handshake_seeds() {
  const std::string proof = wire::encode_frame(0, transport::Proof{std::string(32, 's')});
  const std::string hello = wire::encode_frame(0, transport::ClientHello{.nonce = "nonce"});
  const auto challenge = [](bool token) {
    return wire::encode_frame(0,
                              transport::Challenge{wire::kProtocolVersion, "nonce", token, token});
  };
  return {'\0' + hello, '\1' + hello + proof, '\2' + challenge(false),
          '\3' + challenge(true) + proof,
          '\2' + wire::encode_frame(0, wire::ErrorReply{Code::kUnavailable, "no"})};
}

// The input is everything that the peer sends, either to a node or to a client.
void run_handshake(std::string_view input) {
  Choices choices(input);
  const unsigned part = choices.byte();
  const bool has_token = (part & 1U) != 0;
  const transport::ConnectionOptions options{
      has_token ? *transport::secret_of("a token of some length") : "", has_token};
  transport::Keyring keyring;
  if (has_token) keyring.add(options.secret);
  auto [ours, theirs] = socket_pair();
  send_all(ours, choices.rest());
  ::shutdown(ours.get(), SHUT_WR);
  transport::Connection connection(std::move(theirs), "peer");
  const bool is_open = (part & 2U) != 0
                           ? accepted(transport::client_handshake(connection, options, false))
                           : accepted(transport::server_handshake(connection, options, keyring));
  check(!is_open || !has_token, "nobody gets in without the token");
}

Seeds record_seeds() {
  using disk::kPageBytes;
  const std::vector<disk::Piece> small{{kPageBytes + 100, 50}};
  const std::vector<disk::Piece> large{{kPageBytes, kPageBytes}, {8 * kPageBytes, 10}};
  const std::string key(300, 'k');
  return {
      '\1' + disk::encode(disk::Header{}),
      '\1' + disk::encode({.type = disk::RecordType::kNamespace, .version = 1}, {}, "space", {}),
      '\1' + disk::encode({.version = 2, .epoch = 1, .size = 50}, small, "key", "8 bytes!"),
      '\1' + disk::encode({.version = 2, .size = 5000, .is_compressed = 1}, small, "key", {}),
      '\1' + disk::encode({.kind = KeyKind::kBlock, .version = 3, .size = kPageBytes + 10}, large,
                          key, key),
  };
}

// Gives the record at the start of `cells` the checksums that docs/reference/formats.md describes.
void seal_record(std::string& cells) {
  disk::RecordHead head;
  std::memcpy(static_cast<void*>(&head), cells.data(), sizeof head);
  cells.replace(disk::kStateOffset, sizeof head.state, disk::encode(head.state, head.version));
  std::string joined = cells.substr(0, disk::kCellBytes);
  for (std::size_t i = disk::kCellBytes; i < cells.size(); i += disk::kCellBytes) {
    joined.append(cells, i + 1, disk::kCellBytes - 1);
  }
  const std::size_t size =
      sizeof head + (head.piece_count * sizeof(disk::Piece)) + head.key_bytes + head.parent_bytes;
  std::uint64_t first_word = 0;
  std::memcpy(&first_word, cells.data(), sizeof first_word);
  head.checksum = kernels::hash(as_bytes(joined.substr(0, size).substr(32)), first_word);
  std::memcpy(&cells[sizeof first_word], &head.checksum, sizeof head.checksum);
}

void run_record(std::string_view input) {
  Choices choices(input);
  const bool seals = choices.one_in(2);
  if (const auto header = disk::decode_header(as_bytes(choices.rest()))) {
    check(choices.rest().starts_with(disk::encode(*header)), "a header survives a round trip");
  }
  std::string given(choices.rest());
  given.resize(round_up(std::max<std::size_t>(given.size(), 1), disk::kCellBytes));
  if (seals) seal_record(given);
  std::string cells = given;
  const auto record = disk::Record::parse(std::as_writable_bytes(std::span(cells)));
  if (!record) return;
  const disk::RecordHead& head = record->head();
  const std::string again = disk::encode(head, record->pieces(), record->key(), record->parent());
  // Compares everything except the padding.
  const std::size_t used = again.find_last_not_of('\0') + 1;
  check(again.size() == record->stored_bytes() && given.starts_with(again.substr(0, used)),
        "a record survives a round trip");
  check(cells.substr(again.size()) == given.substr(again.size()), "the next cells are untouched");
  if (head.type != disk::RecordType::kObject) return;
  std::uint64_t total = 0;
  for (const disk::Piece& piece : record->pieces()) {
    check(piece.offset >= disk::kPageBytes && piece.offset + piece.bytes > piece.offset,
          "a piece lies behind the header");
    total += piece.bytes;
  }
  check(head.is_compressed != 0 ? total < head.size : total == head.size,
        "the pieces fit the size");
  check(check_key(record->key()).ok(), "the object could have been put");
  check(record->pieces().size() <= disk::kMaxPieces, "the pieces are within their limit");
}

// A fuzz input is the size of a value in 2 bytes, and then the value's compressed form.
Seeds compressed_seeds() {
  Seeds seeds;
  for (const unsigned element_bytes : {1U, 2U, 4U, 8U}) {
    std::string value((1100 * element_bytes) + 3, '\0');
    for (std::size_t at = 0; at < value.size(); ++at)
      value[at] = static_cast<char>(at % 509 == 1 ? 0 : 0x3e + (kernels::hash({}, at) % 2));
    std::string output(value.size(), '\0');
    output.resize(
        kernels::compress(as_bytes(value), element_bytes, std::as_writable_bytes(std::span(output)))
            .value_or(0));
    seeds.push_back(
        std::string{static_cast<char>(value.size() % 256), static_cast<char>(value.size() / 256)} +
        output);
  }
  return seeds;
}

void run_compressed(std::string_view input) {
  Choices choices(input);
  const std::size_t low = choices.byte();
  std::vector<std::byte> value(low + (std::size_t{256} * choices.byte()));
  if (!kernels::decompress(as_bytes(choices.rest()), value)) return;
  std::vector<std::byte> compressed(value.size());
  std::vector<std::byte> again(value.size());
  const auto size = kernels::compress(value, choices.byte(), compressed);
  check(!size || (kernels::decompress(std::span(compressed).first(*size), again) && again == value),
        "a value survives a round trip");
}

Seeds tensor_seeds() {
  const auto header = mooncake::TensorHeader::of(0, std::vector<std::int64_t>{2, 3});
  return {std::string(reinterpret_cast<const char*>(&header), sizeof header) +
          std::string(header.data_bytes, 'x')};
}

void run_tensor(std::string_view input) {
  using mooncake::TensorHeader;
  const auto header = TensorHeader::read(as_bytes(input));
  if (!header) return;
  auto bytes =
      static_cast<double>(mooncake::kTensorTypes.at(static_cast<std::size_t>(header->dtype)).bytes);
  for (const std::int64_t length : header->shape()) {
    check(length >= 0, "no axis is negative");
    bytes *= static_cast<double>(length);
  }
  check(bytes == static_cast<double>(input.size() - TensorHeader::kBytes),
        "the tensor fills its value");
}

}  // namespace

std::vector<Target> binary_targets() {
  return {{"message", run_message, message_seeds, 20'000},
          {"stream", run_stream, stream_seeds, 2000},
          {"handshake", run_handshake, handshake_seeds, 5000},
          {"record", run_record, record_seeds, 20'000},
          {"compressed", run_compressed, compressed_seeds, 5000},
          {"tensor", run_tensor, tensor_seeds, 20'000}};
}

}  // namespace tiffin::fuzz
