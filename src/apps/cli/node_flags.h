// The flags of every subcommand that talks to a running node.
#pragma once

#include <CLI/App.hpp>
#include <optional>

#include "apps/cli/user_nodes.h"
#include "tiffin/client.h"
#include "util/errors.h"

namespace tiffin::cli {

struct NodeFlags {
  void add_to(CLI::App& command) {
    command
        .add_option("--socket,--address", address,
                    "The node's socket, or tcp://HOST:PORT (default: this user's node)")
        ->type_name("ADDRESS")
        ->envname("TIFFIN_SOCKET");
    command
        .add_option("--token-file", token_file,
                    "File with a tenant's token, or that of a tcp:// node")
        ->type_name("FILE")
        ->envname("TIFFIN_TOKEN_FILE");
    command.add_option("--timeout", timeout_seconds, "Timeout of each call, in seconds")
        ->capture_default_str();
  }

  Result<std::string> find_address() const { return address ? *address : find_user_node(); }

  Result<Client> connect() const {
    if (!(timeout_seconds > 0 && timeout_seconds <= 86400)) {
      return invalid("--timeout is {}; give above 0 and up to 86400 seconds", timeout_seconds);
    }
    const auto timeout =
        std::chrono::ceil<std::chrono::nanoseconds>(std::chrono::duration<double>(timeout_seconds));
    if (token_file && token_file->empty()) return invalid("--token-file is empty; give a path");
    TIFFIN_LET(found, find_address());
    return Client::connect(found, {.timeout = timeout, .token_file = token_file.value_or("")});
  }

  std::optional<std::string> address;
  std::optional<std::string> token_file;
  double timeout_seconds = 5;
};

}  // namespace tiffin::cli
