// Lets a command find the node that its user runs on this host.
//
// The user's private folder, $TMPDIR/tiffin-UID, has the default socket, which vLLM's connector
// uses too. A node on any other socket keeps a link to it there while it runs.
#pragma once

#include <string>

#include "tiffin/result.h"

namespace tiffin::cli {

// Creates the private folder if it is missing.
Result<std::string> default_socket();

// Returns the default socket if a node serves it, or else that of the user's only node, or else
// that of the host's service. Fails if the user has several nodes, or none.
Result<std::string> find_user_node();

// Makes find_user_node() consider `socket` for as long as it exists. A failure is ignored, since
// the node can still be named.
class NodeLink {
 public:
  explicit NodeLink(const std::string& socket);
  NodeLink(const NodeLink&) = delete;
  NodeLink& operator=(const NodeLink&) = delete;
  ~NodeLink();

 private:
  std::string path_;
};

}  // namespace tiffin::cli
