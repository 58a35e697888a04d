// Runs a call's transfers over the network side by side.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "client/connection.h"

namespace tiffin::client {

struct Errand {
  std::string address;
  Clock::duration silence = kMaxTimeout;  // After this the node is given up on.
  std::uint64_t bytes = 0;
  std::function<Status(net::Link&)> exchange;
  Status outcome;
};

// Fails only if the call is cancelled. Credits the deadline with the time that moving took.
Status run_errands(Connection& connection, Deadline& deadline, std::span<Errand> errands);

// Cuts values of these sizes into runs, one for each stream that pays. Gives where each run ends.
std::vector<std::size_t> cut_for_streams(const Connection& connection,
                                         std::span<const std::uint64_t> sizes);

// Whether a socket is fast enough with runs as short as these.
template <class Byte>
bool suits_socket(std::span<const BasicRegion<Byte>> regions) {
  constexpr std::size_t kShortestRun = 512;
  return std::ranges::none_of(regions, [](const BasicRegion<Byte>& region) {
    return region.runs > 1 && region.run_bytes < kShortestRun;
  });
}

// Private memory for a copy of some values.
Result<std::shared_ptr<std::byte>> make_staging(std::uint64_t bytes);

}  // namespace tiffin::client
