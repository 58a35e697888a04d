// The flags of `tiffin serve` that concern its HTTP port and the document service.
#pragma once

#include <CLI/App.hpp>

#include "http/server.h"
#include "net/secret.h"
#include "service/service.h"
#include "tiffin/node.h"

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
    text("--http-token-file", token_file_, "FILE", "Has its bearer token (default: --token-file)");
    text("--http-cert", server_.cert_file, "FILE", "Serve HTTPS with this certificate");
    text("--http-key", server_.key_file, "FILE", "Its key");
    CLI::Option* const engine =
        text("--engine", service_.engine.url, "URL", "An engine that runs Tiffin's connector");
    text("--engine-key-file", key_file_, "FILE", "Has the engine's API key")->needs(engine);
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

  // Null without --http.
  Result<std::unique_ptr<http::Server>> bind(const NetworkOptions& network) const {
    if (server_.listen.empty()) return nullptr;
    http::ServerOptions options = server_;
    TIFFIN_LET(token, token_file_.empty() ? network.token : net::read_token_file(token_file_));
    options.token = token;
    options.insecure = network.insecure;
    return http::Server::bind(options);
  }

  Status start(http::Server& server, const Node& node, const NodeOptions& node_options) const {
    service::ServiceOptions options = service_;
    TIFFIN_LET(key, key_file_.empty() ? std::string() : net::read_token_file(key_file_));
    options.engine.key = key;
    options.engine.timeout = std::chrono::seconds(timeout_seconds_);
    options.engine.insecure = node_options.network.insecure;
    options.has_disk = !node_options.disks.empty();
    options.log = node_options.log;
    TIFFIN_LET(store, Client::connect(node.address()));
    TIFFIN_LET(routes, service::open_service(store, options));
    if (!options.has_disk && !options.engine.url.empty()) {
      options.log("documents will end with this node; give --disk to keep them");
    }
    return server.start(std::move(routes));
  }

 private:
  http::ServerOptions server_;
  service::ServiceOptions service_;
  std::string token_file_;
  std::string key_file_;
  unsigned timeout_seconds_ = static_cast<unsigned>(service_.engine.timeout.count());
};

}  // namespace tiffin::cli
