// Whether a socket's path says who listens there.
#pragma once

#include <optional>
#include <string>

namespace tiffin::wire {

// The first folder on the way to `path`, through symbolic links too, in which others than its owner
// could have put the next name. With none, only the owners of those folders, root and this user can
// decide what `path` leads to. A sticky folder such as /tmp protects the names of the last two.
std::optional<std::string> find_shared_folder(const std::string& path);

}  // namespace tiffin::wire
