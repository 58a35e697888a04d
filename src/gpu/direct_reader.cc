#include "gpu/direct_reader.h"

#include <dlfcn.h>
#include <fcntl.h>

#include <atomic>
#include <cstdlib>

#include "kernels/helpers.h"

namespace tiffin::gpu {

// The little of cuFile's ABI that is used, since a CUDA toolkit need not have its header.
struct DirectReader::Library {
  struct Outcome {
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

  Outcome (*open_driver)();
  Outcome (*register_file)(void** handle, Description* description);
  void (*deregister_file)(void* handle);
  Outcome (*register_buffer)(const void* buffer, std::size_t bytes, int flags);
  Outcome (*deregister_buffer)(const void* buffer);
  ssize_t (*read)(void* handle, void* buffer, std::size_t bytes, off_t offset, off_t buffer_offset);
};

namespace {

Result<DirectReader::Library> load_library() {
  const char* const given = ::secure_getenv("TIFFIN_CUFILE_LIBRARY");
  void* const library =
      ::dlopen(given != nullptr ? given : "libcufile.so.0", RTLD_NOW | RTLD_LOCAL);
  DirectReader::Library calls{};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(library, name));
    return function != nullptr;
  };
  if (library == nullptr || !find(calls.open_driver, "cuFileDriverOpen") ||
      !find(calls.register_file, "cuFileHandleRegister") ||
      !find(calls.deregister_file, "cuFileHandleDeregister") ||
      !find(calls.register_buffer, "cuFileBufRegister") ||
      !find(calls.deregister_buffer, "cuFileBufDeregister") || !find(calls.read, "cuFileRead")) {
    return fail(Code::kUnavailable, "libcufile.so.0 cannot be loaded; install nvidia-cufile");
  }
  if (const int error = calls.open_driver().error; error != 0) {
    return fail(Code::kUnavailable, "cuFile does not start (error {}); run gdscheck", error);
  }
  return calls;
}

}  // namespace

Result<std::unique_ptr<DirectReader>> DirectReader::open(Device& device) {
  TIFFIN_LET(buffer, device.allocate(kBufferBytes));
  static const auto* const library = new Result<Library>(load_library());
  if (!library->ok()) return library->error();
  TIFFIN_TRY(device.act("take reads", [&](Driver& /*driver*/) {
    // Without this, cuFile goes through buffers of its own, which is only slower.
    (*library)->register_buffer(buffer.get(), kBufferBytes, 0);
    return Failure();
  }));
  return std::make_unique<DirectReader>(device, **library, std::move(buffer));
}

DirectReader::~DirectReader() {
  static_cast<void>(device_.act("end its reads", [&](Driver& /*driver*/) {
    for (const auto& [path, file] : files_) library_.deregister_file(file.handle);
    library_.deregister_buffer(buffer_.get());
    return Failure();
  }));
}

Status DirectReader::open_file(const std::string& path) {
  if (files_.contains(path)) return {};
  TIFFIN_LET(descriptor, Fd::open(fmt::format("open '{}'", printable(path)), [&] {
               const int direct = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
               return direct >= 0 ? direct : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
             }));
  Library::Description description;
  description.descriptor = descriptor.get();
  void* handle = nullptr;
  TIFFIN_TRY(device_.act("read the node's files", [&](Driver& /*driver*/) {
    return library_.register_file(&handle, &description).error == 0
               ? nullptr
               : "cuFile refuses their file system";
  }));
  files_.emplace(path, File{std::move(descriptor), handle});
  return {};
}

Status DirectReader::read(std::span<const FileRead> reads) {
  constexpr std::size_t kMostAtOnce = 8;
  for (const FileRead& read : reads) TIFFIN_TRY(open_file(*read.path));
  std::atomic<std::size_t> next = 0;
  const auto read_some = [&](Driver& /*driver*/) {
    for (std::size_t at = next++; at < reads.size(); at = next++) {
      library_.read(files_.at(*reads[at].path).handle, buffer_.get(), reads[at].bytes,
                    static_cast<off_t>(reads[at].offset),
                    static_cast<off_t>(reads[at].buffer_offset));
    }
    return Failure();
  };
  const auto helpers =
      static_cast<unsigned>(std::clamp<std::size_t>(reads.size(), 1, kMostAtOnce) - 1);
  kernels::run_with_helpers(helpers, [&] { static_cast<void>(device_.act("read", read_some)); });
  return {};
}

}  // namespace tiffin::gpu
