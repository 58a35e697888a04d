#include "storage/disk/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>

namespace tiffin::disk {
namespace {

constexpr const char* kOwnerFile = "/tiffin.pid";

}  // namespace

Result<Fd> lock_folder(const std::string& folder) {
  TIFFIN_LET(opened, Fd::open(fmt::format("open the folder '{}'", printable(folder)), [&] {
               return ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
             }));
  if (::flock(opened.get(), LOCK_EX | LOCK_NB) == 0) return std::move(opened);
  pid_t owner = 0;
  std::ifstream(folder + kOwnerFile) >> owner;
  return fail(Code::kUnavailable,
              "a node (pid {}) or `tiffin check` is using '{}'; stop it, or choose another folder",
              owner, printable(folder));
}

void write_pid_file(const std::string& folder) {
  std::ofstream(folder + kOwnerFile) << ::getpid() << '\n';
}

}  // namespace tiffin::disk
