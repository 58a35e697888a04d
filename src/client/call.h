// Call holds the session, scope and deadline of one client call, and records its result.
#pragma once

#include <memory>

#include "client/connection.h"
#include "util/kernels/copy.h"
#include "util/key.h"

namespace tiffin::client {

using gpu::Direction;
using index::Fate;
using index::Operation;

class Call {
 public:
  // Connects if necessary, and waits for the GPU's earlier work. `client` must outlive the call.
  static Result<Call> begin(const Client& client, const CallOptions& options, std::size_t keys = 0);

  // Starts a call on an existing session, such as the commit of a reservation.
  static Call resume(std::shared_ptr<Connection> connection, const CallOptions& options);

  const Scope& scope() const { return scope_; }
  const Deadline& deadline() const { return deadline_; }
  Deadline& deadline() { return deadline_; }
  Connection& connection() const { return *connection_; }
  // Null if the caller's buffers are in host memory.
  gpu::Device* device() const { return device_; }
  // Requires a device.
  gpu::HostAccess& host_access() const { return *host_access_; }
  const std::shared_ptr<Connection>& shared_connection() const { return connection_; }

  template <class Request>
  Result<typename Request::Reply> ask(const Request& request) const {
    is_brief_ = false;
    Channel& channel = connection_->channel();
    if constexpr (requires { request.budget_ms; }) {
      Request budgeted = request;
      budgeted.budget_ms = deadline_.budget_ms();
      return channel.ask(channel.new_id(), budgeted, deadline_);
    } else {
      return channel.ask(channel.new_id(), request, deadline_);
    }
  }

  void extend(Clock::duration time) {
    deadline_.extend(time);
    is_brief_ = false;
  }

  // Counts the call, with its duration or its error.
  template <class T>
  void note_end(Operation operation, const Result<T>& result) const {
    count(operation, result.ok() ? shortfall_ : result.error().code);
  }
  // A batch counts as failed if any of its keys did.
  template <class T>
  void note_end(Operation operation, const Batch<T>& batch) const {
    Code failure = batch.ok() ? shortfall_ : batch.error().code;
    for (std::size_t i = 0; failure == index::kNoFailure && i < batch->size(); ++i) {
      if (!(*batch)[i].ok()) failure = (*batch)[i].error().code;
    }
    count(operation, failure);
  }
  // Records the result and returns it. The fastest calls avoid this, because it costs a move.
  template <class T>
  Result<T> finish(Operation operation, Result<T> result) const {
    note_end(operation, result);
    return result;
  }
  // Makes the call count as failed, even if its result is not an error.
  void note_shortfall(Code code) { shortfall_ = code; }

 private:
  Call(std::shared_ptr<Connection> connection, const Scope& scope, Deadline deadline)
      : connection_(std::move(connection)), scope_(scope), deadline_(std::move(deadline)) {}

  Status reach(const Gpu& gpu);
  void count(Operation operation, Code failure) const {
    const bool is_read = operation == Operation::kGet || operation == Operation::kExists;
    if (!is_read || !is_brief_ || failure != index::kNoFailure) return time(operation, failure, 0);
    if (const std::uint64_t calls = connection_->reader().count_brief(operation); calls != 0)
      time(operation, failure, calls);
  }
  void time(Operation operation, Code failure, std::uint64_t sampled_from) const;

  std::shared_ptr<Connection> connection_;
  gpu::Device* device_ = nullptr;
  gpu::HostAccess* host_access_ = nullptr;
  Scope scope_;
  Deadline deadline_;
  Code shortfall_ = index::kNoFailure;
  // The call has few keys, and has neither waited for the node nor copied much.
  mutable bool is_brief_ = false;
};

// Provides the id for a request that leaves state on the node, such as a reservation. Unless it is
// dismissed, its destructor sends a Cancel, which works even if the node has yet to read the
// request.
class Claim {
 public:
  explicit Claim(Connection& connection) : channel_(connection.channel()), id_(channel_.new_id()) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() {  // NOLINT(bugprone-exception-escape): its Results are checked.
    if (!kept_) channel_.tell(wire::Cancel{id_});
  }

  std::uint64_t id() const { return id_; }
  void keep() { kept_ = true; }

 private:
  Channel& channel_;
  std::uint64_t id_;
  bool kept_ = false;
};

// Unwraps a batch of one item.
template <class T>
Result<T> only(Batch<T> batch) {
  if (!batch.ok()) return batch.error();
  return std::move(batch->front());
}

}  // namespace tiffin::client
