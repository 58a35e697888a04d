// Expands the paths that users type, and finds the folders where Tiffin keeps a user's files.
#pragma once

#include <string>

#include "tiffin/result.h"

namespace tiffin {

// Replaces a leading `~` or `~user` as a shell does. A shell does not expand `--flag=~/x`, a config
// file or a program's string. Fails if the user has no home folder.
Result<std::string> expand_home(std::string path);

// $XDG_STATE_HOME/tiffin, or ~/.local/state/tiffin. Neither function makes the folder.
Result<std::string> state_folder();
// $XDG_DATA_HOME/tiffin, or ~/.local/share/tiffin.
Result<std::string> data_folder();

}  // namespace tiffin
