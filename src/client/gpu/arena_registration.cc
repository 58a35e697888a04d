#include "client/gpu/arena_registration.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "util/clock.h"
#include "util/log.h"
#include "util/thread.h"

namespace tiffin::gpu {

class ArenaRegistration::State {
 public:
  State(const Context& context, std::shared_ptr<const Mapping> mapping, const Settings& settings)
      : arena(std::move(mapping)),
        part_bytes(settings.registration_bytes),
        is_registered(divide_up(arena->size(), part_bytes)),
        context_(context),
        max_page_table_bytes_(settings.page_table_bytes) {}

  std::size_t number_of(const std::byte* address) const {
    return static_cast<std::size_t>(address - arena->data()) / part_bytes;
  }

  std::span<std::byte> part(std::size_t number) const {
    const std::uint64_t start = number * part_bytes;
    return {arena->data() + start, std::min(part_bytes, arena->size() - start)};
  }

  void run() {
    std::vector<Memory> registrations;
    register_all(registrations);
    std::unique_lock lock(mutex_);
    stopped_.wait(lock, [&] { return is_stopping_; });
    lock.unlock();
    for (Memory& registration : registrations) {
      const Time start = Clock::now();
      registration.reset();
      std::this_thread::sleep_for(Clock::now() - start);
    }
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
    stopped_.notify_one();
  }

  Status status() {
    const std::scoped_lock lock(mutex_);
    return status_;
  }

  const std::shared_ptr<const Mapping> arena;
  const std::uint64_t part_bytes;
  std::vector<std::atomic<bool>> is_registered;
  std::atomic<std::uint64_t> registered_bytes = 0;
  std::atomic<std::uint64_t> page_table_bytes = 0;
  std::atomic<std::size_t> preferred = 0;

 private:
  // After each part, the thread sleeps for as long as its driver calls took, so that the engine's
  // threads get the driver's lock at least half of the time. Only a lack of free memory is retried.
  void register_all(std::vector<Memory>& registrations) {
    constexpr std::chrono::seconds kMemoryCheckInterval{1};
    Clock::duration pause{};
    Status status;
    while (publish_and_pause(status, pause) && registrations.size() < is_registered.size()) {
      const std::size_t number = next_part();
      // Page faults are most of the work, and here they happen without the driver's lock.
      fault_in(part(number));
      const Time start = Clock::now();
      const Result<std::uint64_t> free_bytes = enough_free_memory();
      if (!free_bytes.ok()) {
        status = free_bytes.error();
        pause = kMemoryCheckInterval;
        continue;
      }
      status = register_part(number, *free_bytes, registrations);
      if (!status.ok()) break;
      pause = Clock::now() - start;
    }
    publish_and_pause(status, {});
  }

  Status register_part(std::size_t number, std::uint64_t free_before,
                       std::vector<Memory>& registrations) {
    // Small pages take 8 bytes for each 4 KiB, and the driver allocates tables 2 MiB at a time.
    const std::uint64_t max_table_bytes = round_up(part_bytes / 512, 2 * kMiB);
    if (page_table_bytes + max_table_bytes > max_page_table_bytes_) {
      return fail(
          Code::kUnavailable,
          "the arena's page tables have reached their limit of {} on GPU {}; leave that GPU "
          "more memory, and raise TIFFIN_GPU_PAGE_TABLE_SIZE by 2MiB for each further GiB",
          format_size(max_page_table_bytes_), context_.ordinal());
    }
    TIFFIN_LET(registration, context_.register_host(part(number)));
    registrations.push_back(std::move(registration));
    TIFFIN_LET(free_after, context_.free_memory());
    // Any change beyond these bounds comes from the engine's own allocations.
    page_table_bytes += std::min(free_before - std::min(free_before, free_after), max_table_bytes);
    is_registered[number] = true;
    registered_bytes += part(number).size();
    return {};
  }

  // Values are mostly allocated at rising offsets, so the parts after a needed one are needed next.
  std::size_t next_part() {
    std::size_t seen = preferred;
    std::size_t number = seen;
    while (is_registered[number]) number = (number + 1) % is_registered.size();
    preferred.compare_exchange_strong(seen, number);
    return number;
  }

  Result<std::uint64_t> enough_free_memory() const {
    constexpr std::uint64_t kMinFreeBytes = 128 * kMiB;
    TIFFIN_LET(free_bytes, context_.free_memory());
    if (free_bytes >= kMinFreeBytes) return free_bytes;
    return fail(Code::kUnavailable,
                "GPU {} has only {} free, so it gets no more page tables for the arena; free some "
                "of its memory",
                context_.ordinal(), format_size(free_bytes));
  }

  // Returns false once the thread must stop.
  bool publish_and_pause(const Status& status, Clock::duration time) {
    if (!status.ok() && !std::exchange(has_logged_, true)) {
      log_warning(
          "only {} of the arena is registered with CUDA, so copies of the rest are staged: {}",
          format_size(registered_bytes), status.error().message);
    }
    std::unique_lock lock(mutex_);
    status_ = status;
    return !stopped_.wait_for(lock, time, [&] { return is_stopping_; });
  }

  Context context_;
  std::uint64_t max_page_table_bytes_;
  bool has_logged_ = false;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable stopped_;
  bool is_stopping_ = false;
  Status status_;
};

Result<std::unique_ptr<ArenaRegistration>> ArenaRegistration::start(
    const Context& context, std::shared_ptr<const Mapping> arena, const Settings& settings) {
  const auto state = std::make_shared<State>(context, std::move(arena), settings);
  TIFFIN_LET(thread, start_thread("tiffin-register", [state] { state->run(); }));
  thread.detach();
  return std::unique_ptr<ArenaRegistration>(new ArenaRegistration(state));
}

ArenaRegistration::~ArenaRegistration() { state_->stop(); }

HostMemory ArenaRegistration::memory() const { return {state_->arena->data(), state_->part_bytes}; }

std::span<const std::byte> ArenaRegistration::registered_part(const std::byte* address) const {
  const std::size_t number = state_->number_of(address);
  return state_->is_registered[number] ? state_->part(number) : std::span<std::byte>();
}

void ArenaRegistration::prefer(const std::byte* address) {
  state_->preferred = state_->number_of(address);
}

std::uint64_t ArenaRegistration::registered_bytes() const { return state_->registered_bytes; }

std::uint64_t ArenaRegistration::page_table_bytes() const { return state_->page_table_bytes; }

Status ArenaRegistration::status() const { return state_->status(); }

}  // namespace tiffin::gpu
