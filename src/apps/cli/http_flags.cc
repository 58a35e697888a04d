#include "apps/cli/http_flags.h"

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include "apps/cli/settings.h"
#include "protocol/transport/endpoint.h"
#include "protocol/transport/secret.h"
#include "util/log.h"
#include "util/paths.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

// If the token file cannot be created, as without a writable home folder, the node serves with a
// temporary token. A token file that exists but is invalid is an error.
Result<std::string> default_http_token() {
  const Result<std::string> path = transport::default_token_path("http");
  Result<std::string> token = path.ok() ? transport::read_or_create_token(*path) : path;
  if (token.ok() || (path.ok() && ::access(path->c_str(), F_OK) == 0)) return token;
  log_warning("the HTTP token lasts only for this run: {}", token.error().message);
  TIFFIN_LET(random, transport::make_nonce());
  return fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(random)), ""));
}

}  // namespace

void HttpFlags::add_to(CLI::App& command) {
  CLI::Option_group& group = *command.add_option_group("Document service");
  CLI::Option* const http =
      group.add_option("--http", server_.listen, "Address for the HTTP API, metrics and web page")
          ->type_name("HOST:PORT")
          ->check(reject_empty);
  const auto add = [&](const char* name, auto& value, const char* type, const char* help) {
    return group.add_option(name, value, help)->type_name(type)->check(reject_empty)->needs(http);
  };
  add("--http-token-file", token_file_, "FILE",
      "File with the HTTP bearer token (default: one created for this user)");
  add("--http-cert", server_.cert_file, "FILE", "Serve HTTPS with this certificate");
  add("--http-key", server_.key_file, "FILE", "Private key of that certificate");
  group.add_flag("--http-plaintext", server_.allows_plaintext, "Allow plain HTTP beyond loopback")
      ->needs(http);
  group.add_flag("--http-no-token", no_token_, "Serve HTTP without authentication")->needs(http);
  CLI::Option* const engine =
      add("--engine", service_.engine.url, "URL", "Inference engine that runs Tiffin's connector");
  add("--engine-key-file", key_file_, "FILE", "File with the engine's API key")->needs(engine);
  add("--engine-ca", service_.engine.ca_file, "FILE", "CA certificate to verify the engine with")
      ->needs(engine);
  group
      .add_flag("--engine-plaintext", service_.engine.allows_plaintext,
                "Allow an http:// engine beyond loopback")
      ->needs(engine);
  add("--engine-model", service_.engine.model, "NAME", "Model to use (default: the engine's first)")
      ->needs(engine);
  add("--engine-timeout", timeout_seconds_, "SECONDS",
      "Fail a request if the engine sends nothing for this long")
      ->capture_default_str();
  add("--documents", service_.records_namespace, "NAMESPACE", "Namespace to store documents in")
      ->capture_default_str();
  group.add_option("--system-prompt", service_.system_prompt, "Text placed before the documents")
      ->needs(http)
      ->capture_default_str();
}

Status HttpFlags::add_default_disk(NodeOptions& options) const {
  constexpr std::uint64_t kDefaultDiskBytes = 2 * kGiB;
  if (service_.engine.url.empty() || !options.disks.empty()) return {};
  TIFFIN_LET(folder, data_folder());
  options.disks.push_back({.folder = folder + "/documents", .size_bytes = kDefaultDiskBytes});
  log_info("documents are kept in '{}'; give --disk for another folder",
           printable(options.disks[0].folder));
  return {};
}

Result<std::unique_ptr<http::Server>> HttpFlags::bind(const NetworkOptions& network) const {
  if (server_.listen.empty()) return nullptr;
  http::ServerOptions options = server_;
  TIFFIN_LET(token, read_token(network));
  options.token = token;
  // An explicit token applies to every caller, because a proxy may run as the node's own user.
  options.allows_own_user = token_file_.empty();
  options.allows_plaintext |= network.insecure;
  return http::Server::bind(options);
}

Status HttpFlags::check_token_differs(const NetworkOptions& network) const {
  if (!token_file_.empty()) TIFFIN_TRY(read_token(network));
  return {};
}

Status HttpFlags::start(http::Server& server, const Node& node,
                        const NodeOptions& node_options) const {
  rag::ServiceOptions options = service_;
  TIFFIN_LET(key, key_file_.empty() ? std::string() : transport::read_token_file(key_file_));
  options.engine.key = key;
  options.engine.timeout = std::chrono::seconds(timeout_seconds_);
  options.engine.allows_plaintext |= node_options.network.insecure;
  options.has_disk = !node_options.disks.empty();
  TIFFIN_LET(store, Client::connect(node.address()));
  TIFFIN_LET(routes, rag::open_service(store, options));
  return server.start(std::move(routes));
}

std::string HttpFlags::page_url(const http::Server& server) const {
  struct stat output{};
  const bool is_terminal_or_pipe =
      ::fstat(STDOUT_FILENO, &output) == 0 && (S_ISCHR(output.st_mode) || S_ISFIFO(output.st_mode));
  const bool shows_token = is_terminal_or_pipe && token_file_.empty() && !server.token().empty();
  return server.url() + (shows_token ? "/#token=" + server.token() : "/");
}

Result<std::string> HttpFlags::read_token(const NetworkOptions& network) const {
  if (no_token_) {
    if (token_file_.empty()) return std::string();
    return invalid("give --http-token-file or --http-no-token, not both");
  }
  if (network.insecure && network.token.empty() && token_file_.empty()) {
    TIFFIN_LET(endpoint, transport::Endpoint::parse(server_.listen));
    TIFFIN_LET(addresses, transport::resolve(endpoint));
    if (!addresses[0].is_loopback()) return std::string();
  }
  TIFFIN_LET(token,
             token_file_.empty() ? default_http_token() : transport::read_token_file(token_file_));
  std::vector<std::string> others = network.other_tokens;
  others.push_back(network.token);
  for (const auto& [name, tenant] : network.tenants.value_or(std::map<std::string, Tenant>())) {
    std::ranges::copy(tenant.tokens, std::back_inserter(others));
    std::ranges::copy(tenant.read_tokens, std::back_inserter(others));
  }
  if (std::ranges::find(others, token) == others.end()) return token;
  return invalid(
      "the HTTP token is also the cluster's or a tenant's, so a browser would hold the key to "
      "their data; give --http-token-file a token of its own");
}

}  // namespace tiffin::cli
