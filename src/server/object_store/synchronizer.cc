#include "server/object_store/synchronizer.h"

#include <charconv>

#include "util/random.h"

namespace tiffin::object_store {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kSyncInterval{2000};
constexpr std::chrono::minutes kFullListingInterval{10};
// A pack may appear this long after the time in its name, because of its upload and of the clocks'
// difference. One that is later still is found by the next full listing.
constexpr std::uint64_t kLateArrivalMs = 90'000;
constexpr unsigned kPagesPerStep = 16;
constexpr unsigned kMaxMetadataPages = 1024;
constexpr std::string_view kSizeLimitName = "size-limit";
constexpr std::uint64_t kDefaultSizeLimit = 1024 * kGiB;

std::string key_of_size_limit() { return fmt::format("{}{}", kMetadataFolder, kSizeLimitName); }

}  // namespace

Status Synchronizer::start() {
  return thread_.start("tiffin-s3-sync", [this] { return run(); });
}

Status Synchronizer::await_first_sync(Time deadline) {
  for (; Clock::now() < deadline; sleep_for(milliseconds(2))) {
    const std::scoped_lock lock(mutex_);
    if (!first_result_) continue;
    if (first_result_->ok() && context_.index.usage().unread_packs > 0) continue;
    const bool is_fatal =
        !first_result_->ok() && first_result_->error().code == Code::kInvalidArgument;
    return is_fatal ? *first_result_ : Status();
  }
  return {};
}

void Synchronizer::stop() {
  thread_.stop();
  table_reads_.stop();
  deletions_.stop();
}

Time Synchronizer::run() {
  const Time start = Clock::now();
  if (start < not_before_) return not_before_;
  const Status synced = sync();
  context_.health.set_listing_works(synced.ok());
  if (!synced.ok()) context_.errors.add(ErrorLog::kListing, "list the bucket", synced.error());
  if (std::exchange(is_failing_, !synced.ok()) && synced.ok())
    log_info("object store: the bucket can be listed again");
  {
    const std::scoped_lock lock(mutex_);
    if (!first_result_) first_result_ = synced;
  }
  const Time now = Clock::now();
  if (synced.ok() && !full_listing_.token.empty()) return now;
  // However often it is woken, the thread lists for at most a fifth of the time.
  not_before_ = now + std::min<Clock::duration>(4 * (now - start),
                                                synced.ok() ? kFullListingInterval : kSyncInterval);
  // The jitter keeps the nodes from finding the same garbage at the same time.
  return std::max(not_before_, now + (kSyncInterval / 2) +
                                   milliseconds(random_uint64() % kSyncInterval.count()));
}

// The markers are listed after the packs, so no pack is from a later epoch than its marker shows.
Status Synchronizer::sync() {
  TIFFIN_TRY(context_.bucket.refresh_credentials());
  TIFFIN_TRY(listed_until_ms_ == 0 ? Status() : continue_full_listing());
  TIFFIN_TRY(list_new_packs());
  if (size_to_set_) {
    TIFFIN_TRY(
        context_.bucket.put(key_of_size_limit(), fmt::format("{}\n", *size_to_set_), kBackground));
    size_to_set_.reset();
  }
  const Time listed_at = Clock::now();
  TIFFIN_LET(markers, list_metadata());
  epochs_.apply_listing(markers, listed_at);
  epochs_.retry_markers();

  // Which sets contain a namespace follows only from its name, so a pack waits until that is known.
  const auto has_ended = [&](const NamespaceEpoch& scope, const std::optional<std::string>& name) {
    return name && scope.epoch != (markers.empty() ? 0 : Epochs::epoch_in(markers, *name));
  };
  for (std::string& name : context_.index.erase_invalidated(has_ended, listed_at))
    delete_later(std::move(name));
  const std::uint64_t limit = context_.size_limit;
  const std::optional<std::string> last_kept =
      limit != 0 ? context_.index.enforce_limit(limit) : std::nullopt;
  for (std::uint64_t unread = context_.index.usage().unread_packs;
       unread > 0 && table_reads_.add_if_idle([this] { read_tables(); });) {
    --unread;
  }
  return last_kept ? delete_beyond(*last_kept) : Status();
}

Status Synchronizer::list_packs(Cursor& cursor) {
  const Time listed_at = Clock::now();
  TIFFIN_LET(page, context_.bucket.list(kPacksFolder, {}, cursor.token, kBackground));
  std::vector<ListedPack> packs;
  for (const s3::ListedObject& object : page.objects) {
    // Something that is too large for a pack must not push the real ones over the size limit.
    const std::optional<PackName> name = PackName::parse(object.name);
    if (name && object.size <= 2 * kMaxBlockBytes) {
      packs.push_back({*name, object.size});
    } else {
      report_foreign(kPacksFolder, object.name);
    }
  }
  const std::string after = cursor.last_name;
  cursor.token = std::move(page.next_token);
  if (!packs.empty()) {
    cursor.last_name = packs.back().name.format();
    cursor.last_unix_ms = packs.back().name.unix_ms;
  }
  if (!packs.empty() || cursor.token.empty())
    context_.index.apply_listing(packs, after, cursor.token.empty() ? "" : cursor.last_name,
                                 listed_at);
  return {};
}

// The first call lists one page, so that the newest packs serve hits at once. What a call leaves
// out becomes a full listing, which later calls of sync() continue.
Status Synchronizer::list_new_packs() {
  const std::uint64_t started_ms = unix_ms();
  const bool is_first = listed_until_ms_ == 0;
  Cursor cursor;
  for (unsigned pages = 1;; ++pages) {
    TIFFIN_TRY(list_packs(cursor));
    if (cursor.token.empty()) {
      full_listing_ = {};
      next_full_listing_ = Clock::now() + kFullListingInterval;
      break;
    }
    if (!is_first && cursor.last_unix_ms < listed_until_ms_ - kLateArrivalMs) break;
    if (is_first || pages == kPagesPerStep) {
      if (full_listing_.token.empty()) full_listing_ = std::move(cursor);
      break;
    }
  }
  listed_until_ms_ = started_ms;
  return {};
}

Status Synchronizer::continue_full_listing() {
  if (full_listing_.token.empty()) {
    if (Clock::now() < next_full_listing_) return {};
    full_listing_ = {};
  }
  for (unsigned pages = 0; pages < kPagesPerStep; ++pages) {
    if (Status listed = list_packs(full_listing_); !listed.ok()) {
      // The token may have expired, so the listing starts again.
      full_listing_ = {};
      next_full_listing_ = {};
      return listed;
    }
    next_full_listing_ = Clock::now() + kFullListingInterval;
    if (full_listing_.token.empty()) break;
  }
  return {};
}

Result<Epochs::Markers> Synchronizer::list_metadata() {
  Epochs::Markers markers;
  std::string size_etag;
  std::string token;
  for (unsigned pages = 0; pages == 0 || !token.empty(); ++pages) {
    if (pages == kMaxMetadataPages) {
      return fail(Code::kUnavailable, "{} has over {} pages of objects; use a new prefix",
                  kMetadataFolder, kMaxMetadataPages);
    }
    TIFFIN_LET(page, context_.bucket.list(kMetadataFolder, {}, token, kBackground));
    for (const auto& [name, size, etag] : page.objects) {
      if (etag.empty()) return fail(Code::kUnavailable, "the server lists no ETags; use another");
      if (name == kSizeLimitName) {
        size_etag = etag;
      } else if (name.starts_with(kMarkersFolder)) {
        markers[name.substr(kMarkersFolder.size())] = epoch_of_etag(etag);
      } else {
        report_foreign(kMetadataFolder, name);
      }
    }
    token = std::move(page.next_token);
  }
  TIFFIN_TRY(read_size_limit(size_etag));
  return markers;
}

// While the limit is unreadable, nothing is uploaded, and nothing is deleted for its size.
Status Synchronizer::read_size_limit(const std::string& etag) {
  if (size_etag_ == etag) return {};
  std::uint64_t limit = kDefaultSizeLimit;
  if (!etag.empty()) {
    constexpr std::uint64_t kMaxTextBytes = 32;
    TIFFIN_LET(start, context_.bucket.get_start(key_of_size_limit(), kMaxTextBytes, kBackground));
    const std::string text = start.value_or("");
    std::from_chars(text.data(), text.data() + text.size(), limit);
    if (text != fmt::format("{}\n", limit) || limit < kMinSizeLimit) {
      limit = 0;
      context_.errors.add(
          ErrorLog::kCorrupt, "upload",
          invalid("{} is corrupt; start a node with --object-store-size", key_of_size_limit()));
    }
  }
  context_.size_limit = limit;
  size_etag_ = etag;
  return {};
}

// Every node finds the same packs to be over the limit. Listing them first leaves out those that
// another node has already deleted.
Status Synchronizer::delete_beyond(const std::string& last_kept) {
  std::string token;
  for (unsigned pages = 0; pages < kPagesPerStep && (pages == 0 || !token.empty()); ++pages) {
    TIFFIN_LET(page, context_.bucket.list(kPacksFolder, last_kept, token, kBackground));
    for (s3::ListedObject& object : page.objects) {
      if (object.name > last_kept && object.size <= 2 * kMaxBlockBytes &&
          PackName::parse(object.name))
        delete_later(std::move(object.name));
    }
    token = std::move(page.next_token);
  }
  if (!token.empty()) next_full_listing_ = {};
  return {};
}

// A pack that is not deleted now is found again by a later listing.
void Synchronizer::delete_later(std::string name) {
  const std::scoped_lock lock(mutex_);
  if (deleting_.contains(name)) return;
  const bool is_queued = deletions_.add([this, name] {
    const Status removed = context_.bucket.remove(key_of_pack(name), kBackground);
    if (removed.ok()) {
      ++deleted_packs_;
    } else {
      context_.errors.add(ErrorLog::kDelete, "delete a pack", removed.error());
    }
    const std::scoped_lock done(mutex_);
    deleting_.erase(name);
  });
  if (is_queued) deleting_.insert(std::move(name));
}

void Synchronizer::read_tables() {
  while (const std::optional<ListedPack> pack = context_.index.begin_table_read()) {
    const std::string key = key_of_pack(pack->name.format());
    const auto head = context_.bucket.get_start(key, pack->name.head_bytes(), kBackground);
    if (!head.ok()) {
      context_.errors.add(ErrorLog::kRead, "read a pack's table", head.error());
      return context_.index.end_table_read(pack->name, std::nullopt);
    }
    const std::optional<std::vector<TableEntry>> table =
        parse_table(head->value_or(""), pack->name, pack->bytes);
    if (!table && (head->has_value() || pack->bytes == 0)) {
      context_.errors.add(ErrorLog::kCorrupt, "use a pack",
                          invalid("{} is corrupt; its blocks are misses", key));
    }
    context_.index.end_table_read(
        pack->name, table ? std::span(*table) : std::span<const TableEntry>(),
        table ? std::optional(namespace_in(head->value_or(""))) : std::nullopt);
  }
}

void Synchronizer::report_foreign(std::string_view folder, std::string_view name) {
  constexpr std::size_t kMaxReported = 16;
  if (name.empty() || reported_foreign_.size() == kMaxReported) return;
  const auto [key, is_new] = reported_foreign_.insert(fmt::format("{}{}", folder, name));
  if (is_new) log_warning("object store: '{}' is not Tiffin's, and is left alone", printable(*key));
}

}  // namespace tiffin::object_store
