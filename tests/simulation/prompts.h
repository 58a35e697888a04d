// Saves and loads the KV of prompts as an engine does: with a lease, its locations, and pulls of
// shared blocks. A block has only one value, so these calls need no history.
#pragma once

#include "recording_client.h"

namespace tiffin::simulation {

inline constexpr std::string_view kPromptNamespace = "prompts";

// Loads OpenSSL's digests, which would otherwise take a tenth of each seed's time.
void prepare_prompts();

// `number` chooses among prompts that share prefixes.
void save_prompt(RecordingClient& client, std::size_t number);
// Returns the number of blocks that were loaded.
std::size_t load_prompt(RecordingClient& client, std::size_t number, bool is_shared);

}  // namespace tiffin::simulation
