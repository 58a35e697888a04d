#include "protocol/transport/ucx_library.h"

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "util/errors.h"

namespace tiffin::transport {
namespace {

// UCX installs handlers for these signals as it loads, so the application's are restored.
void* open_keeping_signals(const char* path) {
  constexpr std::array kSignals{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> before{};
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], nullptr, &before[i]);
  }
  void* const handle = ::dlopen(path, RTLD_NOW | RTLD_LOCAL);
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], &before[i], nullptr);
  }
  return handle;
}

Result<UcxLibrary> load_once() {
  const char* const chosen = ::secure_getenv("TIFFIN_UCX_LIBRARY");
  void* const handle = open_keeping_signals(chosen != nullptr ? chosen : "libucp.so.0");
  UcxLibrary library;
  bool complete = handle != nullptr;
  const auto find = [&]<class Function>(Function& function, const char* name) {
    if (complete) function = reinterpret_cast<Function>(::dlsym(handle, name));
    complete = function != nullptr;
  };
#define TIFFIN_FIND(name) find(library.name, #name);
  TIFFIN_UCX_FUNCTIONS(TIFFIN_FIND)
#undef TIFFIN_FIND
  if (complete) return library;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread.
  const char* const reason = ::dlerror();
  return fail(Code::kUnavailable,
              "cannot load UCX: {}; install 1.12 or later (Debian's libucx0), or use TCP",
              printable(reason != nullptr ? reason : "a function is missing"));
}

}  // namespace

Result<const UcxLibrary*> UcxLibrary::load() {
  static const Result<UcxLibrary> loaded = load_once();
  if (!loaded.ok()) return loaded.error();
  return &*loaded;
}

}  // namespace tiffin::transport
