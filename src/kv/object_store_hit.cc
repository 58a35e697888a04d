#include "kv/object_store_hit.h"

#include <cmath>
#include <limits>

#include "client/object_store_reads.h"

namespace tiffin::kv {

Status check_prefill_rate(double tokens_per_second) {
  if (std::isfinite(tokens_per_second) && tokens_per_second >= 0) return {};
  return invalid("the prefill rate is {}; give tokens per second, or 0 if it is unknown",
                 tokens_per_second);
}

Result<std::uint64_t> start_object_store_hit(const client::Call& call, const Layout& layout,
                                             PresenceCache& presence, Bounds hit,
                                             double prefill_rate, const BlockFilter& is_present) {
  if (!presence.has_found_in_object_store()) return hit.stop;
  presence.use_object_store_until(0);
  const std::uint64_t local_end = longest_hit(layout, hit, is_present);
  // Half of a hit may still fit into the node's memory, or into the time.
  constexpr unsigned kAttempts = 4;
  for (unsigned attempt = 0; attempt < kAttempts; ++attempt) {
    presence.use_object_store_until(hit.stop);
    hit.stop = longest_hit(layout, hit, is_present);
    if (hit.stop <= local_end) break;
    const auto gained_tokens = static_cast<double>(hit.stop - local_end);
    const std::chrono::duration<double> prefill_time(
        prefill_rate > 0 ? gained_tokens / prefill_rate : std::numeric_limits<double>::max());
    const std::vector<Digest> keys = presence.object_store_keys(hit);
    TIFFIN_LET(is_started, client::start_object_store_load(call, keys, prefill_time));
    if (is_started) return hit.stop;
    hit.stop = align_down(layout, (local_end + hit.stop) / 2);
  }
  presence.use_object_store_until(0);
  TIFFIN_TRY(presence.status());
  return local_end;
}

}  // namespace tiffin::kv
