#include "client/striped_reads.h"

#include <algorithm>

#include "util/kernels/region_cursor.h"

namespace tiffin::client {
namespace {

// A shorter stripe would take less time than waking a thread for it.
constexpr std::uint64_t kMinStripeBytes = 2 * kMiB;
// Stripes keep the alignment of the buffer, on which the speed of a GPU's copies depends.
constexpr std::uint64_t kStripeAlignment = 4 * kKiB;

}  // namespace

StripedReads::Stream& StripedReads::open_stream() {
  if (streams_.empty() || streams_.back().bytes >= share_ ||
      streams_.back().requests.size() == wire::kMaxListItems)
    streams_.emplace_back();
  return streams_.back();
}

void StripedReads::add(transport::ReadRequest& request, std::uint64_t value_size, bool may_stripe) {
  const std::uint64_t length = request.item.length(value_size);
  kernels::RegionCursor<std::byte> cursor(request.buffer);
  std::uint64_t done = 0;
  do {
    Stream& stream = open_stream();
    const std::uint64_t free_bytes =
        round_up(std::max(share_ - stream.bytes, kMinStripeBytes), kStripeAlignment);
    const std::uint64_t left = length - done;
    const std::uint64_t bytes =
        may_stripe && left >= free_bytes + kMinStripeBytes ? free_bytes : left;
    stream.bytes += bytes;
    if (bytes == length) return stream.requests.push_back(&request);

    Stripe& stripe = stripes_.emplace_back(Stripe{&request, request, {}});
    for (std::uint64_t taken = 0; taken < bytes;)
      taken += stripe.buffer.emplace_back(cursor.next(bytes - taken)).size();
    stripe.request.buffer = stripe.buffer;
    transport::Read::Item& item = stripe.request.item;
    item.offset += done;
    item.buffer_bytes = bytes;
    item.needs_whole_value = false;
    item.striped_size = value_size;
    item.is_later_stripe = done > 0;
    stream.requests.push_back(&stripe.request);
    done += bytes;
  } while (done < length);
}

void StripedReads::join() {
  for (auto first = stripes_.begin(); first != stripes_.end();) {
    const auto end = std::find_if(first, stripes_.end(),
                                  [&](const Stripe& each) { return each.whole != first->whole; });
    if (std::all_of(first, end, [&](const Stripe& each) {
          return each.request.size == each.request.item.striped_size &&
                 each.request.value_id == first->request.value_id;
        })) {
      first->whole->size = first->request.size;
      first->whole->element_bytes = first->request.element_bytes;
    }
    first = end;
  }
}

}  // namespace tiffin::client
