// Implements Client::connect, and the calls that are plain requests to the node.
#include "tiffin/client.h"

#include <fmt/ranges.h>

#include <filesystem>
#include <set>

#include "client/pins.h"
#include "client/reconnector.h"
#include "client/reserve.h"
#include "client/split_for_frames.h"
#include "protocol/transport/secret.h"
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
                                             std::size_t limit, bool is_nested) {
  std::vector<ObjectInfo> objects;
  wire::List request{.scope = call.scope(), .prefix = prefix, .is_nested = is_nested};
  std::set<std::pair<std::string, std::string>>
      seen;  // A cluster lists a key once for each replica.
  for (bool more = true; more && objects.size() < limit;
       more = request.cursor != 0 || !request.node.empty()) {
    TIFFIN_LET(reply, call.send_request(request));
    for (ObjectInfo& object : reply.items) {
      const bool is_new =
          !call.session().has_remote_keys() || seen.emplace(object.space, object.key).second;
      if (is_new && objects.size() < limit) objects.push_back(std::move(object));
    }
    request.cursor = reply.cursor;
    request.node = std::move(reply.node);
  }
  return objects;
}

Batch<bool> set_pins(const Client& client, Keys keys, const wire::PinSetting& setting,
                     const CallOptions& options) {
  TIFFIN_LET(call, Call::begin(client, options, keys.size()));
  return call.finish(Operation::kPin, request_for_each_key(call, keys, wire::SetPin{{}, setting}));
}

std::string digest_of_salt(std::string_view salt) {
  const std::string digest = transport::sign("tiffin", "cache salt", salt);
  return fmt::format("{:02x}",
                     fmt::join(std::as_bytes(std::span(digest)).first(kSaltDigits / 2), ""));
}

Result<std::uint64_t> invalidate_all(const Call& call, NamespaceSet namespaces) {
  TIFFIN_LET(reply, call.send_request(wire::Invalidate{{std::move(namespaces)}}));
  return reply.value;
}

Result<std::uint64_t> forget_salt(Call& call, std::string_view salt) {
  if (salt.empty()) return invalid("the salt is empty; give the one that the requests had");
  TIFFIN_LET(count, invalidate_all(call, {call.session().tenant(), NamespaceSet::Kind::kSalt,
                                          digest_of_salt(salt)}));
  TIFFIN_TRY(allow_for_writes(call, "disk_backlog_bytes"));
  TIFFIN_TRY(call.send_request(wire::Flush{.only_zeroes = true}));
  return count;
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
  if (!options.token.empty() && !options.token_file.empty())
    return invalid("a token and a token file are both given; give one of the two");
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

Result<Client> Client::with_salt(std::string_view salt) const {
  if (salt.empty()) return *this;
  return in_namespace(std::string(without_salt(namespace_name_)) + salt_suffix(salt));
}

std::string salt_suffix(std::string_view salt) {
  return salt.empty() ? "" : std::string(kSaltPrefix) + digest_of_salt(salt);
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
  return set_pins(*this, keys, setting, call);
}

Batch<bool> client::pin_unless_stronger(const Client& client, Keys keys, Pin pin,
                                        std::chrono::milliseconds soft_ttl,
                                        const CallOptions& call) {
  TIFFIN_LET(setting, pin_setting(pin, soft_ttl));
  setting.keeps_stronger = true;
  return set_pins(client, keys, setting, call);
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
  return active_call.finish(Operation::kInvalidate, invalidate_all(active_call, {namespace_name_}));
}

Result<std::uint64_t> Client::invalidate_nested(const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.finish(
      Operation::kInvalidate,
      invalidate_all(active_call, {namespace_name_, NamespaceSet::Kind::kNested}));
}

Result<std::uint64_t> Client::forget(std::string_view salt, const CallOptions& call) const {
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.finish(Operation::kInvalidate, forget_salt(active_call, salt));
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
  return active_call.finish(Operation::kList, list_objects(active_call, prefix, limit, false));
}

Result<std::vector<ObjectInfo>> Client::list_nested(std::string_view prefix, std::size_t limit,
                                                    const CallOptions& call) const {
  if (!prefix.empty()) TIFFIN_TRY(check_key(prefix));
  TIFFIN_LET(active_call, Call::begin(*this, call));
  return active_call.finish(Operation::kList, list_objects(active_call, prefix, limit, true));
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
