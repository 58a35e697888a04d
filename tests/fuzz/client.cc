// Fuzzes a real client with a fake node on loopback that sends arbitrary well-formed replies.
#include <poll.h>

#include "messages.h"
#include "protocol/transport/acceptor.h"
#include "protocol/transport/endpoint.h"
#include "support.h"

namespace tiffin::fuzz {
namespace {

constexpr std::size_t kBatch = 2;

class FakeNode {
 public:
  explicit FakeNode(std::string_view input) : choices_(input) {
    const transport::Endpoint any{"127.0.0.1", 0};
    Fd listener = test::must(transport::bind_to(test::must(transport::resolve(any))[0], any));
    address_ = transport::Endpoint{any.host, transport::address_of(listener).port()}.text();
    acceptor_ =
        std::make_unique<transport::Acceptor>(std::move(listener), transport::ConnectionOptions{});
    test::must(acceptor_->start(
        {[this](wire::Stream stream, const transport::Caller& /*caller*/) {
           serve_session(std::move(stream));
         },
         [this](transport::Connection& connection, const transport::Message& message) {
           return send_values(connection, message);
         }}));
  }

  const std::string& address() const { return address_; }

  template <class Choose>
  auto choose(Choose from) {
    const std::lock_guard lock(mutex_);
    return from(choices_);
  }

 private:
  // Most replies have as many items as were requested, because the client rejects all others.
  template <class Reply>
  Reply make() {
    return choose([&](Choices& choices) {
      Reply reply{};
      MessageGenerator fill(choices);
      fill(reply);
      const auto fit = [&](auto& items) {
        if (choices.one_in(16)) return;
        items.resize(kBatch);
        for (auto& item : items) fill(item);
      };
      if constexpr (requires { reply.items; }) fit(reply.items);
      if constexpr (requires { reply.outcomes; }) fit(reply.outcomes);
      if constexpr (std::is_same_v<Reply, wire::Events>) {
        // Each item is an encoded message of its own, which random bytes seldom are.
        for (std::string& item : reply.items) {
          if (choices.one_in(8)) continue;
          wire::EventRecord event;
          fill(event);
          item.clear();
          wire::Encoder{item}(event);
        }
      }
      if constexpr (std::is_same_v<Reply, wire::Locations>) {
        fit(reply.details);
        // The client connects to these addresses, so the input must never choose them.
        reply.nodes.assign(1 + reply.nodes.size(), address_);
        for (auto& item : reply.items) {
          if (!choices.one_in(8)) item.replicas = {0};
        }
      }
      return reply;
    });
  }

  void serve_session(wire::Stream stream) {
    for (pollfd socket{stream.socket().get(), POLLIN, 0};
         stream.flush() && ::poll(&socket, 1, -1) != 0 && stream.receive();) {
      while (const std::optional<wire::Frame> frame = stream.next_frame()) answer(stream, *frame);
    }
  }

  void answer(wire::Stream& stream, const wire::Frame& frame) {
    if (frame.type == wire::Hello::kType) stream.queue(frame.id, wire::Welcome{.capacity = kMiB});
    for (std::size_t kind = 0; kind < ClientRequests::kCount; ++kind) {
      ClientRequests::visit(kind, [&]<class Request>(const Request&) {
        if constexpr (requires { typename Request::Reply; }) {
          if (frame.type == Request::kType) stream.queue(frame.id, make<typename Request::Reply>());
        }
      });
    }
  }

  Status send_values(transport::Connection& connection, const transport::Message& message) {
    static const std::vector<std::byte> zeros(64 * kKiB);
    const auto read = wire::decode<transport::Read>(message.body);
    if (message.type != transport::Read::kType || !read) {
      TIFFIN_TRY(connection.send(wire::NumberReply{}));
      return connection.mark_broken(invalid("the payload is not read"));
    }
    auto chunk = make<transport::ReadChunk>();
    chunk.last = true;
    chunk.wants_ack = false;
    transport::Payload payload;
    for (std::uint32_t key_index = 0; transport::ReadChunk::Item& item : chunk.items) {
      if (item.item_index < 8) item.item_index = key_index++;
      if (item.item_index >= read->items.size()) continue;
      payload.add(std::span(zeros).first(
          std::min<std::uint64_t>(read->items[item.item_index].length(item.size), zeros.size())));
    }
    TIFFIN_TRY(connection.send(chunk));
    return connection.send_payload(payload);
  }

  std::mutex mutex_;  // Guards choices_.
  Choices choices_;
  std::string address_;
  std::unique_ptr<transport::Acceptor> acceptor_;
};

void read_all(const Client& client, Keys keys) {
  const Batch<std::optional<View>> views = client.view_many(keys);
  if (!views.ok()) return;
  for (const Result<std::optional<View>>& view : *views) {
    if (view.ok() && *view) check(view->value().bytes().back() == std::byte{0}, "it was sent");
  }
}

void make_call(const Client& client, unsigned number) {
  const Keys keys = std::span(kKeys).first(kBatch);
  std::vector<std::byte> bytes(1000);
  const tiffin::Target buffer{bytes.data(), bytes.size()};
  const std::array<GetItem, kBatch> reads{{{keys[0], {&buffer, 1}}, {keys[1], {&buffer, 1}}}};
  test::PutBatch puts;
  puts.add("a", "value").add("b", "value");
  const std::vector<std::function<void()>> calls{
      [&] { read_all(client, keys); },
      [&] { read_all(client.with_kind(KeyKind::kBlock), keys); },
      [&] { std::ignore = client.get_many_into(reads); },
      [&] { std::ignore = client.put_many(puts.items()); },
      [&] { std::ignore = client.reserve("a", 100); },
      [&] { std::ignore = client.size_many(keys); },
      [&] { std::ignore = client.locate_many(keys); },
      [&] { std::ignore = client.lease(keys, std::chrono::seconds(1)); },
      [&] { std::ignore = client.pin_many(keys, Pin::kSoft); },
      [&] { std::ignore = client.remove_many(keys); },
      [&] { std::ignore = client.prefetch(keys); },
      [&] { std::ignore = client.demote(keys); },
      [&] { std::ignore = client.list("", 10); },
      [&] { std::ignore = client.stats(); },
      [&] { std::ignore = client.nodes(); },
      [&] { std::ignore = client.drain(); },
      [&] { std::ignore = client.metrics(); },
      [&] { std::ignore = client.namespaces(); },
      [&] { std::ignore = client.events({}); },
  };
  calls[number % calls.size()]();
}

void run_client(std::string_view input) {
  constexpr unsigned kMaxCalls = 8;
  FakeNode node(input);
  const Result<Client> client = Client::connect(
      "tcp://" + node.address(), {.timeout = std::chrono::milliseconds(50), .insecure = true});
  const auto has_more = [](Choices& choices) { return !choices.rest().empty(); };
  for (unsigned calls = 0; client.ok() && calls < kMaxCalls && node.choose(has_more); ++calls)
    make_call(*client, node.choose([](Choices& choices) { return choices.byte(); }));
}

}  // namespace

std::vector<Target> client_targets() { return {{"client", run_client, random_seeds, 100}}; }

}  // namespace tiffin::fuzz

// A size in a reply may exceed the available memory. The client's allocation must then fail, as it
// would without the sanitizer.
// NOLINTNEXTLINE(readability-identifier-naming,bugprone-reserved-identifier)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=256";
}
