// Implements Client::connect, and the calls that are plain requests to the node.
#include "tiffin/client.h"

#include <filesystem>
#include <unordered_set>

#include "client/reconnector.h"
#include "client/reserve.h"
#include "client/split_for_frames.h"
#include "protocol/wire/socket.h"
#include "util/paths.h"

namespace tiffin {

using client::Call;
using client::Operation;

namespace {

// Sends `request` for all valid keys, one frame at a time.
template <class Request>
Batch<bool> request_for_each_key(const Call& call, Keys keys, Request request) {
  std::vector<Result<bool>> results(keys.size());
  std::vector<std::size_t> valid = client::check_keys(keys, results);
  for (const std::span<std::size_t> part : client::split_for_frames(std::span(valid))) {
    request.keys = {call.scope(), {}};
    for (const std::size_t i : part) request.keys.keys.push_back(keys[i]);
    TIFFIN_LET(reply, call.send_request(request));
    if (reply.outcomes.size() != part.size()) return client::Channel::malformed_reply();
    for (std::size_t i = 0; i < part.size(); ++i) {
      if (reply.outcomes[i] == wire::Outcome::kLeased) {
        results[part[i]] = fail(Code::kLeased, "'{}' is leased; remove it later, or with force",
                                printable(keys[part[i]]));
      } else {
        results[part[i]] = reply.outcomes[i] == wire::Outcome::kYes;
      }
    }
  }
  return results;
}

// Extends the deadline of a call that waits for as many bytes of disk writes as `stat` reports.
Status allow_for_writes(Call& call, std::string_view stat) {
  TIFFIN_LET(reply, call.send_request(wire::GetStats{}));
  for (const wire::StatsReply::Item& item : reply.items) {
    if (item.name == stat) call.extend(transfer_allowance(item.number));
  }
  return {};
}

Status flush_all(Call& call) {
  TIFFIN_TRY(allow_for_writes(call, "disk_unwritten_bytes"));
  TIFFIN_TRY(call.send_request(wire::Flush{}));
  return {};
}

Batch<bool> demote_each(Call& call, Keys keys) {
  TIFFIN_TRY(allow_for_writes(call, "disk_backlog_bytes"));
  return request_for_each_key(call, keys, wire::Demote{});
}

Result<std::vector<ObjectInfo>> list_objects(const Call& call, std::string_view prefix,
                                             std::size_t limit) {
  std::vector<ObjectInfo> objects;
  wire::List request{call.scope(), prefix};
  std::unordered_set<std::string> seen;  // A cluster lists a key once for each replica.
  for (bool more = true; more && objects.size() < limit;
       more = request.cursor != 0 || !request.node.empty()) {
    TIFFIN_LET(reply, call.send_request(request));
    for (ObjectInfo& object : reply.items) {
      const bool is_new = !call.session().has_remote_keys() || seen.insert(object.key).second;
      if (is_new && objects.size() < limit) objects.push_back(std::move(object));
    }
    request.cursor = reply.cursor;
    request.node = std::move(reply.node);
  }
  return objects;
}

// Makes a socket path absolute, so that a reconnection is not affected by a later chdir.
std::string absolute_address(std::string address) {
  const Result<wire::SocketAddress> parsed = wire::SocketAddress::parse(address);
  if (!parsed.ok() || parsed->is_abstract()) return address;
  std::error_code failed;
  std::string absolute = std::filesystem::absolute(address, failed);
  return !failed && wire::SocketAddress::parse(absolute).ok() ? absolute : address;
}

}  // namespace

Result<Client> Client::connect(std::string address, const ClientOptions& options) {
  if (options.timeout.count() <= 0 || options.timeout > kMaxTimeout) {
    return invalid("the timeout must be above 0 and at most {} hours", kMaxTimeout.count());
  }
  if (options.copy_threads > kernels::kMaxCopyThreads) {
    return invalid("{} copy threads are too many; give at most {}, or 0 to choose by the machine",
                   options.copy_threads, kernels::kMaxCopyThreads);
  }
  constexpr unsigned kMaxStreams = 16;
  if (options.streams > kMaxStreams) {
    return invalid("{} streams are too many; give at most {}, or 0 to choose by the machine",
                   options.streams, kMaxStreams);
  }
  TIFFIN_LET(expanded, expand_home(std::move(address)));
  Client client(
      std::make_shared<client::Reconnector>(absolute_address(std::move(expanded)), options));
  TIFFIN_TRY(Call::begin(client, {}));
  return client;
}

const ClientOptions& Client::options() const { return reconnector_->options(); }

Result<Client> Client::in_namespace(std::string_view name) const {
  TIFFIN_TRY(check_namespace(name));
  Client scoped = *this;
  scoped.namespace_name_ = name;
  return scoped;
}

Client Client::with_kind(KeyKind kind) const {
  Client scoped = *this;
  scoped.kind_ = kind;
  return scoped;
}

void Client::close() const { reconnector_->close(); }

Batch<bool> Client::pin_many(Keys keys, Pin pin, std::chrono::milliseconds soft_ttl,
                             const CallOptions& call) const {
  TIFFIN_LET(setting, client::pin_setting(pin, soft_ttl));
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kPin,
                            request_for_each_key(active_call, keys, wire::SetPin{{}, setting}));
}

Result<bool> Client::remove(std::string_view key, bool force, const CallOptions& call) const {
  return client::single_result(remove_many({&key, 1}, force, call));
}

Batch<bool> Client::remove_many(Keys keys, bool force, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kRemove,
                            request_for_each_key(active_call, keys, wire::Remove{{}, force}));
}

Result<std::uint64_t> Client::invalidate(const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  TIFFIN_LET(reply,
             active_call.finish(Operation::kInvalidate,
                                active_call.send_request(wire::Invalidate{namespace_name_})));
  return reply.value;
}

Batch<bool> Client::demote(Keys keys, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call, keys.size()));
  return active_call.finish(Operation::kDemote, demote_each(active_call, keys));
}

Status Client::flush(const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.finish(Operation::kFlush, flush_all(active_call));
}

Result<std::vector<ObjectInfo>> Client::list(std::string_view prefix, std::size_t limit,
                                             const CallOptions& call) const {
  if (!prefix.empty()) TIFFIN_TRY(check_key(prefix));
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.finish(Operation::kList, list_objects(active_call, prefix, limit));
}

Result<Stats> Client::stats(const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  TIFFIN_LET(reply, active_call.send_request(wire::GetStats{}));
  Stats stats;
  for (const wire::StatsReply::Item& item : reply.items) {
    stats[item.name] = item.is_text ? Stats::mapped_type(item.text) : item.number;
  }
  return stats;
}

Status Client::gpu_direct_status(const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.session().gpu_resources().direct_status();
}

Result<GpuStats> Client::gpu_stats(const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.session().gpu_resources().stats();
}

Result<JobHandle> Client::start_job(std::function<void(const CallOptions&)> body,
                                    std::optional<std::chrono::nanoseconds> timeout) const {
  const Time deadline = client::Deadline({timeout, {}}, reconnector_->options().timeout).expiry();
  return JobHandle::start(
      [body = std::move(body), deadline](std::stop_token stop) {
        // Rounded up, so that a job that starts at once reports the timeout that it was given.
        body({std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()),
              std::move(stop)});
      },
      deadline - Clock::now());
}

}  // namespace tiffin
