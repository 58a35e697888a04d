// The flags of `tiffin serve` that configure eviction, quotas and trace recording.
#pragma once

#include <CLI/App.hpp>

#include "apps/cli/settings.h"
#include "tiffin/node.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {

class CacheFlags {
 public:
  void add_to(CLI::App& command) {
    CLI::Option_group& group = *command.add_option_group("Eviction");
    group.add_option("--eviction", eviction_, "Policy: adaptive or lru")->capture_default_str();
    group.add_option("--quota", quotas_, "Size limit of a namespace; repeat for each namespace")
        ->type_name("NAMESPACE=SIZE");
    CLI::Option* const trace = group
                                   .add_option("--record-trace", trace_path_,
                                               "Append requests to this file, for `tiffin replay`")
                                   ->type_name("FILE")
                                   ->check(reject_empty);
    group.add_option("--record-trace-size", trace_size_, "Stop recording at this file size")
        ->type_name("SIZE")
        ->needs(trace)
        ->capture_default_str();
  }

  Status apply_to(NodeOptions& options) const {
    TIFFIN_LET(eviction, parse_eviction(eviction_));
    TIFFIN_LET(trace_bytes, parse_size(trace_size_));
    options.eviction = eviction;
    options.trace_path = trace_path_;
    options.max_trace_bytes = trace_bytes;
    for (const std::string& quota : quotas_) {
      // Split at the last equals sign, because a namespace's name may contain one.
      const std::size_t split = quota.rfind('=');
      if (split == std::string::npos) {
        return invalid("--quota '{}' has no size; write it as NAMESPACE=10GiB", printable(quota));
      }
      TIFFIN_LET(bytes, parse_size(quota.substr(split + 1)));
      const std::string name = quota.substr(0, split);
      if (!options.quotas.emplace(name, bytes).second) {
        return invalid("namespace '{}' has two quotas; give one", printable(name));
      }
    }
    return {};
  }

 private:
  std::string eviction_ = "adaptive";
  std::vector<std::string> quotas_;
  std::string trace_path_;
  std::string trace_size_ = "1GiB";
};

}  // namespace tiffin::cli
