// Turns a node's tokens and tenants into the secrets that it presents and accepts.
#pragma once

#include <memory>

#include "protocol/transport/keyring.h"
#include "tiffin/node.h"

namespace tiffin::node {

struct Credentials {
  // `token` is the one that the node presents. It is empty if authentication is off.
  static Result<Credentials> create(const std::string& token, const NetworkOptions& options);

  std::string secret;
  std::shared_ptr<const transport::Keyring> accepted = std::make_shared<transport::Keyring>();
};

}  // namespace tiffin::node
