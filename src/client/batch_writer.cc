#include "client/batch_writer.h"

#include "client/pipelined_put.h"
#include "client/remote_writes.h"
#include "client/reserve.h"
#include "client/split_for_frames.h"

namespace tiffin::client {
namespace {

using wire::Outcome;

// The first window is small, so that the GPU starts soon. The largest one fills the GPU's queue,
// which hides the node's round trips for that long.
constexpr std::uint64_t kFirstWindowBytes = 8 * kMiB;
constexpr std::uint64_t kMaxWindowBytes = gpu::CopyQueue::kMaxBytesInFlight;

static_assert(kMaxAtomicKeys <= wire::kMaxListItems);

Status check_atomic_put(const Call& call, std::span<const PutItem> items) {
  if (items.size() > kMaxAtomicKeys) {
    return invalid("an atomic put has {} keys and the limit is {}; split it", items.size(),
                   kMaxAtomicKeys);
  }
  std::uint64_t total = 0;
  for (const PutItem& item : items) total += footprint(size_of(item.value));
  if (total > call.session().capacity()) {
    return invalid(
        "an atomic put needs {} bytes and the whole store has {}; split it, or give the "
        "node more memory",
        total, call.session().capacity());
  }
  return {};
}

}  // namespace

BatchWriter::BatchWriter(Call& call, wire::Reserve request)
    : call_(call),
      request_(std::move(request)),
      may_wait_(request_.wait),
      // Pipelining changes `wait`, which must reach the replicas as the caller set it.
      is_pipelined_(request_.is_filled_by_gpu && !request_.atomic && request_.replicas == 1),
      window_bytes_(is_pipelined_ ? kFirstWindowBytes : UINT64_MAX) {}

wire::Reserve::Item BatchWriter::wire_item(std::size_t i) const {
  return {item(i).key, item(i).parent, size_of(item(i).value)};
}

Status BatchWriter::add(std::span<const PutItem> items) {
  if (request_.atomic) TIFFIN_TRY(check_atomic_put(call_, items));
  items_ = items;
  first_item_ = results_.size();
  results_.resize(first_item_ + items.size());
  const std::span<Result<bool>> results = std::span(results_).subspan(first_item_);
  std::vector<std::size_t> valid;
  valid.reserve(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) {
    const Status checked = check_item(call_, wire_item(first_item_ + i));
    if (checked.ok()) {
      valid.push_back(i);
    } else if (request_.atomic) {
      return checked.error();
    } else {
      results[i] = checked.error();
    }
  }
  if (valid.size() > 1 && call_.session().is_local() && call_.device() == nullptr &&
      !request_.atomic && request_.replicas == 1 && !out_of_time_)
    TIFFIN_TRY(PipelinedPut(call_, request_, items, results).run(valid));
  for (std::size_t& i : valid) i += first_item_;
  for (const std::span<std::size_t> part : split_for_frames(std::span(valid))) {
    for (std::vector<std::size_t> left(part.begin(), part.end()); !left.empty();) {
      TIFFIN_TRY(store_next_window(left));
    }
  }
  if (is_pipelined_) window_bytes_ = std::min(2 * window_bytes_, kMaxWindowBytes);
  return {};
}

Batch<bool> BatchWriter::finish() {
  TIFFIN_TRY(commit_open_window());
  if (request_.atomic && !results_.empty() && !results_[0].ok()) return results_[0].error();
  return std::move(results_);
}

// Stores the items of `left` that fit, and leaves the others in `left`.
Status BatchWriter::store_next_window(std::vector<std::size_t>& left) {
  if (out_of_time_) {
    fail_as_full(std::exchange(left, {}));
    return {};
  }
  request_.items.clear();
  for (const std::size_t i : left) request_.items.push_back(wire_item(i));
  // The open window may occupy the very space that this request would wait for.
  request_.wait = may_wait_ && !open_;
  auto window = std::make_unique<Window>(call_);
  const Time requested_at = Clock::now();
  TIFFIN_LET(reply, reserve_space(call_, window->cancel_guard, request_));
  const Clock::duration waited = Clock::now() - requested_at;

  plan_.clear();
  std::vector<std::size_t> deferred;
  Session& session = call_.session();
  for (std::size_t item_index = 0; item_index < left.size(); ++item_index) {
    const wire::ReserveReply::Item& grant = reply.items[item_index];
    if (grant.outcome == Outcome::kYes) {
      const std::uint64_t size = request_.items[item_index].size;
      if (session.is_local())
        plan_.gather(session.writable_bytes(grant.offset, size).data(),
                     item(left[item_index]).value);
      window->bytes += size;
      window->granted.push_back(left[item_index]);
    } else if (grant.outcome != Outcome::kNo) {
      deferred.push_back(left[item_index]);
    }
  }
  if (deferred.size() == left.size()) {
    if (open_) return commit_open_window();
    fail_as_full(std::exchange(left, {}));
    return {};
  }
  left = std::move(deferred);
  // Waiting while the disk frees space bit by bit is progress, so it extends the deadline.
  call_.extend(std::min(waited, transfer_allowance(window->bytes)));
  if (window->granted.empty()) {
    window->cancel_guard.dismiss();
    return {};
  }
  TIFFIN_TRY(fill(*window));
  TIFFIN_TRY(commit_open_window());
  open_ = std::move(window);
  return is_pipelined_ && left.empty() ? Status() : commit_open_window();
}

Status BatchWriter::fill(Window& window) {
  if (call_.session().is_local()) return window.copier.start(plan_);
  std::vector<std::span<const Source>> values;
  for (const std::size_t i : window.granted) values.push_back(item(i).value);
  return write_remotely(call_, window.cancel_guard.id(), values);
}

Status BatchWriter::commit_open_window() {
  const std::unique_ptr<Window> window = std::move(open_);
  if (!window) return {};
  TIFFIN_TRY(window->copier.finish());
  TIFFIN_LET(reply,
             commit(call_, window->cancel_guard.id(), window->bytes * (request_.replicas - 1U)));
  if (reply.outcomes.size() != window->granted.size()) return Channel::malformed_reply();
  window->cancel_guard.dismiss();
  for (std::size_t item_index = 0; item_index < window->granted.size(); ++item_index) {
    results_[window->granted[item_index]] = reply.outcomes[item_index] == Outcome::kYes;
  }
  return {};
}

void BatchWriter::fail_as_full(const std::vector<std::size_t>& indices) {
  for (const std::size_t i : indices)
    results_[i] = no_space_error(item(i).key, size_of(item(i).value));
  call_.record_partial_failure(Code::kStoreFull);
  out_of_time_ = may_wait_;
  request_.reject_children = true;
}

}  // namespace tiffin::client
