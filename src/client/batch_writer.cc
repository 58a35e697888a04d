#include "client/batch_writer.h"

#include "client/copier.h"
#include "client/pipelined_put.h"
#include "client/remote_writes.h"
#include "client/reserve.h"
#include "client/split_for_frames.h"

namespace tiffin::client {
namespace {

using wire::Outcome;

static_assert(kMaxAtomicKeys <= wire::kMaxListItems);

Status check_atomic_put(const Call& call, const PutBatch& batch) {
  if (batch.size() > kMaxAtomicKeys) {
    return invalid("an atomic put has {} keys and the limit is {}; split it", batch.size(),
                   kMaxAtomicKeys);
  }
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < batch.size(); ++i) total += footprint(batch.item(i).size);
  if (total > call.session().capacity()) {
    return invalid(
        "an atomic put needs {} bytes and the whole store has {}; split it, or give the "
        "node more memory",
        total, call.session().capacity());
  }
  return {};
}

}  // namespace

Batch<bool> BatchWriter::run() {
  if (request_.atomic) TIFFIN_TRY(check_atomic_put(call_, batch_));
  std::vector<std::size_t> valid;
  valid.reserve(batch_.size());
  for (std::size_t i = 0; i < batch_.size(); ++i) {
    const Status checked = check_item(call_, batch_.item(i));
    if (checked.ok()) {
      valid.push_back(i);
    } else if (request_.atomic) {
      return checked.error();
    } else {
      results_[i] = checked.error();
    }
  }
  if (valid.size() > 1 && call_.session().is_local() && !request_.atomic && request_.replicas == 1)
    TIFFIN_TRY(PipelinedPut(call_, request_, batch_, results_).run(valid));
  for (const std::span<std::size_t> part : split_for_frames(std::span(valid))) {
    for (std::vector<std::size_t> left(part.begin(), part.end()); !left.empty();) {
      TIFFIN_TRY(store_next_window(left));
    }
  }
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
  for (const std::size_t i : left) request_.items.push_back(batch_.item(i));
  CancelGuard cancel_guard(call_.session());
  const Time requested_at = Clock::now();
  TIFFIN_LET(reply, reserve_space(call_, cancel_guard, request_));
  const Clock::duration waited = Clock::now() - requested_at;

  std::vector<Grant> grants;
  std::vector<std::size_t> deferred;
  std::uint64_t bytes = 0;
  for (std::size_t position = 0; position < left.size(); ++position) {
    const wire::ReserveReply::Item& answer = reply.items[position];
    if (answer.outcome == Outcome::kYes) {
      grants.push_back({left[position], answer.offset});
      bytes += request_.items[position].size;
    } else if (answer.outcome != Outcome::kNo) {
      deferred.push_back(left[position]);
    }
  }
  if (deferred.size() == left.size()) {
    fail_as_full(std::exchange(left, {}));
    return {};
  }
  left = std::move(deferred);
  // Waiting while the disk frees space bit by bit is progress, so it extends the deadline.
  call_.extend(std::min(waited, transfer_allowance(bytes)));
  if (grants.empty()) {
    cancel_guard.dismiss();
    return {};
  }
  TIFFIN_TRY(call_.session().is_local() ? fill_locally(grants)
                                        : fill_remotely(cancel_guard.id(), grants));
  TIFFIN_LET(committed, commit(call_, cancel_guard.id(), bytes * (request_.replicas - 1U)));
  if (committed.outcomes.size() != grants.size()) return Channel::malformed_reply();
  cancel_guard.dismiss();
  for (std::size_t position = 0; position < grants.size(); ++position)
    results_[grants[position].item] = committed.outcomes[position] == Outcome::kYes;
  return {};
}

Status BatchWriter::fill_locally(std::span<const Grant> grants) {
  kernels::CopyPlan plan;
  std::vector<Source> scratch;
  for (const auto& [item, offset] : grants) {
    plan.gather(call_.session().writable_bytes(offset, batch_.item(item).size).data(),
                batch_.regions(item, scratch));
  }
  return copy(call_, plan, Direction::kToHost);
}

Status BatchWriter::fill_remotely(std::uint64_t reservation, std::span<const Grant> grants) {
  std::vector<std::vector<Source>> scratch(grants.size());
  std::vector<std::span<const Source>> values;
  for (std::size_t i = 0; i < grants.size(); ++i)
    values.push_back(batch_.regions(grants[i].item, scratch[i]));
  return write_remotely(call_, reservation, values);
}

void BatchWriter::fail_as_full(const std::vector<std::size_t>& indices) {
  for (const std::size_t i : indices)
    results_[i] = no_space_error(batch_.item(i).key, batch_.item(i).size);
  call_.record_partial_failure(Code::kStoreFull);
  out_of_time_ = request_.wait;
  request_.reject_children = true;
}

}  // namespace tiffin::client
