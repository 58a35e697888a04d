#include "client/gpu/context.h"

#include <condition_variable>
#include <cstdlib>
#include <mutex>

#include "util/shared_memory.h"

namespace tiffin::gpu {
namespace {

// Background threads create and destroy resources, and may still run when the process exits. CUDA
// crashes if it is torn down during such a call, so the exit waits for the calls that have begun,
// and later calls are skipped.
class ExitGuard {
 public:
  static ExitGuard& get() {
    static auto* const guards = new PerProcess<ExitGuard>;
    return guards->get();
  }

  // Exit handlers run in reverse order, so this must follow the call that started CUDA.
  static void install() {
    [[maybe_unused]] static const int once = std::atexit([] {
      constexpr std::chrono::seconds kMaxWait{5};
      ExitGuard& guard = get();
      std::unique_lock lock(guard.mutex_);
      guard.is_exiting_ = true;
      guard.ended_.wait_for(lock, kMaxWait, [&] { return guard.calls_ == 0; });
    });
  }

  template <class F>
  Status run(F call) {
    std::unique_lock lock(mutex_);
    if (is_exiting_) return Error{Code::kUnavailable, "the process is exiting"};
    ++calls_;
    lock.unlock();
    Status status = call();
    lock.lock();
    --calls_;
    ended_.notify_all();
    return status;
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  unsigned calls_ = 0;
  bool is_exiting_ = false;
};

template <class F>
Status run_unless_exiting(const Context& context, std::string_view action, F call) {
  Status status = ExitGuard::get().run([&] { return context.run(action, call); });
  ExitGuard::install();
  return status;
}

}  // namespace

auto Context::deleter(void (Driver::*destroy)(void*)) const {
  return [self = *this, destroy](void* resource) {
    static_cast<void>(run_unless_exiting(self, "free a resource", [&](Driver& driver) {
      (driver.*destroy)(resource);
      return DriverError();
    }));
  };
}

Result<Memory> Context::allocate(std::size_t bytes) const {
  void* memory = nullptr;
  TIFFIN_TRY(run_unless_exiting(*this, fmt::format("allocate {}", format_size(bytes)),
                                [&](Driver& driver) { return driver.allocate(bytes, &memory); }));
  return Memory(static_cast<std::byte*>(memory), deleter(&Driver::release));
}

Result<Memory> Context::allocate_pinned(std::size_t bytes) const {
  struct Pinned {
    Mapping mapping;
    Memory registration;  // Destroyed before the mapping.
  };
  TIFFIN_LET(created, SharedMemory::create("tiffin-pinned", bytes, Access::kRead));
  const std::span host(created.mapping.data(), bytes);
  fault_in(host);
  TIFFIN_LET(registration, register_host(host));
  return Memory(
      std::make_shared<Pinned>(Pinned{std::move(created.mapping), std::move(registration)}),
      host.data());
}

Result<Memory> Context::register_host(std::span<std::byte> host) const {
  TIFFIN_TRY(run_unless_exiting(
      *this, fmt::format("register {} of the host's memory", format_size(host.size())),
      [&](Driver& driver) { return driver.register_host(host.data(), host.size()); }));
  return Memory(host.data(), deleter(&Driver::unregister_host));
}

Result<Handle> Context::create_stream() const {
  Stream stream = nullptr;
  TIFFIN_TRY(run("create a stream", [&](Driver& driver) { return driver.create_stream(&stream); }));
  return Handle(stream, deleter(&Driver::destroy_stream));
}

Result<Handle> Context::create_event() const {
  Event event = nullptr;
  TIFFIN_TRY(run("create an event", [&](Driver& driver) { return driver.create_event(&event); }));
  return Handle(event, deleter(&Driver::destroy_event));
}

Result<std::uint64_t> Context::free_memory() const {
  std::size_t bytes = 0;
  TIFFIN_TRY(run_unless_exiting(*this, "measure its free memory",
                                [&](Driver& driver) { return driver.free_memory(&bytes); }));
  return std::uint64_t{bytes};
}

}  // namespace tiffin::gpu
