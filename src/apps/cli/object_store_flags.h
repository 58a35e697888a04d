// The flags of `tiffin serve` that configure the object-store tier.
#pragma once

#include <CLI/App.hpp>

#include "apps/cli/settings.h"
#include "tiffin/node.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {

class ObjectStoreFlags {
 public:
  void add_to(CLI::App& command) {
    CLI::Option_group& group = *command.add_option_group("Object store");
    CLI::Option* const url =
        group.add_option("--object-store", options_.url, "Keep KV blocks in this S3 bucket too")
            ->type_name("URL")
            ->check(reject_empty);
    group
        .add_option("--object-store-size", size_,
                    "Set the size limit for all nodes (default: the bucket's own, at first 1TiB)")
        ->type_name("SIZE")
        ->needs(url);
    group.add_option("--object-store-connections", options_.connections, "Most parallel reads")
        ->needs(url)
        ->capture_default_str();
    group.add_flag("--object-store-plaintext", options_.allow_plaintext,
                   "Allow an http:// endpoint beyond loopback");
  }

  Status apply_to(NodeOptions& options) const {
    options.object_store = options_;
    options.object_store.allow_plaintext |= options.network.insecure;
    if (!size_) return {};
    TIFFIN_LET(bytes, parse_size(*size_));
    options.object_store.size_bytes = bytes;
    return {};
  }

 private:
  ObjectStoreOptions options_;
  std::optional<std::string> size_;
};

}  // namespace tiffin::cli
