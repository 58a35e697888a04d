// Fuzzes the decoders of HTTP requests, and of the responses of the inference engine and etcd.
// Every server here belongs to this process and listens on loopback.
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "apps/http/server.h"
#include "apps/rag/catalog.h"
#include "apps/rag/engine_client.h"
#include "apps/rag/reports.h"
#include "apps/rag/requests.h"
#include "fuzz.h"
#include "protocol/transport/endpoint.h"
#include "server/membership/membership_store.h"
#include "support.h"
#include "util/log.h"

namespace tiffin::fuzz {
namespace {

using namespace std::chrono_literals;
using test::must;

std::unique_ptr<http::Server> serve(std::vector<http::Route> routes) {
  std::unique_ptr<http::Server> server = must(http::Server::bind({.listen = "127.0.0.1:0"}));
  must(server->start(std::move(routes)));
  return server;
}

Seeds http_seeds() {
  const auto post = [](std::string_view headers, std::string_view body) {
    return fmt::format("POST /documents HTTP/1.1\r\nHost: localhost\r\n{}\r\n\r\n{}", headers,
                       body);
  };
  const std::string form =
      "--b\r\nContent-Disposition: form-data; name=\"title\"\r\n\r\nA title\r\n"
      "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.txt\"\r\n"
      "Content-Type: text/plain; charset=\"latin1\"\r\n\r\nSome text\r\n--b--\r\n";
  const std::string chunks = fmt::format("{:x}\r\n{}\r\n0\r\n\r\n", form.size(), form);
  const std::string type = "Content-Type: multipart/form-data; boundary=b\r\n";
  return {post("Expect: 100-continue\r\nContent-Length: 13", R"({"text": "a"})"),
          post(type + "Transfer-Encoding: chunked", chunks),
          post(fmt::format("{}Content-Length: {}", type, form.size()), form),
          "GET /documents/a%20b?limit=5&offset=1 HTTP/1.0\r\nOrigin: http://localhost\r\n\r\n"};
}

http::Outcome<http::Response> upload_and_list(const http::Request& request) {
  accepted(rag::read_list_range(request));
  TIFFIN_LET(upload, rag::read_upload(request));
  return http::json_response({{"title", upload.title}});
}

// The input is everything that an HTTP client sends.
void run_http(std::string_view input) {
  static const auto server =
      serve({{"POST", "/documents", upload_and_list}, {"GET", "/documents/{id}", upload_and_list}});
  static const transport::IpAddress address = must(transport::resolve(
      must(transport::Endpoint::parse(server->url().substr(sizeof "http:/")))))[0];
  const Fd socket = must(Fd::open("connect", [] { return ::socket(AF_INET, SOCK_STREAM, 0); }));
  check(::connect(socket.get(), address.get(), address.length) == 0, "the server still accepts");
  ::send(socket.get(), input.data(), input.size(), MSG_NOSIGNAL);
  ::shutdown(socket.get(), SHUT_WR);
  std::string answers;
  std::array<char, 4096> piece{};
  for (ssize_t count = 0; (count = ::read(socket.get(), piece.data(), piece.size())) > 0;)
    answers.append(piece.data(), static_cast<std::size_t>(count));
  check(answers.find(R"({"error":{"code":500)") == std::string::npos, "no exception is thrown");
}

// An HTTP server that answers every request with the response that was last set.
class CannedServer {
 public:
  CannedServer() {
    const auto answer = [this](const http::Request&) -> http::Outcome<http::Response> {
      const std::lock_guard lock(mutex_);
      return response_;
    };
    server_ = serve({{"GET", "/{id}", answer}, {"POST", "/{id}", answer}});
  }

  const std::string& url() const { return server_->url(); }

  void set_response(std::string body, http::StatusCode status = http::kOk) {
    const std::lock_guard lock(mutex_);
    response_ = {status, "application/json", std::move(body)};
  }

 private:
  std::mutex mutex_;
  http::Response response_;
  std::unique_ptr<http::Server> server_;
};

Seeds engine_seeds() {
  return {R"({"data": [{"id": "model", "root": "path", "max_model_len": 99}]})",
          R"({"tokens": [1, 2], "token_strs": ["a", "b"], "max_model_len": 99})",
          R"({"choices":[{"text":"a","finish_reason":"stop"}],"usage":{"completion_tokens":1}})",
          R"({"error": {"code": 400, "message": "no"}})",
          "{}\r\n: comment\n\ndata:{\"choices\": []}\r\n"};
}

void run_engine(std::string_view input) {
  static CannedServer canned;
  const rag::EngineClient engine(must(http::Upstream::create("it", canned.url(), "", false)), "",
                                 30s);
  const std::string text = with_deep_nesting(input);
  canned.set_response(text, input.size() % 4 == 0 ? http::kBadRequest : http::kOk);
  accepted(engine.model_card({}));
  if (const auto tokenized = engine.tokenize(http::Json::object(), {}); accepted(tokenized)) {
    check(tokenized->token_strings.empty() ||
              tokenized->token_strings.size() == tokenized->tokens.size(),
          "each token has its spelling");
  }
  canned.set_response(fmt::format("data: {}\n\ndata: [DONE]\n\n", text));
  const auto completion = engine.complete(http::Json::object(), {});
  for (bool has_more = accepted(completion); has_more;) {
    const auto piece = (*completion)->next();
    has_more = accepted(piece) && *piece;
  }
}

std::string in_base64(std::string_view bytes) {
  std::vector<unsigned char> text((2 * bytes.size()) + 5);
  const int size =
      ::EVP_EncodeBlock(text.data(), reinterpret_cast<const unsigned char*>(bytes.data()),
                        static_cast<int>(bytes.size()));
  return {text.begin(), text.begin() + size};
}

Seeds etcd_seeds() {
  return {R"({"header": {"revision": "5"}, "ID": "7", "succeeded": true, "kvs": [{"key": "YQ=="}],
              "result": {"TTL": "3", "header": {"revision": "5"}}})",
          R"({"header": {}, "kvs": [[[]]]})",
          R"({"incarnation": 1, "address": "a:1", "host": "h", "release": "1", "socket": "s",
              "memory_bytes": 5, "label": "l"})",
          R"({"run": 1, "incarnation": 1, "stale_names": true, "void_names": false,
              "void_all": false, "void_spaces": ["YQ=="]})"};
}

// The input is used as etcd's whole response, then as a member's value and as a node record.
void run_etcd(std::string_view input) {
  static CannedServer canned;
  static const auto membership_store =
      must(membership::make_etcd_membership_store({{canned.url()}}, "c"));
  const std::string text = with_deep_nesting(input);
  canned.set_response(text);
  accepted(membership_store->read());
  accepted(membership_store->renew(30s));
  accepted(membership_store->register_member({}, {}, 30s));
  for (const char* key : {"/tiffin/c/members/a", "/tiffin/c/notes/a"}) {
    canned.set_response(
        fmt::format(R"({{"header": {{}}, "kvs": [{{"key": "{}", "value": "{}"}}]}})",
                    in_base64(key), in_base64(text)));
    accepted(membership_store->read());
  }
}

Seeds stored_seeds() {
  const std::string document =
      R"({"format": 1, "title": "A", "digest": "00", "bytes": 4, "created_us": 9})";
  return {document, document + "\ntext",
          R"({"mode": "exact", "fallback": null, "reused_tokens": 5, "document_tokens": [5],
              "namespace": "n", "keys": ["k"], "preamble_keys": []})"};
}

// The service keeps its documents in the store, and the connector its reports. Any client can
// overwrite both.
void run_stored(std::string_view input) {
  static const test::TestNode test_node;
  if (input.empty()) return;
  const std::string text = with_deep_nesting(input);
  test::put(test_node.client, "document/a", text, {.overwrite = true});
  rag::DocumentCatalog catalog(test_node.client);
  const LogSink sink(LogLevel::kDebug,
                     [](LogLevel /*level*/, std::string_view message) { check_message(message); });
  must(catalog.load());
  for (const rag::Document& document : catalog.oldest_first())
    check(catalog.read_text(document).ok(), "a document that is listed can be read");
  test::put(must(test_node.client.in_namespace("tiffin-reports")), "a", text);
  check(rag::receive_report(test_node.client, "a", 30s, {}).ok(), "any report gives an answer");
}

}  // namespace

std::vector<Target> served_targets() {
  return {{"http", run_http, http_seeds, 500},
          {"engine", run_engine, engine_seeds, 150, mutate_like<engine_seeds>},
          {"etcd", run_etcd, etcd_seeds, 200, mutate_like<etcd_seeds>},
          {"stored", run_stored, stored_seeds, 500, mutate_like<stored_seeds>}};
}

}  // namespace tiffin::fuzz
