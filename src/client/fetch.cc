#include "client/fetch.h"

#include <algorithm>

#include "client/numa_preference.h"
#include "client/remote_reads.h"
#include "client/split_for_frames.h"

namespace tiffin::client {
namespace {

// A call requests this much at once, which is enough to keep several drives busy.
constexpr std::uint64_t kWindowBytes = 64 * kMiB;
constexpr std::size_t kWindowValues = 1024;

// Waits until some values of `window` have arrived or are lost, and moves them to those lists.
Status await_some(const Call& call, Lookup& lookup, std::vector<std::size_t>& window,
                  std::vector<std::size_t>& arrived, std::vector<std::size_t>& lost) {
  wire::Fetch request{.slots = {}, .preferred_numa_node = preferred_numa_node(call)};
  for (const std::size_t i : window) request.slots.push_back(lookup[i].slot);
  CancelGuard cancel_guard(call.session());
  // The text names what the call was waiting for, in the error message of a timeout.
  TIFFIN_LET(reply,
             call.session().channel().send_request(
                 cancel_guard.id(), request, call.deadline(),
                 "the disk, or for memory to read into; check the drive, or close some views"));
  cancel_guard.dismiss();
  if (reply.outcomes.size() != window.size()) return Channel::malformed_reply();
  std::vector<std::size_t> pending;
  for (std::size_t item_index = 0; item_index < window.size(); ++item_index) {
    if (reply.outcomes[item_index] == wire::Outcome::kNo) {
      lookup.release(window[item_index]);
      lost.push_back(window[item_index]);
    } else {
      (lookup.poll_in_memory(window[item_index]) ? arrived : pending).push_back(window[item_index]);
    }
  }
  window = std::move(pending);
  return {};
}

}  // namespace

Status fetch(Call& call, Lookup& lookup, std::vector<std::size_t> key_indices,
             const std::function<Status(std::span<const std::size_t>)>& use) {
  const auto deliver = [&] {
    // Counts as a hit for the eviction policy.
    for (const std::size_t i : key_indices) lookup.report_use(i);
    return use(key_indices);
  };
  std::vector<std::size_t> on_disk;
  std::vector<std::size_t> remote;
  std::erase_if(key_indices, [&](std::size_t i) {
    if (lookup[i].is_on_disk()) on_disk.push_back(i);
    if (lookup.is_remote(i)) remote.push_back(i);
    return lookup[i].is_on_disk() || lookup.is_remote(i);
  });
  TIFFIN_TRY(deliver());

  std::vector<std::size_t> window;
  std::vector<std::size_t> lost;
  for (auto next = on_disk.begin(); next != on_disk.end() || !window.empty();) {
    std::uint64_t bytes = 0;
    for (const std::size_t i : window) bytes += lookup[i].size;
    for (; next != on_disk.end() && bytes < kWindowBytes && window.size() < kWindowValues; ++next) {
      window.push_back(*next);
      bytes += lookup[*next].size;
    }
    // Time spent reading does not count against the caller's timeout, up to an allowance for these
    // bytes. The unused part is taken back afterwards, so that fast reads do not lengthen the
    // timeout.
    const Time start = Clock::now();
    call.extend(transfer_allowance(bytes));
    key_indices.clear();
    TIFFIN_TRY(await_some(call, lookup, window, key_indices, lost));
    call.extend(std::min(Clock::now() - start, transfer_allowance(bytes)) -
                transfer_allowance(bytes));
    TIFFIN_TRY(deliver());
  }

  // Other nodes may have replicas of the values that the disk has lost.
  TIFFIN_TRY(lookup.find_elsewhere(lost));
  std::ranges::copy_if(lost, std::back_inserter(remote),
                       [&](std::size_t i) { return lookup.is_remote(i); });

  for (auto next = remote.begin(); next != remote.end();) {
    key_indices.clear();
    for (std::uint64_t bytes = 0; next != remote.end() && bytes < kWindowBytes; ++next) {
      key_indices.push_back(*next);
      bytes += lookup[*next].size;
    }
    // Reads the values from other nodes into local buffers. Those that fail become misses.
    TIFFIN_TRY(stage_remotely(call, lookup, key_indices));
    std::erase_if(key_indices, [&](std::size_t i) { return !lookup[i]; });
    TIFFIN_TRY(deliver());
  }
  return {};
}

void read_ahead(const Call& call, std::span<const shm::Slot> slots) {
  for (const std::span<const shm::Slot> part : split_for_frames(slots)) {
    call.session().channel().send(wire::ReadAhead{{part.begin(), part.end()}});
  }
}

}  // namespace tiffin::client
