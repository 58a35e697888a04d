// Implements Gpu, which loads the CUDA module and opens each device once for the process.
#include "tiffin/gpu.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <map>

#include "client/gpu/device.h"
#include "util/fork.h"

namespace tiffin {
namespace {

std::string module_path() {
  constexpr const char* kName = "libtiffin_cuda.so";
  if (const char* configured = ::secure_getenv("TIFFIN_CUDA_MODULE")) return configured;
  Dl_info self{};
  if (::dladdr(kName, &self) == 0 || self.dli_fname == nullptr) return kName;
  const std::filesystem::path beside =
      std::filesystem::path(self.dli_fname).replace_filename(kName);
  std::error_code ignored;
  return std::filesystem::exists(beside, ignored) ? beside.string() : kName;
}

Result<gpu::Driver*> load_driver() {
  const std::string path = module_path();
  void* const module = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) {
    return fail(
        Code::kUnavailable,
        "the CUDA back end cannot be loaded ({}); install Tiffin again with nvcc on the PATH",
        printable(::dlerror()));  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
  }
  const auto entry =
      reinterpret_cast<gpu::Driver* (*)(std::uint32_t)>(::dlsym(module, gpu::kDriverEntry));
  if (gpu::Driver* const driver = entry != nullptr ? entry(gpu::kDriverVersion) : nullptr)
    return driver;
  return fail(Code::kUnavailable, "'{}' is not this release's CUDA back end; install Tiffin again",
              printable(path));
}

struct Devices {
  std::mutex mutex;
  std::map<int, std::unique_ptr<gpu::Device>> checked;
};

}  // namespace

Result<Gpu> Gpu::open(int ordinal) {
  // Never destroyed: jobs may outlive main.
  static auto* const all = new PerProcess<Devices>;
  Devices& devices = all->get();
  const std::scoped_lock lock(devices.mutex);
  if (const auto known = devices.checked.find(ordinal); known != devices.checked.end()) {
    return Gpu(known->second.get());
  }
  TIFFIN_LET(driver, load_driver());
  TIFFIN_LET(device, gpu::Device::create({*driver, ordinal}));
  TIFFIN_TRY(gpu::run_self_check(*device));
  return Gpu(devices.checked.emplace(ordinal, std::move(device)).first->second.get());
}

Result<Gpu> Gpu::after(std::uintptr_t stream) const {
  TIFFIN_LET(event, device_->acquire_event());
  auto* const handle = reinterpret_cast<gpu::Stream>(stream);  // NOLINT(performance-no-int-to-ptr)
  bool is_capturing = false;
  TIFFIN_TRY(device_->context().run("record an event on the stream", [&](gpu::Driver& driver) {
    TIFFIN_GPU_TRY(driver.is_capturing(handle, &is_capturing));
    return is_capturing ? nullptr : driver.record(event.get(), handle);
  }));
  Gpu ordered(device_);
  ordered.fence_ = std::make_shared<const gpu::Fence>(*device_, std::move(event));
  if (is_capturing) {
    return invalid(
        "the stream is being captured, and a transfer cannot be part of a CUDA graph; make the "
        "call after the graph's replay");
  }
  return ordered;
}

int Gpu::ordinal() const { return device_->ordinal(); }

}  // namespace tiffin
