#include "client/read_through.h"

#include <algorithm>

#include "client/fetch.h"
#include "protocol/wire/block_messages.h"

namespace tiffin::client {
namespace {

// Each window is one request, and one connection to each of its sources. The node works on the
// next windows while the client copies the current one.
constexpr std::size_t kPullWindowsInFlight = 4;
constexpr std::uint64_t kPullWindowBytes = 32 * kMiB;
constexpr std::size_t kPullWindowBlocks = 1024;
constexpr std::chrono::seconds kMaxPullWait{10};

struct PullWindow {
  std::span<const BlockToPull> blocks;
  std::uint64_t bytes = 0;
};

// Ranks that load the same blocks get the same windows, so each waits for one request of another.
std::vector<PullWindow> split_into_windows(const Call& call, const Lookup& lookup,
                                           std::span<const BlockToPull> blocks) {
  const std::uint64_t limit =
      std::min(kPullWindowBytes, call.session().capacity() / (4 * kPullWindowsInFlight));
  std::vector<PullWindow> windows;
  while (!blocks.empty()) {
    std::size_t count = 0;
    std::uint64_t bytes = 0;
    while (count < std::min(blocks.size(), kPullWindowBlocks) && bytes < limit)
      bytes += lookup[blocks[count++].key_index].size;
    windows.push_back({blocks.first(count), bytes});
    blocks = blocks.subspan(count);
  }
  return windows;
}

// Returns when to stop waiting for the node. That leaves at least half of the call's time.
Deadline pull_deadline(const Call& call, const PullWindow& window) {
  const Clock::duration left = call.deadline().expiry() - Clock::now();
  const Clock::duration wait = std::min<Clock::duration>(left / 4, kMaxPullWait) +
                               transfer_allowance(kPullWindowsInFlight * window.bytes);
  Deadline deadline = call.deadline();
  deadline.extend(std::min(wait, left / 2) - left);
  return deadline;
}

wire::PullBlocks pull_request(const Call& call, Lookup& lookup, const PullWindow& window,
                              bool wait) {
  wire::PullBlocks request{.namespace_name = call.scope().namespace_name,
                           .wait = wait,
                           .budget_ms = pull_deadline(call, window).budget_ms()};
  std::map<std::uint32_t, std::uint32_t> numbers;
  for (const auto& [key_index, parent] : window.blocks) {
    const std::uint32_t replica = lookup.replicas(key_index).front();
    const auto [number, is_new] =
        numbers.try_emplace(replica, static_cast<std::uint32_t>(numbers.size()));
    if (is_new) request.nodes.push_back(lookup.node(replica));
    request.items.push_back(
        {lookup.key(key_index), parent, lookup[key_index].size, number->second});
  }
  return request;
}

// Passes the window's blocks that the node now has to `use`.
Status use_local_copies(Call& call, const Lookup& lookup, const PullWindow& window,
                        const std::function<Status(std::span<const StagedValue>)>& use) {
  std::vector<std::string_view> keys;
  for (const BlockToPull& block : window.blocks) keys.push_back(lookup.key(block.key_index));
  Lookup local(call, Lookup::Mode::kReference);
  TIFFIN_TRY(local.run_local(keys));
  std::vector<std::size_t> found;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (local[i].size == lookup[window.blocks[i].key_index].size) found.push_back(i);
  }
  return fetch(call, local, std::move(found), [&](std::span<const std::size_t> ready) -> Status {
    std::vector<StagedValue> values;
    for (const std::size_t i : ready)
      values.push_back({window.blocks[i].key_index, local.bytes(i)});
    TIFFIN_TRY(use(values));
    for (const std::size_t i : ready) local.release(i);
    return {};
  });
}

}  // namespace

Status read_through_node(Call& call, Lookup& lookup, std::span<const BlockToPull> blocks,
                         const std::function<Status(std::span<const StagedValue>)>& use) {
  Channel& channel = call.session().channel();
  const std::vector<PullWindow> windows = split_into_windows(call, lookup, blocks);
  for (std::size_t next = 0, requested = 0; next < windows.size(); ++next) {
    for (; requested < std::min(next + kPullWindowsInFlight, windows.size()); ++requested) {
      if (windows.size() > 1) channel.send(pull_request(call, lookup, windows[requested], false));
    }
    const PullWindow& window = windows[next];
    const Time start = Clock::now();
    const Result<wire::NumberReply> pulled = channel.send_request(
        channel.new_id(), pull_request(call, lookup, window, true), pull_deadline(call, window));
    if (!pulled.ok()) return pulled.error().code == Code::kCancelled ? pulled.error() : Status();
    call.extend(std::min(Clock::now() - start, transfer_allowance(window.bytes)));
    TIFFIN_TRY(use_local_copies(call, lookup, window, use));
  }
  return {};
}

}  // namespace tiffin::client
