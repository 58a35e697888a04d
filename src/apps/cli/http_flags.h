// The flags of `tiffin serve` that configure its HTTP port and the document service.
#pragma once

#include <CLI/App.hpp>

#include "apps/http/server.h"
#include "apps/rag/service.h"
#include "tiffin/node.h"

namespace tiffin::cli {

class HttpFlags {
 public:
  void add_to(CLI::App& command);

  // Documents must survive a restart, so a node with an engine and no --disk gets a default disk.
  Status add_default_disk(NodeOptions& options) const;

  // Returns null without --http.
  Result<std::unique_ptr<http::Server>> bind(const NetworkOptions& network) const;
  // Fails if the HTTP token also opens the store.
  Status check_token_differs(const NetworkOptions& network) const;
  Status start(http::Server& server, const Node& node, const NodeOptions& node_options) const;

  // Returns the page's URL, to print on standard output. The token is in the URL's fragment, which
  // a browser never sends. It is left out if the output is a file or systemd's socket, since other
  // users may read those logs.
  std::string page_url(const http::Server& server) const;

 private:
  // Returns an empty token if authentication is turned off.
  Result<std::string> read_token(const NetworkOptions& network) const;

  http::ServerOptions server_;
  rag::ServiceOptions service_;
  std::string token_file_;
  bool no_token_ = false;
  std::string key_file_;
  unsigned timeout_seconds_ = static_cast<unsigned>(service_.engine.timeout.count());
};

}  // namespace tiffin::cli
