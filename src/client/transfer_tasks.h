// Runs a call's network transfers in parallel, and prepares values for them.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "client/session.h"

namespace tiffin::client {

struct TransferTask {
  std::string address;
  Clock::duration idle_timeout = kMaxTimeout;  // The longest time without progress.
  std::uint64_t bytes = 0;
  std::function<Status(transport::Connection&)> exchange;
  Status outcome;
};

// Fails only if the call is cancelled, or its own node does not answer. The time spent on transfers
// extends the deadline.
Status run_transfer_tasks(Session& session, Deadline& deadline, std::span<TransferTask> tasks);

// Returns the share of `total` bytes for each parallel connection to a node that is worth using.
std::uint64_t bytes_per_stream(const Session& session, std::uint64_t total);
// Splits values of these sizes into consecutive groups, one for each such connection. Returns the
// end index of each group.
std::vector<std::size_t> split_across_streams(const Session& session,
                                              std::span<const std::uint64_t> sizes);

// Whether the runs are long enough for a socket to transfer them efficiently.
template <class Byte>
bool is_socket_friendly(std::span<const BasicRegion<Byte>> regions) {
  constexpr std::size_t kMinRunBytes = 512;
  return std::ranges::none_of(regions, [](const BasicRegion<Byte>& region) {
    return region.runs > 1 && region.run_bytes < kMinRunBytes;
  });
}

Result<std::shared_ptr<std::byte>> allocate_staging(std::uint64_t bytes);

}  // namespace tiffin::client
