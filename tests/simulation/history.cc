#include "history.h"

#include <array>
#include <cstring>

namespace tiffin::simulation {

std::string Operation::text() const {
  constexpr std::array kKinds{"put", "get", "remove", "unpin", "invalidate", "flush"};
  constexpr std::array kOutcomes{"unknown", "yes", "no"};
  std::string details;
  if (kind == Kind::kPut) {
    details = fmt::format(" #{}{}{} replicas={}", value, overwrite ? " overwrite" : "",
                          is_hard_pin ? " hard" : "", replicas);
  } else if (kind == Kind::kGet && outcome == Outcome::kYes) {
    details = fmt::format(" #{}", value);
  }
  return fmt::format("[{} {}{} on host {}, {:.6f} to {:.6f}: {}]",
                     kKinds.at(static_cast<std::size_t>(kind)), key.text(), details, host,
                     seconds_of(begin), end == Time::max() ? 0 : seconds_of(end),
                     kOutcomes.at(static_cast<std::size_t>(outcome)));
}

std::string History::value_of(ValueId id) const {
  constexpr std::uint64_t kCompressibleMask = 0x0303'0303'0303'0303;
  std::string bytes(operations[id].size, '\0');
  std::uint64_t word = id;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof word) {
    const std::uint64_t stored = at > 0 && id % 2 == 1 ? word & kCompressibleMask : word;
    std::memcpy(&bytes[at], &stored, std::min(sizeof stored, bytes.size() - at));
    word = (word + 1) * 0x9e37'79b9'7f4a'7c15;
  }
  return bytes;
}

}  // namespace tiffin::simulation
