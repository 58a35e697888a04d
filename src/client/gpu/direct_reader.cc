#include "client/gpu/direct_reader.h"

#include <dlfcn.h>
#include <fcntl.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "util/thread_pool.h"

namespace tiffin::gpu {

// Declares the part of cuFile's ABI that is used, since a CUDA toolkit may lack its header.
struct DirectReader::Library {
  struct CuFileError {
    int error;
    int cuda_error;
  };
  struct Description {
    int type = 1;  // A Linux file descriptor.
    union {
      int descriptor;
      void* other = nullptr;
    };
    const void* operations = nullptr;
  };

  struct Properties {
    unsigned driver_version[2];
    std::size_t sizes[2];
    unsigned direct_targets;  // A bit for each kind of storage that can be read directly.
    unsigned rest[55];        // Includes space for the fields of later releases.
  };

  CuFileError (*open_driver)();
  CuFileError (*get_properties)(Properties* properties);
  CuFileError (*register_file)(void** handle, Description* description);
  void (*deregister_file)(void* handle);
  CuFileError (*register_buffer)(const void* buffer, std::size_t bytes, int flags);
  CuFileError (*deregister_buffer)(const void* buffer);
  ssize_t (*read)(void* handle, void* buffer, std::size_t bytes, off_t offset, off_t buffer_offset);
};

namespace {

Result<DirectReader::Library> load_library() {
  const char* const configured = ::secure_getenv("TIFFIN_CUFILE_LIBRARY");
  void* const library =
      ::dlopen(configured != nullptr ? configured : "libcufile.so.0", RTLD_NOW | RTLD_LOCAL);
  DirectReader::Library calls{};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(library, name));
    return function != nullptr;
  };
  if (library == nullptr || !find(calls.open_driver, "cuFileDriverOpen") ||
      !find(calls.get_properties, "cuFileDriverGetProperties") ||
      !find(calls.register_file, "cuFileHandleRegister") ||
      !find(calls.deregister_file, "cuFileHandleDeregister") ||
      !find(calls.register_buffer, "cuFileBufRegister") ||
      !find(calls.deregister_buffer, "cuFileBufDeregister") || !find(calls.read, "cuFileRead")) {
    return fail(Code::kUnavailable, "libcufile.so.0 cannot be loaded; install nvidia-cufile");
  }
  constexpr int kAlreadyOpen = 5026;
  if (const int error = calls.open_driver().error; error != 0 && error != kAlreadyOpen) {
    return fail(Code::kUnavailable, "cuFile does not start (error {}); run gdscheck", error);
  }
  return calls;
}

Status check_direct_mode(const DirectReader::Library& library) {
  const char* const allowed = ::secure_getenv("TIFFIN_CUFILE_ALLOW_COMPAT");
  if (allowed != nullptr && std::string_view(allowed) == "1") return {};
  DirectReader::Library::Properties properties{};
  if (const int error = library.get_properties(&properties).error; error != 0) {
    return fail(Code::kUnavailable, "cuFile cannot report its mode (error {}); run gdscheck",
                error);
  }
  if (properties.direct_targets != 0) return {};
  return fail(Code::kUnavailable,
              "cuFile is in compatibility mode, where it reads through the host's memory; load "
              "nvidia-fs or turn on P2PDMA, and run `gdscheck -p`");
}

}  // namespace

Result<std::unique_ptr<DirectReader>> DirectReader::open(Device& device) {
  const Result<Library>* library = nullptr;
  Status usable;
  TIFFIN_TRY(device.context().run("start cuFile", [&](Driver& /*driver*/) {
    static const auto* const loaded = new Result<Library>(load_library());
    library = loaded;
    usable = loaded->ok() ? check_direct_mode(**loaded) : loaded->error();
    return DriverError();
  }));
  TIFFIN_TRY(usable);
  TIFFIN_LET(buffer, device.context().allocate(kBufferBytes));
  TIFFIN_TRY(device.context().run("register a buffer with cuFile", [&](Driver& /*driver*/) {
    // Without this, cuFile goes through buffers of its own, which is only slower.
    (*library)->register_buffer(buffer.get(), kBufferBytes, 0);
    return DriverError();
  }));
  return std::make_unique<DirectReader>(device, **library, std::move(buffer));
}

DirectReader::~DirectReader() {
  static_cast<void>(device_.context().run("deregister from cuFile", [&](Driver& /*driver*/) {
    for (const auto& [path, file] : files_) library_.deregister_file(file.handle);
    library_.deregister_buffer(buffer_.get());
    return DriverError();
  }));
}

Status DirectReader::open_file(const std::string& path) {
  if (files_.contains(path)) return {};
  TIFFIN_LET(descriptor, Fd::open(fmt::format("open '{}' with O_DIRECT", printable(path)), [&] {
               return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
             }));
  Library::Description description;
  description.descriptor = descriptor.get();
  void* handle = nullptr;
  int error = 0;
  TIFFIN_TRY(device_.context().run("read the node's files", [&](Driver& /*driver*/) {
    error = library_.register_file(&handle, &description).error;
    return DriverError();
  }));
  if (error != 0) {
    return fail(Code::kUnavailable,
                "cuFile refuses the file '{}' (error {}); see cufile.log, and run `gdscheck -p`",
                printable(path), error);
  }
  files_.emplace(path, File{std::move(descriptor), handle});
  return {};
}

Status DirectReader::read(std::span<const FileRead> reads) {
  constexpr std::size_t kMaxParallelReads = 8;
  for (const FileRead& read : reads) TIFFIN_TRY(open_file(*read.path));
  std::atomic<std::size_t> next = 0;
  std::atomic<ssize_t> error = 0;  // An errno, or one of cuFile's own codes.
  const auto read_some = [&](Driver& /*driver*/) {
    for (std::size_t i = next++; i < reads.size(); i = next++) {
      const ssize_t result = library_.read(files_.at(*reads[i].path).handle, buffer_.get(),
                                           reads[i].bytes, static_cast<off_t>(reads[i].offset),
                                           static_cast<off_t>(reads[i].buffer_offset));
      if (result < 0) error = result == -1 ? errno : -result;
    }
    return DriverError();
  };
  const auto helpers =
      static_cast<unsigned>(std::clamp<std::size_t>(reads.size(), 1, kMaxParallelReads) - 1);
  run_with_helpers(helpers, [&] { static_cast<void>(device_.context().run("read", read_some)); });
  if (error == 0) return {};
  return fail(Code::kUnavailable,
              "a cuFile read failed with error {}; see cufile.log, and run `gdscheck -p`",
              error.load());
}

}  // namespace tiffin::gpu
