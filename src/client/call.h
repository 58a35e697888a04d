// Call holds the session, scope and deadline of one client call, and records its result.
#pragma once

#include <memory>

#include "client/session.h"
#include "util/kernels/copy.h"
#include "util/key.h"

namespace tiffin::client {

using gpu::Direction;
using shm::LookupResult;
using shm::Operation;

class Call {
 public:
  // Connects if necessary, and waits for the GPU's earlier work. `client` must outlive the call.
  static Result<Call> begin(const Client& client, const CallOptions& options, std::size_t keys = 0);

  // Starts a call on an existing session, such as the commit of a reservation.
  static Call resume(std::shared_ptr<Session> session, const CallOptions& options);

  const Scope& scope() const { return scope_; }
  const Deadline& deadline() const { return deadline_; }
  Deadline& deadline() { return deadline_; }
  Session& session() const { return *session_; }
  // Null if the caller's buffers are in host memory.
  gpu::Device* device() const { return device_; }
  // Requires a device.
  gpu::HostAccess& host_access() const { return *host_access_; }
  const std::shared_ptr<Session>& shared_session() const { return session_; }

  template <class Request>
  Result<typename Request::Reply> send_request(const Request& request) const {
    is_fast_ = false;
    Channel& channel = session_->channel();
    if constexpr (requires { request.budget_ms; }) {
      Request budgeted = request;
      budgeted.budget_ms = deadline_.budget_ms();
      return channel.send_request(channel.new_id(), budgeted, deadline_);
    } else {
      return channel.send_request(channel.new_id(), request, deadline_);
    }
  }

  void extend(Clock::duration time) {
    deadline_.extend(time);
    is_fast_ = false;
  }

  void count_reads(const shm::ReadCounters& counts) const {
    session_->count_reads(scope_.namespace_name, counts);
  }
  // Counts the call, with its duration or its error.
  template <class T>
  void record_result(Operation operation, const Result<T>& result) const {
    count(operation, result.ok() ? partial_failure_ : result.error().code);
  }
  // A batch counts as failed if any of its keys did.
  template <class T>
  void record_result(Operation operation, const Batch<T>& batch) const {
    Code failure = batch.ok() ? partial_failure_ : batch.error().code;
    for (std::size_t i = 0; failure == shm::kNoFailure && i < batch->size(); ++i) {
      if (!(*batch)[i].ok()) failure = (*batch)[i].error().code;
    }
    count(operation, failure);
  }
  // Records the result and returns it. The fastest calls avoid this, because it costs a move.
  template <class T>
  Result<T> finish(Operation operation, Result<T> result) const {
    record_result(operation, result);
    return result;
  }
  // Makes the call count as failed, even if its result is not an error.
  void record_partial_failure(Code code) { partial_failure_ = code; }

 private:
  Call(std::shared_ptr<Session> session, const Scope& scope, Deadline deadline)
      : session_(std::move(session)), scope_(scope), deadline_(std::move(deadline)) {}

  Status prepare_gpu(const Gpu& gpu);
  void count(Operation operation, Code failure) const {
    const bool is_read = operation == Operation::kGet || operation == Operation::kExists;
    if (!is_read || !is_fast_ || failure != shm::kNoFailure)
      return record_duration(operation, failure, 0);
    if (const std::uint64_t calls = session_->reader().count_fast_read(operation); calls != 0)
      record_duration(operation, failure, calls);
  }
  void record_duration(Operation operation, Code failure, std::uint64_t sampled_from) const;

  std::shared_ptr<Session> session_;
  gpu::Device* device_ = nullptr;
  gpu::HostAccess* host_access_ = nullptr;
  Scope scope_;
  Deadline deadline_;
  Code partial_failure_ = shm::kNoFailure;
  // Whether the call has few keys, and has neither waited for the node nor copied much.
  mutable bool is_fast_ = false;
};

// Provides the id for a request that leaves state on the node, such as a reservation. Unless
// dismissed, the destructor sends a Cancel, which works even before the node reads the request.
class CancelGuard {
 public:
  explicit CancelGuard(Session& session) : channel_(session.channel()), id_(channel_.new_id()) {}
  CancelGuard(const CancelGuard&) = delete;
  CancelGuard& operator=(const CancelGuard&) = delete;
  ~CancelGuard() {  // NOLINT(bugprone-exception-escape): its Results are checked.
    if (!dismissed_) channel_.send(wire::Cancel{id_});
  }

  std::uint64_t id() const { return id_; }
  void dismiss() { dismissed_ = true; }

 private:
  Channel& channel_;
  std::uint64_t id_;
  bool dismissed_ = false;
};

template <class T>
Result<T> single_result(Batch<T> batch) {
  if (!batch.ok()) return batch.error();
  return std::move(batch->front());
}

// Returns the indices of the valid keys, and stores the others' errors in `results`.
template <class T>
std::vector<std::size_t> check_keys(Keys keys, std::vector<Result<T>>& results) {
  std::vector<std::size_t> valid;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (const Status checked = check_key(keys[i]); checked.ok()) {
      valid.push_back(i);
    } else {
      results[i] = checked.error();
    }
  }
  return valid;
}

template <class Byte>
std::uint64_t size_of(std::span<const BasicRegion<Byte>> regions) {
  std::uint64_t size = 0;
  for (const BasicRegion<Byte>& region : regions) size += region.size();
  return size;
}

}  // namespace tiffin::client
