#include "client/fetch.h"

#include <algorithm>

#include "client/numa_preference.h"
#include "client/parts.h"
#include "client/remote_reads.h"

namespace tiffin::client {
namespace {

// A call requests this much at once, which is enough to keep several drives busy.
constexpr std::uint64_t kWindowBytes = 64 * kMiB;
constexpr std::size_t kWindowValues = 1024;

// Waits until some values of `window` have arrived or are lost, and moves the former to `arrived`.
Status await_some(const Call& call, Lookup& lookup, std::vector<std::size_t>& window,
                  std::vector<std::size_t>& arrived) {
  wire::Fetch request{.slots = {}, .preferred_numa_node = preferred_numa_node(call)};
  for (const std::size_t i : window) request.slots.push_back(lookup[i].slot);
  Claim claim(call.connection());
  TIFFIN_LET(reply,
             call.connection().channel().ask(
                 claim.id(), request, call.deadline(),
                 "the disk, or for memory to read into; check the drive, or close some views"));
  claim.keep();
  if (reply.outcomes.size() != window.size()) return Channel::malformed_answer();
  std::vector<std::size_t> pending;
  for (std::size_t row = 0; row < window.size(); ++row) {
    if (reply.outcomes[row] == wire::Outcome::kNo) {
      lookup.release(window[row]);
    } else {
      (lookup.has_arrived(window[row]) ? arrived : pending).push_back(window[row]);
    }
  }
  window = std::move(pending);
  return {};
}

}  // namespace

Status fetch(Call& call, Lookup& lookup, std::vector<std::size_t> positions,
             const std::function<Status(std::span<const std::size_t>)>& use) {
  const auto hand_over = [&] {
    for (const std::size_t i : positions) lookup.report_use(i);
    return use(positions);
  };
  std::vector<std::size_t> on_disk;
  std::vector<std::size_t> elsewhere;
  std::erase_if(positions, [&](std::size_t i) {
    if (lookup[i].is_on_disk()) on_disk.push_back(i);
    if (lookup.is_elsewhere(i)) elsewhere.push_back(i);
    return lookup[i].is_on_disk() || lookup.is_elsewhere(i);
  });
  TIFFIN_TRY(hand_over());

  std::vector<std::size_t> window;
  for (auto next = on_disk.begin(); next != on_disk.end() || !window.empty();) {
    std::uint64_t bytes = 0;
    for (const std::size_t i : window) bytes += lookup[i].size;
    for (; next != on_disk.end() && bytes < kWindowBytes && window.size() < kWindowValues; ++next) {
      window.push_back(*next);
      bytes += lookup[*next].size;
    }
    // Extends the deadline by the window's allowance, and then takes back the unused part.
    const Time start = Clock::now();
    call.extend(allowance_for(bytes));
    positions.clear();
    TIFFIN_TRY(await_some(call, lookup, window, positions));
    call.extend(std::min(Clock::now() - start, allowance_for(bytes)) - allowance_for(bytes));
    TIFFIN_TRY(hand_over());
  }

  for (auto next = elsewhere.begin(); next != elsewhere.end();) {
    positions.clear();
    for (std::uint64_t bytes = 0; next != elsewhere.end() && bytes < kWindowBytes; ++next) {
      positions.push_back(*next);
      bytes += lookup[*next].size;
    }
    TIFFIN_TRY(stage_remotely(call, lookup, positions));
    std::erase_if(positions, [&](std::size_t i) { return !lookup[i]; });
    TIFFIN_TRY(hand_over());
  }
  return {};
}

void read_ahead(const Call& call, std::span<const index::Slot> slots) {
  for (const std::span<const index::Slot> part : parts_of(slots)) {
    call.connection().channel().tell(wire::ReadAhead{{part.begin(), part.end()}});
  }
}

}  // namespace tiffin::client
