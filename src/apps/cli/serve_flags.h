// The flags of `tiffin serve`, and the node's options that they give.
#pragma once

#include <CLI/App.hpp>
#include <memory>
#include <optional>

#include "apps/cli/cache_flags.h"
#include "apps/cli/http_flags.h"
#include "apps/cli/object_store_flags.h"
#include "apps/cli/settings.h"
#include "tiffin/node.h"

namespace tiffin::cli {

struct ServeFlags {
  std::string socket;
  std::string memory = "1GiB";
  std::string socket_mode = "600";
  std::optional<unsigned> numa_node;
  std::uint64_t max_objects = 0;
  std::uint32_t lookup_lease_ms = 0;
  std::vector<std::string> disks;
  std::vector<std::string> disk_sizes;
  std::vector<std::string> disk_write_budgets;
  std::string disk_io = "auto";
  std::string disk_admission = "adaptive";
  bool disk_compression = false;
  std::string disk_min_speed = "64MiB";
  NetworkOptions network;
  std::optional<std::string> token_file;
  std::optional<std::string> tenants_file;
  std::optional<std::string> etcd_password_file;
  std::string transport = "tcp";
  std::string force_join;
  unsigned liveness_seconds = static_cast<unsigned>(network.liveness.count());
  std::string metrics;
  std::string log_level = "info";
  std::string log_format = "text";
  bool reloads_on_change = false;
  std::shared_ptr<const SettingSources> sources;
  CacheFlags cache;
  ObjectStoreFlags object_store;
  HttpFlags http;
};

// Parsing the command fills the result.
std::shared_ptr<ServeFlags> add_serve_flags(CLI::App& command);

// Also reads the files that the flags name.
Result<NodeOptions> parse_node_options(const ServeFlags& flags);

}  // namespace tiffin::cli
