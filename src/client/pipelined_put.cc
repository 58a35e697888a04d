#include "client/pipelined_put.h"

#include <algorithm>
#include <unordered_set>

#include "util/thread.h"

namespace tiffin::client {
namespace {

constexpr std::size_t kWindowKeys = 256;
// Nothing overlaps the first window's Reserve or the last one's Commit, so those windows are small.
constexpr std::size_t kEndWindowKeys = 64;
// A commit in a cluster costs messages to other nodes, so its windows are larger.
constexpr std::size_t kClusterWindowKeys = 1024;
constexpr std::uint64_t kMinWindowLimitBytes = 8 * kMiB;
constexpr std::uint64_t kMaxWindowLimitBytes = 64 * kMiB;
// A GPU is faster than the node's first reply, so its windows start at this size and double.
constexpr std::uint64_t kFirstGpuWindowBytes = 4 * kMiB;
constexpr std::size_t kWindowsRequestedAhead = 2;
constexpr std::size_t kGpuWindowsRequestedAhead = 4;
constexpr std::size_t kMaxCommitsInFlight = 8;

}  // namespace

PipelinedPut::PipelinedPut(Call& call, const wire::Reserve& request, const PutBatch& batch,
                           std::span<Result<bool>> results)
    : call_(call), request_(request), batch_(batch), results_(results) {
  request_.wait = false;
}

Status PipelinedPut::run(std::vector<std::size_t>& indices) {
  indices_ = unrequested_ = indices;
  for (const std::size_t i : indices) bytes_ += batch_.item(i).size;
  if (!is_suitable()) return {};
  // The first request goes out alone, so that its reply does not wait for the next ones.
  Status status = request_windows(1);
  TIFFIN_TRY(status);
  session_.channel().flush();
  if (call_.device() != nullptr) {
    status = copy_from_gpu();
  } else {
    kernels::CopyStream::run(copy_threads(), bytes_,
                             [&](kernels::CopyStream& stream) { status = copy_from_host(stream); });
  }
  TIFFIN_TRY(status);
  while (!windows_.empty()) TIFFIN_TRY(await_oldest_commit());
  indices = std::move(left_);
  return {};
}

std::size_t PipelinedPut::next_window_size() const {
  const std::size_t left = unrequested_.size();
  std::size_t max_keys = kClusterWindowKeys;
  if (!session_.is_clustered()) {
    max_keys = left == indices_.size() ? kEndWindowKeys : kWindowKeys;
    max_keys = left < 2 * kEndWindowKeys ? left : std::min(max_keys, left - kEndWindowKeys);
  }
  const std::uint64_t max_bytes = max_window_bytes();
  std::size_t count = 0;
  for (std::uint64_t bytes = 0; count < std::min(left, max_keys); ++count) {
    bytes += batch_.item(unrequested_[count]).size;
    if (bytes > max_bytes && count > 0) break;
  }
  return count;
}

std::uint64_t PipelinedPut::max_window_bytes() const {
  if (call_.device() == nullptr)
    return std::clamp(bytes_ / kMaxCommitsInFlight, kMinWindowLimitBytes, kMaxWindowLimitBytes);
  return std::min(kFirstGpuWindowBytes + requested_bytes_,
                  session_.is_clustered() ? kMaxWindowLimitBytes : gpu::Settings::kMaxBatchBytes);
}

// With small values the node works as long as a copy thread does, and so needs a core of its own.
unsigned PipelinedPut::copy_threads() const {
  constexpr std::uint64_t kSmallValueBytes = 16 * kKiB;
  const unsigned threads = 1 + kernels::helpers_for(session_.options().copy_threads, bytes_);
  if (threads == 1 || bytes_ >= indices_.size() * kSmallValueBytes) return threads;
  return std::clamp(usable_cores() - 1, 1U, threads);
}

bool PipelinedPut::is_suitable() const {
  // One request keeps its items and their parents from evicting each other, and windows do not.
  // That matters only to a batch that is a large part of the store. A GPU gets windows even then,
  // since it would otherwise be idle for much of the put.
  constexpr std::uint64_t kCapacityPerBatch = 4;
  if (call_.device() == nullptr && bytes_ > session_.capacity() / kCapacityPerBatch) return false;
  if (next_window_size() == indices_.size()) return false;
  if (!session_.is_clustered() || call_.scope().kind == KeyKind::kBlock) return true;
  // A cluster runs commits concurrently, which could reorder two writes of one key.
  std::unordered_set<std::string_view> keys(indices_.size());
  return std::ranges::all_of(indices_,
                             [&](std::size_t i) { return keys.insert(batch_.item(i).key).second; });
}

// Until the end, the caller never waits for a helper, which may have lost its core to the node.
Status PipelinedPut::copy_from_host(kernels::CopyStream& stream) {
  Copier copier(call_, Direction::kToHost);
  TIFFIN_TRY(request_windows(kWindowsRequestedAhead));
  while (planned_ < windows_.size()) {
    Window& window = windows_[planned_++];
    TIFFIN_TRY(plan_copies(window, window.plan));
    stream.append(window.plan);
    TIFFIN_TRY(request_windows(kWindowsRequestedAhead));
    TIFFIN_TRY(send_commits(stream.finished_plans()));
    TIFFIN_TRY(copier.repeat(window.plan.bytes(), [&] { return stream.copy_spare_slice(); }));
    // Reserved space is unevictable, so a stalled helper or commit must not let it pile up.
    if (planned_ - committing_ > kMaxCommitsInFlight)
      TIFFIN_TRY(copier.repeat(0, [&] { return !stream.finish(); }));
    while (committing_ >= kMaxCommitsInFlight) TIFFIN_TRY(await_oldest_commit());
  }
  TIFFIN_TRY(send_commits(stream.finished_plans()));
  TIFFIN_TRY(copier.repeat(0, [&] { return !stream.finish(); }));
  return send_commits(stream.finished_plans());
}

// Starting a copy waits for room in the GPU's queue, by which time the oldest windows have ended.
Status PipelinedPut::copy_from_gpu() {
  kernels::CopyPlan plan;
  TIFFIN_TRY(request_windows(kGpuWindowsRequestedAhead));
  session_.channel().flush();
  while (committing_ < windows_.size()) {
    if (planned_ < windows_.size() && planned_ - committing_ < kMaxCommitsInFlight) {
      Window& window = windows_[planned_++];
      plan.clear();
      TIFFIN_TRY(plan_copies(window, plan));
      TIFFIN_TRY(window.copier.start(plan));
      TIFFIN_TRY(request_windows(kGpuWindowsRequestedAhead));
    } else {
      TIFFIN_TRY(windows_[committing_].copier.finish());
    }
    std::size_t ended = 0;
    while (committing_ + ended < planned_ && windows_[committing_ + ended].copier.has_finished())
      ++ended;
    TIFFIN_TRY(send_commits(commits_sent_ + ended));
    while (committing_ >= kMaxCommitsInFlight) TIFFIN_TRY(await_oldest_commit());
  }
  return {};
}

Status PipelinedPut::request_windows(std::size_t count) {
  while (!unrequested_.empty() && windows_.size() - planned_ < count) {
    Window& window = windows_.emplace_back(call_);
    window.indices = unrequested_.first(next_window_size());
    unrequested_ = unrequested_.subspan(window.indices.size());
    request_.items.clear();
    for (const std::size_t i : window.indices)
      requested_bytes_ += request_.items.emplace_back(batch_.item(i)).size;
    TIFFIN_TRY(
        session_.channel().queue_request(window.reserve, window.cancel_guard.id(), request_));
  }
  return {};
}

Status PipelinedPut::plan_copies(Window& window, kernels::CopyPlan& plan) {
  // The earlier windows may occupy the very space that a blocked request would wait for.
  window.reserve.fails_if_blocked = true;
  const Time start = Clock::now();
  Result<wire::ReserveReply> reply =
      session_.channel().await_reply<wire::ReserveReply>(window.reserve, call_.deadline());
  const Clock::duration waited = Clock::now() - start;
  if (!reply.ok() && reply.error().code == Code::kStoreFull)
    reply = wire::ReserveReply{std::vector<wire::ReserveReply::Item>(window.indices.size())};
  TIFFIN_TRY(reply);
  if (reply->items.size() != window.indices.size()) return Channel::malformed_reply();

  window.granted.reserve(window.indices.size());
  plan.reserve(window.indices.size());
  std::vector<Source> scratch;
  for (std::size_t position = 0; position < window.indices.size(); ++position) {
    const wire::ReserveReply::Item& grant = reply->items[position];
    const std::size_t i = window.indices[position];
    if (grant.outcome == wire::Outcome::kYes) {
      plan.gather(session_.writable_bytes(grant.offset, batch_.item(i).size).data(),
                  batch_.regions(i, scratch));
      window.granted.push_back(i);
    } else if (grant.outcome != wire::Outcome::kNo) {
      left_.push_back(i);
    }
  }
  call_.extend(std::min(waited, transfer_allowance(plan.bytes())));
  if (left_.empty()) return {};
  // Destroying the later windows cancels their requests.
  while (windows_.size() > planned_) windows_.pop_back();
  left_.insert(left_.end(), window.indices.data() + window.indices.size(),
               indices_.data() + indices_.size());
  unrequested_ = {};
  return {};
}

Status PipelinedPut::send_commits(std::size_t copied) {
  Channel& channel = session_.channel();
  for (; commits_sent_ < copied; ++commits_sent_) {
    Window& window = windows_[committing_++];
    if (window.granted.empty()) continue;
    const wire::Commit commit{window.cancel_guard.id(), call_.deadline().budget_ms()};
    TIFFIN_TRY(channel.queue_request(window.commit, channel.new_id(), commit));
  }
  channel.flush();
  return {};
}

Status PipelinedPut::await_oldest_commit() {
  Window& window = windows_.front();
  if (!window.granted.empty()) {
    TIFFIN_LET(reply,
               session_.channel().await_reply<wire::Outcomes>(window.commit, call_.deadline()));
    if (reply.outcomes.size() != window.granted.size()) return Channel::malformed_reply();
    for (std::size_t position = 0; position < window.granted.size(); ++position)
      results_[window.granted[position]] = reply.outcomes[position] == wire::Outcome::kYes;
  }
  // A request that was blocked is cancelled here.
  if (!window.granted.empty() || left_.empty()) window.cancel_guard.dismiss();
  windows_.pop_front();
  --committing_;
  --planned_;
  return {};
}

}  // namespace tiffin::client
