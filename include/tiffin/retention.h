// Keeps the KV blocks of prompts in the store for a time, under a name.
//
// A retention is a soft pin on each block, and a record of their keys in the same namespace. Any
// client of that namespace can therefore list or release it, and it survives restarts with the
// disk. All calls block as those of Client do.
#pragma once

#include "tiffin/kv.h"

namespace tiffin::kv {

inline constexpr std::size_t kMaxRetainedObjects = std::size_t{1} << 18;  // Under one name.
inline constexpr std::size_t kMaxRetentions = std::size_t{1} << 16;       // That a call considers.

struct RetainedPrefix {
  std::string space;  // The name of its namespace.
  std::string name;
  std::chrono::milliseconds time_left{};
  std::vector<Digest> keys;
};

// Adds the longest stored prefix of `prompt`, up to `stop` tokens, to the retention `name`, and
// returns its length. The retention then lasts for at least `ttl`. Fails with kStoreFull while soft
// pins cover over half of the node's capacity.
Result<std::uint64_t> retain(const Client& client, const Prompt& prompt, std::string_view name,
                             std::chrono::milliseconds ttl, std::optional<std::uint64_t> stop = {},
                             const CallOptions& call = {});

// Ends the retention, and with `removes` also removes its blocks. Blocks that another name retains
// stay pinned. Returns false if there is no such retention.
Result<bool> release(const Client& client, std::string_view name, bool removes = false,
                     const CallOptions& call = {});

// Returns the retentions in the client's namespace and those within it.
Result<std::vector<RetainedPrefix>> retained(const Client& client, const CallOptions& call = {});

}  // namespace tiffin::kv
