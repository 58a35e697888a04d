#include "server/object_store/epochs.h"

#include "util/kernels/hash.h"
#include "util/random.h"

namespace tiffin::object_store {
namespace {

std::string key_of_marker(const NamespaceDigest& digest) {
  return fmt::format("{}{}{}", kMetadataFolder, kMarkersFolder, digest);
}

// A listing shows that there is no marker more reliably than a read, which S3 may deny instead.
Result<std::uint64_t> read_epoch(s3::Bucket& bucket, const NamespaceDigest& digest) {
  TIFFIN_LET(page, bucket.list(key_of_marker(digest), {}, {}, kUrgent));
  if (!page.objects.empty() && page.objects[0].name.empty())
    return epoch_of_etag(page.objects[0].etag);
  if (page.next_token.empty()) return 0;
  return fail(Code::kUnavailable, "the listing is incomplete; check the server");
}

}  // namespace

std::uint64_t epoch_of_etag(std::string_view etag) {
  return kernels::hash(std::as_bytes(std::span(etag)), 0) | 1U;
}

Epochs::Known Epochs::known(std::string_view namespace_name) {
  Known known{{digest_of(namespace_name)}};
  for (const NamespaceSet& set : NamespaceSet::all_containing(namespace_name))
    known.markers.push_back({marker_of(set)});
  const std::scoped_lock lock(mutex_);
  for (NamespaceEpoch& marker : known.markers) {
    const auto found = states_.find(marker.digest);
    if (found == states_.end()) continue;
    const State& state = found->second;
    marker.epoch = state.epoch;
    known.scope.epoch ^= state.epoch;
    known.since = std::max(known.since, state.since);
    known.is_ending = known.is_ending || state.written < state.invalidations;
  }
  return known;
}

std::uint64_t Epochs::epoch_in(const Markers& markers, std::string_view namespace_name) {
  std::uint64_t epoch = 0;
  for (const NamespaceSet& set : NamespaceSet::all_containing(namespace_name)) {
    if (const auto found = markers.find(marker_of(set)); found != markers.end())
      epoch ^= found->second;
  }
  return epoch;
}

void Epochs::apply_listing(const Markers& markers, Time listed_at) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [digest, epoch] : markers) observe(states_[digest], epoch, listed_at);
  for (auto& [digest, state] : states_) {
    if (!markers.contains(digest)) observe(state, 0, listed_at);
  }
  std::erase_if(states_, [&](const auto& entry) {
    const State& state = entry.second;
    return state.since == 0 && state.invalidations == 0 && !state.is_reading &&
           std::max(state.confirmed_at, state.failed_at) + std::chrono::minutes(1) < listed_at;
  });
}

// Returns false if the observation may be older than what is known.
bool Epochs::observe(State& state, std::uint64_t epoch, Time asked_at) {
  if (epoch == state.epoch) return true;
  if (asked_at < state.changed_at) return false;
  state.epoch = epoch;
  state.since = ++generation_;
  state.changed_at = Clock::now();
  return true;
}

Status Epochs::advance(const NamespaceDigest& digest, Time deadline,
                       const std::function<void(Status)>& callback) {
  const std::scoped_lock lock(mutex_);
  if (!writes_.add([=, this] { callback(write_marker(digest, deadline)); }))
    return fail(Code::kUnavailable, "too many invalidations wait for the object store; try again");
  ++states_[digest].invalidations;
  ++states_[digest].marker_writes;
  return {};
}

void Epochs::retry_markers() {
  const std::scoped_lock lock(mutex_);
  for (auto& [digest, state] : states_) {
    if (state.written == state.invalidations || state.marker_writes > 0) continue;
    const auto retry = [this, digest = digest] {
      static_cast<void>(write_marker(digest, Clock::now() + std::chrono::seconds(10)));
    };
    if (writes_.add_if_idle(retry)) ++state.marker_writes;
  }
}

// Each attempt has new bytes. Otherwise a repeated write could restore an epoch that has ended.
Status Epochs::write_marker(const NamespaceDigest& digest, Time deadline) {
  constexpr unsigned kAttempts = 3;
  std::unique_lock lock(mutex_);
  const std::uint64_t covered = states_[digest].invalidations;
  lock.unlock();
  Result<std::string> etag = fail(Code::kUnavailable, "no time was left; raise the timeout");
  Time asked_at = Clock::now();
  for (unsigned attempt = 0; attempt < kAttempts && asked_at < deadline; ++attempt) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - asked_at);
    etag = context_.bucket.put(key_of_marker(digest),
                               fmt::format("{:016x}{:016x}\n", random_uint64(), random_uint64()),
                               {1, left, left});
    if (etag.ok()) break;
    sleep_for(std::chrono::milliseconds(50 << attempt));
    asked_at = Clock::now();
  }
  lock.lock();
  State& state = states_[digest];
  if (etag.ok()) {
    observe(state, epoch_of_etag(*etag), asked_at);
    state.written = std::max(state.written, covered);
  }
  --state.marker_writes;
  lock.unlock();
  if (etag.ok()) {
    context_.request_sync();
    return {};
  }
  context_.errors.add(ErrorLog::kWrite, "record an invalidation", etag.error());
  return etag.error();
}

void Epochs::begin_confirming(const NamespaceDigest& digest) {
  const std::scoped_lock lock(mutex_);
  begin_read(digest, states_[digest]);
}

void Epochs::begin_read(const NamespaceDigest& digest, State& state) {
  if (state.is_reading) return;
  // The state is not erased while it is being read.
  state.is_reading = reads_.add([this, digest, &state] {
    const Time asked_at = Clock::now();
    const Result<std::uint64_t> epoch = read_epoch(context_.bucket, digest);
    if (!epoch.ok()) {
      context_.health.record_failure();
      context_.errors.add(ErrorLog::kRead, "check a namespace's epoch", epoch.error());
    }
    const std::scoped_lock lock(mutex_);
    if (!epoch.ok()) {
      state.failed_at = Clock::now();
    } else if (observe(state, *epoch, asked_at)) {
      state.confirmed_at = asked_at;
    }
    state.is_reading = false;
    changed_.notify_all();
  });
}

// All markers must be confirmed at one moment, since a confirmation is relied on only briefly.
bool Epochs::confirm(const Known& known, Time not_before) {
  const Time deadline = Clock::now() + std::chrono::seconds(4);
  for (std::unique_lock lock(mutex_); !is_stopped_; changed_.wait_until(lock, deadline)) {
    const Time now = Clock::now();
    bool is_confirmed = true;
    for (const auto& [digest, epoch] : known.markers) {
      State& state = states_[digest];
      if (state.epoch != epoch || state.written < state.invalidations) return false;
      const bool is_recent =
          state.confirmed_at >= std::max(not_before, now - kConfirmationLifetime);
      if (!is_recent && state.failed_at >= not_before) return false;
      is_confirmed = is_confirmed && is_recent;
      // Renewing it early keeps a long load from waiting.
      if (!is_recent || now - state.confirmed_at > Clock::duration(kConfirmationLifetime) / 2)
        begin_read(digest, state);
    }
    if (is_confirmed) return true;
    if (now >= deadline) {
      context_.health.record_failure();
      context_.errors.add(ErrorLog::kRead, "check a namespace's epoch",
                          {Code::kUnavailable, "requests take over a second; check the server"});
      return false;
    }
  }
  return false;
}

void Epochs::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = true;
    changed_.notify_all();
  }
  reads_.stop();
  writes_.stop();
}

}  // namespace tiffin::object_store
