// Makes a run of links on x86's SHA instructions. Each link waits for the one before it, and
// keeping that one in a register saves the trips through memory that a library's calls need.
#pragma once

#include <span>

#include "tiffin/kv.h"

namespace tiffin::kv {

// The same as Digester gives for blocks without media. `tokens` has one block for each link, and
// there is at least one. False, with nothing done, if the CPU or the size of a block does not suit.
bool make_link_run(const Digest& parent, std::span<const Token> tokens, std::span<Digest> links);

}  // namespace tiffin::kv
