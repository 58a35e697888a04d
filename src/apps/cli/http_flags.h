// The flags of `tiffin serve` that concern its HTTP port and the document service.
#pragma once

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <CLI/App.hpp>

#include "apps/http/server.h"
#include "apps/rag/service.h"
#include "protocol/transport/endpoint.h"
#include "protocol/transport/secret.h"
#include "tiffin/node.h"
#include "util/log.h"
#include "util/paths.h"
#include "util/sizes.h"

namespace tiffin::cli {

inline std::string refuse_empty(const std::string& given) {
  return given.empty() ? "it is empty; give a value, or leave it out" : "";
}

class HttpFlags {
 public:
  void add_to(CLI::App& command) {
    CLI::Option_group& group = *command.add_option_group("Document service");
    CLI::Option* const http =
        group.add_option("--http", server_.listen, "Where the service and its page listen")
            ->type_name("HOST:PORT")
            ->check(refuse_empty);
    const auto text = [&](const char* name, auto& value, const char* type, const char* help) {
      return group.add_option(name, value, help)->type_name(type)->check(refuse_empty)->needs(http);
    };
    text("--http-token-file", token_file_, "FILE",
         "Has its bearer token (default: one made for this user)");
    text("--http-cert", server_.cert_file, "FILE", "Serve HTTPS with this certificate");
    text("--http-key", server_.key_file, "FILE", "Its key");
    group.add_flag("--http-plaintext", server_.allows_plaintext, "Allow no TLS beyond loopback")
        ->needs(http);
    group.add_flag("--http-no-token", has_no_token_, "Let in whoever reaches the port")
        ->needs(http);
    CLI::Option* const engine =
        text("--engine", service_.engine.url, "URL", "An engine that runs Tiffin's connector");
    text("--engine-key-file", key_file_, "FILE", "Has the engine's API key")->needs(engine);
    text("--engine-ca", service_.engine.ca_file, "FILE", "Who signed the engine's certificate")
        ->needs(engine);
    group
        .add_flag("--engine-plaintext", service_.engine.allows_plaintext,
                  "Allow an http:// engine beyond loopback")
        ->needs(engine);
    text("--engine-model", service_.engine.model, "NAME",
         "Which of its models (default: the first)")
        ->needs(engine);
    text("--engine-timeout", timeout_seconds_, "SECONDS", "How long it may be silent")
        ->capture_default_str();
    text("--documents", service_.records_namespace, "NAMESPACE", "Where the documents are kept")
        ->capture_default_str();
    group.add_option("--system-prompt", service_.system_prompt, "What precedes all documents")
        ->needs(http)
        ->capture_default_str();
  }

  // A node that takes documents must have a disk to keep them on.
  Status add_default_disk(NodeOptions& options) const {
    constexpr std::uint64_t kDefaultDiskBytes = 2 * kGiB;
    if (service_.engine.url.empty() || !options.disks.empty()) return {};
    TIFFIN_LET(folder, data_folder());
    options.disks.push_back({.folder = folder + "/documents", .size_bytes = kDefaultDiskBytes});
    log_info("documents are kept in '{}'; give --disk for another folder",
             printable(options.disks[0].folder));
    return {};
  }

  // Null without --http.
  Result<std::unique_ptr<http::Server>> bind(const NetworkOptions& network) const {
    if (server_.listen.empty()) return nullptr;
    http::ServerOptions options = server_;
    TIFFIN_LET(token, read_token(network));
    options.token = token;
    // Whoever names a token means it for all callers, perhaps because of a proxy.
    options.admits_own_user = token_file_.empty();
    options.allows_plaintext |= network.insecure;
    return http::Server::bind(options);
  }

  Status start(http::Server& server, const Node& node, const NodeOptions& node_options) const {
    service::ServiceOptions options = service_;
    TIFFIN_LET(key, key_file_.empty() ? std::string() : net::read_token_file(key_file_));
    options.engine.key = key;
    options.engine.timeout = std::chrono::seconds(timeout_seconds_);
    options.engine.allows_plaintext |= node_options.network.insecure;
    options.has_disk = !node_options.disks.empty();
    TIFFIN_LET(store, Client::connect(node.address()));
    TIFFIN_LET(routes, service::open_service(store, options));
    return server.start(std::move(routes));
  }

  // For standard output. A browser sends a URL's fragment to no server, not even as a Referer. A
  // file or systemd's socket is a log, which others may read, so it gets no token.
  std::string page_address(const http::Server& server) const {
    struct stat output{};
    const bool is_read_at_once = ::fstat(STDOUT_FILENO, &output) == 0 &&
                                 (S_ISCHR(output.st_mode) || S_ISFIFO(output.st_mode));
    const bool shows_token = is_read_at_once && token_file_.empty() && !server.token().empty();
    return server.url() + (shows_token ? "/#token=" + server.token() : "/");
  }

 private:
  // Empty if the operator wants none.
  Result<std::string> read_token(const NetworkOptions& network) const {
    if (has_no_token_) {
      if (token_file_.empty()) return std::string();
      return invalid("give --http-token-file or --http-no-token, not both");
    }
    if (network.insecure && network.token.empty() && token_file_.empty()) {
      TIFFIN_LET(endpoint, net::Endpoint::parse(server_.listen));
      TIFFIN_LET(addresses, net::resolve(endpoint));
      if (!addresses[0].is_loopback()) return std::string();
    }
    TIFFIN_LET(token, token_file_.empty() ? read_own_token() : net::read_token_file(token_file_));
    if (token != network.token) return token;
    return invalid(
        "the HTTP token is also the cluster's, so a browser or Prometheus would hold the key to "
        "all data; give --http-token-file a token of its own");
  }

  // A node with no writable home still serves, under a token that lasts for this run. A token file
  // that exists and is unfit stays an error.
  static Result<std::string> read_own_token() {
    const Result<std::string> path = net::default_token_path("http");
    Result<std::string> token = path.ok() ? net::read_or_create_token(*path) : path;
    if (token.ok() || (path.ok() && ::access(path->c_str(), F_OK) == 0)) return token;
    fmt::print(stderr, "tiffin: the HTTP token lasts only for this run: {}\n",
               token.error().message);
    TIFFIN_LET(random, net::make_nonce());
    return fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(random)), ""));
  }

  http::ServerOptions server_;
  service::ServiceOptions service_;
  std::string token_file_;
  bool has_no_token_ = false;
  std::string key_file_;
  unsigned timeout_seconds_ = static_cast<unsigned>(service_.engine.timeout.count());
};

}  // namespace tiffin::cli
