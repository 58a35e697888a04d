// Tests that a client rejects impossible value sizes from a node on the network.
#include <poll.h>

#include "protocol/transport/acceptor.h"
#include "protocol/transport/endpoint.h"
#include "support.h"

namespace tiffin::test {
namespace {

// Reports every key as present, with one size in its locations and another in its read chunks.
class OversizedValueNode {
 public:
  OversizedValueNode(std::uint64_t found, std::uint64_t sent) : found_(found), sent_(sent) {
    const transport::Endpoint any{"127.0.0.1", 0};
    Fd listener = must(transport::bind_to(must(transport::resolve(any))[0], any));
    address_ = transport::Endpoint{any.host, transport::address_of(listener).port()}.text();
    acceptor_ =
        std::make_unique<transport::Acceptor>(std::move(listener), transport::ConnectionOptions{});
    must(acceptor_->start(
        {[this](wire::Stream stream, const transport::Caller& /*caller*/) {
           serve_session(std::move(stream));
         },
         [this](transport::Connection& connection, const transport::Message& /*read*/) -> Status {
           TIFFIN_TRY(connection.send(transport::ReadChunk{{{0, sent_}}, true}));
           return connection.send_payload({});
         }}));
  }

  const std::string& address() const { return address_; }

 private:
  void serve_session(wire::Stream stream) const {
    wire::Locations answer;
    answer.nodes = {address_};
    answer.items.emplace_back().replicas = {0};
    answer.items[0].size = found_;
    for (pollfd socket{stream.socket().get(), POLLIN, 0};
         stream.flush() && ::poll(&socket, 1, -1) != 0 && stream.receive();) {
      while (const std::optional<wire::Frame> frame = stream.next_frame()) {
        if (frame->type == wire::Hello::kType)
          stream.queue(frame->id, wire::Welcome{.capacity = kMiB});
        if (frame->type == wire::Find::kType) stream.queue(frame->id, answer);
      }
    }
  }

  std::uint64_t found_;
  std::uint64_t sent_;
  std::string address_;
  std::unique_ptr<transport::Acceptor> acceptor_;
};

TEST(ClaimedSizes, ASizeThatWouldOverflowIsAnError) {
  constexpr std::uint64_t kWraps = UINT64_MAX - 1;
  for (const std::uint64_t found : {kWraps, std::uint64_t{100}}) {
    const OversizedValueNode node(found, kWraps);
    const Client client = must(Client::connect(
        "tcp://" + node.address(), {.timeout = std::chrono::seconds(1), .insecure = true}));
    const std::array<std::string_view, 1> keys{"key"};
    const Batch<std::optional<View>> views = client.view_many(keys);
    ASSERT_FALSE(views.ok());
    EXPECT_EQ(views.error().code, Code::kUnavailable) << views.error().message;
  }
}

}  // namespace
}  // namespace tiffin::test
