#include "util/paths.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "util/errors.h"

namespace tiffin {
namespace {

// Empty unless the variable holds an absolute path, as the XDG specification asks.
std::string absolute_path_in(const char* variable) {
  const char* const value = ::secure_getenv(variable);
  return value != nullptr && value[0] == '/' ? value : "";
}

// An empty `user` means this process's user. Returns an empty string if there is no home folder.
std::string home_of(const std::string& user) {
  if (std::string home = absolute_path_in("HOME"); user.empty() && !home.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> strings{};
  if (user.empty()) {
    ::getpwuid_r(::geteuid(), &entry, strings.data(), strings.size(), &found);
  } else {
    ::getpwnam_r(user.c_str(), &entry, strings.data(), strings.size(), &found);
  }
  return found != nullptr && found->pw_dir[0] == '/' ? found->pw_dir : "";
}

Result<std::string> user_folder(const char* variable, const char* below_home) {
  if (const std::string configured = absolute_path_in(variable); !configured.empty())
    return configured + "/tiffin";
  if (const std::string home = home_of(""); !home.empty()) return home + below_home + "/tiffin";
  return invalid("this user has no home folder; set {} to a folder that it can write", variable);
}

}  // namespace

Result<std::string> expand_home(std::string path) {
  if (!path.starts_with('~')) return path;
  const std::size_t end = std::min(path.find('/'), path.size());
  const std::string home = home_of(path.substr(1, end - 1));
  if (home.empty()) {
    return invalid("'{}' names no home folder; write the full path, or begin it with ./",
                   printable(path));
  }
  return path.replace(0, end, home);
}

Result<std::string> state_folder() { return user_folder("XDG_STATE_HOME", "/.local/state"); }

Result<std::string> data_folder() { return user_folder("XDG_DATA_HOME", "/.local/share"); }

}  // namespace tiffin
