// Mooncake's error codes. A call that succeeds returns a length, a count or 0 instead.
#pragma once

#include <cstdint>
#include <vector>

namespace tiffin::mooncake {

using Codes = std::vector<std::int64_t>;

inline constexpr std::int64_t kNoSpace = -200;
inline constexpr std::int64_t kInvalid = -600;
inline constexpr std::int64_t kNotFound = -704;
inline constexpr std::int64_t kHasLease = -706;
inline constexpr std::int64_t kLeaseExpired = -707;
inline constexpr std::int64_t kTransferFailed = -800;
inline constexpr std::int64_t kUnreachable = -900;
inline constexpr std::int64_t kTimedOut = -901;

}  // namespace tiffin::mooncake
