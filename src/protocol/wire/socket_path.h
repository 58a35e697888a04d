// Checks whether another user could have placed a socket at a given path.
#pragma once

#include <optional>
#include <string>

namespace tiffin::wire {

// Returns the first folder on the way to `path`, following symbolic links, in which anyone but its
// owner could have created the next entry. If there is none, only the owners of those folders, root
// and this user control what `path` leads to. A sticky folder such as /tmp protects the entries of
// root and of this user.
std::optional<std::string> find_shared_folder(const std::string& path);

}  // namespace tiffin::wire
