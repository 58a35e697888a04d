#include "client/transfer_tasks.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <numeric>

#include "util/thread.h"
#include "util/thread_pool.h"

namespace tiffin::client {

Status run_transfer_tasks(Session& session, Deadline& deadline, std::span<TransferTask> tasks) {
  TIFFIN_TRY(session.refresh_secret(deadline));
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> cancelled = false;
  const auto is_cancelled = [&] {
    const bool is_caller = std::this_thread::get_id() == caller;
    if (session.is_closed() ||
        (is_caller ? deadline.is_cancelled() : deadline.stop().stop_requested())) {
      cancelled = true;
    }
    return cancelled.load();
  };
  const Time start = Clock::now();
  in_parallel(
      tasks.size(),
      [&](std::size_t number) {
        TransferTask& task = tasks[number];
        task.outcome = session.connection_pool().with_connection(
            task.address, {deadline.expiry(), task.idle_timeout, is_cancelled}, task.exchange);
      },
      is_cancelled);
  if (cancelled) return Deadline::cancelled();
  std::uint64_t moved = 0;
  for (const TransferTask& task : tasks) moved += task.outcome.ok() ? task.bytes : 0;
  deadline.extend(std::min(Clock::now() - start, transfer_allowance(moved)));
  return {};
}

std::uint64_t bytes_per_stream(const Session& session, std::uint64_t total) {
  constexpr std::uint64_t kMinBytesPerStream = kMiB;
  constexpr unsigned kMaxDefaultStreams = 4;
  const unsigned chosen = session.options().streams;
  // Each stream also keeps a core busy in the kernel.
  const std::uint64_t streams =
      chosen != 0 ? chosen : std::clamp(usable_cores() / 2, 1U, kMaxDefaultStreams);
  return std::max(divide_up(total, streams), kMinBytesPerStream);
}

std::vector<std::size_t> split_across_streams(const Session& session,
                                              std::span<const std::uint64_t> sizes) {
  const std::uint64_t share = bytes_per_stream(session, std::reduce(sizes.begin(), sizes.end()));
  std::vector<std::size_t> ends;
  for (std::size_t i = 0, first = 0, bytes = 0; i < sizes.size(); ++i) {
    bytes += sizes[i];
    if (bytes < share && i + 1 - first < wire::kMaxListItems && i + 1 < sizes.size()) continue;
    ends.push_back(first = i + 1);
    bytes = 0;
  }
  return ends;
}

Result<std::shared_ptr<std::byte>> allocate_staging(std::uint64_t bytes) {
  // Huge pages avoid most of a large buffer's page faults.
  const std::uint64_t unit = bytes >= 2 * kHugePageBytes ? kHugePageBytes : kGranuleBytes;
  const std::uint64_t size = round_up(bytes, unit);
  auto* const memory = static_cast<std::byte*>(std::aligned_alloc(unit, size));
  if (memory == nullptr) {
    return fail(Code::kUnavailable, "cannot allocate {} for a transfer; ask for less at once",
                format_size(bytes));
  }
  if (unit == kHugePageBytes) ::madvise(memory, size, MADV_HUGEPAGE);
  return std::shared_ptr<std::byte>(memory, [](std::byte* unused) { std::free(unused); });
}

}  // namespace tiffin::client
