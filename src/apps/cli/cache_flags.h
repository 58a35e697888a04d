// The flags of `tiffin serve` that configure eviction, limits of namespaces, and trace recording.
#pragma once

#include <CLI/App.hpp>

#include "apps/cli/durations.h"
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
    group
        .add_option("--quota", quotas_,
                    "Size limit of a namespace and those within it; repeat for each")
        ->type_name("NAMESPACE=SIZE");
    group
        .add_option("--max-age", max_ages_,
                    "Remove their values this long after the put, such as 24h")
        ->type_name("NAMESPACE=DURATION");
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
    TIFFIN_TRY(parse_limits(quotas_, "--quota", "10GiB", parse_size, options.quotas));
    return parse_limits(max_ages_, "--max-age", "24h", parse_duration, options.max_ages);
  }

 private:
  template <class Limit>
  static Status parse_limits(const std::vector<std::string>& pairs, std::string_view flag,
                             std::string_view example, Result<Limit> (*parse)(std::string_view),
                             std::map<std::string, Limit>& limits) {
    for (const std::string& pair : pairs) {
      // Split at the last equals sign, because a namespace's name may contain one.
      const std::size_t split = pair.rfind('=');
      if (split == std::string::npos)
        return invalid("{} '{}' has no limit; write it as NAMESPACE={}", flag, printable(pair),
                       example);
      TIFFIN_LET(limit, parse(pair.substr(split + 1)));
      const std::string name = pair.substr(0, split);
      if (!limits.emplace(name, limit).second)
        return invalid("{} names the namespace '{}' twice; give it once", flag, printable(name));
    }
    return {};
  }

  std::string eviction_ = "adaptive";
  std::vector<std::string> quotas_;
  std::vector<std::string> max_ages_;
  std::string trace_path_;
  std::string trace_size_ = "1GiB";
};

}  // namespace tiffin::cli
