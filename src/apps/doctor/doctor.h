// Examines a running node, or checks whether a host can run a node with the given options. The
// checks create no files and take no locks, so they are safe while that node is running.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tiffin/client.h"
#include "tiffin/node.h"

namespace tiffin::doctor {

enum class Level : std::uint8_t {
  kOk,
  kNote,     // Fine, unless the operator expected otherwise.
  kWarning,  // The node would run, but more slowly or less safely.
  kFailure,  // The node would not start, or would not have its configured capacity.
};

struct Finding {
  std::string check;
  Level level;
  std::string text;
  std::string remedy = {};  // Set for every level except kOk.
};

using Findings = std::vector<Finding>;

// For each HTTP port, by the name of its check: its URL if it could be bound, or an empty string
// if it is not enabled.
using HttpPorts = std::map<std::string, Result<std::string>>;

Findings run_checks(const NodeOptions& options, const HttpPorts& http_ports);
// A client that has failed to connect gives a finding too.
Findings examine_node(const Result<Client>& client, const std::string& address);
// Whether this host's engines can use the GPU back end.
Finding check_cuda();

}  // namespace tiffin::doctor
