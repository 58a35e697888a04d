// Implements puts and reservations. A put reserves space, copies the value into it, and commits.
#include "client/writes.h"

#include "client/batch_writer.h"
#include "client/remote_writes.h"
#include "client/reserve.h"
#include "client/transfer_tasks.h"

namespace tiffin {
namespace client {
namespace {

class ItemBatch final : public PutBatch {
 public:
  explicit ItemBatch(std::span<const PutItem> items) : items_(items) {}

  std::size_t size() const override { return items_.size(); }
  wire::Reserve::Item item(std::size_t i) const override {
    return {items_[i].key, items_[i].parent, size_of(items_[i].value)};
  }
  std::span<const Source> regions(std::size_t i, std::vector<Source>& /*scratch*/) const override {
    return items_[i].value;
  }

 private:
  std::span<const PutItem> items_;
};

Result<std::optional<Reservation>> reserve(const Call& call, std::string_view key,
                                           std::uint64_t size, const PutOptions& options) {
  TIFFIN_LET(request, empty_request(call, options));
  request.items.push_back({key, {}, size});
  TIFFIN_TRY(check_item(call, request.items[0]));
  TIFFIN_LET(staging,
             call.session().is_local() ? std::shared_ptr<std::byte>() : allocate_staging(size));
  CancelGuard cancel_guard(call.session());
  TIFFIN_LET(reply, reserve_space(call, cancel_guard, request));
  const wire::ReserveReply::Item& grant = reply.items[0];
  if (grant.outcome == wire::Outcome::kNoSpace) return no_space_error(key, size);
  cancel_guard.dismiss();
  if (grant.outcome != wire::Outcome::kYes) return std::nullopt;
  if (!call.session().is_local()) {
    return Reservation(call.shared_session(), cancel_guard.id(), {staging.get(), size}, staging);
  }
  return Reservation(call.shared_session(), cancel_guard.id(),
                     call.session().writable_bytes(grant.offset, size));
}

}  // namespace

Batch<bool> put_many(Call& call, std::span<const PutItem> items, const PutOptions& options) {
  TIFFIN_LET(request, empty_request(call, options));
  return BatchWriter(call, std::move(request), ItemBatch(items)).run();
}

}  // namespace client

Result<bool> Client::put(std::string_view key, Source value, const PutOptions& options,
                         const CallOptions& call) const {
  const PutItem item{key, {&value, 1}};
  return client::single_result(put_many({&item, 1}, options, call));
}

Batch<bool> Client::put_many(std::span<const PutItem> items, const PutOptions& options,
                             const CallOptions& call) const {
  TIFFIN_LET(active_call, client::Call::begin(*this, call, items.size()));
  return active_call.finish(client::Operation::kPut, client::put_many(active_call, items, options));
}

Result<std::optional<Reservation>> Client::reserve(std::string_view key, std::uint64_t size,
                                                   const PutOptions& options,
                                                   const CallOptions& call) const {
  TIFFIN_LET(active_call, client::Call::begin(*this, call));
  return active_call.finish(client::Operation::kReserve,
                            client::reserve(active_call, key, size, options));
}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  std::swap(session_, other.session_);
  std::swap(id_, other.id_);
  std::swap(bytes_, other.bytes_);
  std::swap(staging_, other.staging_);
  return *this;
}

Result<bool> Reservation::commit(const CallOptions& call) {
  if (!session_) return invalid("the reservation was committed or aborted; reserve again");
  if (session_->stamp().is_inherited()) {
    return invalid("the reservation belongs to the parent process; reserve again in this one");
  }
  client::Call resumed = client::Call::resume(session_, call);
  const Source whole = source_of(bytes_);
  const std::span<const Source> value(&whole, 1);
  const Status filled = staging_ ? client::write_remotely(resumed, id_, {&value, 1}) : Status();
  const auto reply = resumed.finish(client::Operation::kCommit,
                                    filled.ok() ? client::commit(resumed, id_, 0) : filled.error());
  if (!reply.ok()) {
    abort();
    return reply.error();
  }
  session_.reset();
  staging_.reset();
  bytes_ = {};
  return reply->outcomes == std::vector{wire::Outcome::kYes};
}

void Reservation::abort() {
  if (session_ && !session_->stamp().is_inherited()) {
    session_->channel().send(wire::Cancel{id_});
  }
  session_.reset();
  staging_.reset();
  bytes_ = {};
}

}  // namespace tiffin
