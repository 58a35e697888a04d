#include "apps/rag/prefix_tracker.h"

#include <charconv>

#include "apps/rag/text.h"

namespace tiffin::rag {
namespace {

constexpr std::string_view kEpochKey = "epoch";

// An invalidation removes the key, so the next question makes another epoch.
Result<std::string> get_or_create_epoch(const Client& client) {
  TIFFIN_LET(exists, client.exists(kEpochKey));
  if (!exists) {
    const std::string epoch = random_id();
    TIFFIN_TRY(
        client.put(kEpochKey, source_of(epoch), {.pin = Pin::kHard, .wait_for_room = false}));
  }
  TIFFIN_LET(view, client.view(kEpochKey));
  if (!view) return fail(Code::kUnavailable, "a document is being deleted; try again");
  return std::string(as_text(*view));
}

}  // namespace

PrefixTracker::PrefixTracker(Client store, std::string_view records_namespace)
    : store_(std::move(store)),
      namespace_prefix_("tiffin-prompts/" + digest_of(records_namespace)) {}

void PrefixTracker::load(const std::vector<Document>& documents) {
  const std::lock_guard lock(mutex_);
  for (const Document& document : documents) namespaces_by_text_[document.digest].set();
}

PrefixTracker::UseGuard PrefixTracker::mark_in_use(std::vector<std::string> digests) {
  {
    const std::lock_guard lock(mutex_);
    in_use_.insert(digests.begin(), digests.end());
  }
  return {nullptr, [this, used = std::move(digests)](void* /*nothing*/) {
            const std::lock_guard lock(mutex_);
            for (const std::string& digest : used) in_use_.erase(in_use_.find(digest));
          }};
}

Result<PrefixScope> PrefixTracker::scope_for(const std::vector<std::string>& digests) {
  const std::string_view first_digits = std::string_view(digests.at(0)).substr(0, 2);
  std::size_t index = 0;
  std::from_chars(first_digits.begin(), first_digits.end(), index, 16);
  index %= kNamespaceCount;
  TIFFIN_LET(scoped, store_.in_namespace(format_namespace(index)));
  TIFFIN_LET(epoch, get_or_create_epoch(scoped));
  // Record the texts after reading the epoch, so an invalidation that clears them ends that epoch.
  const std::lock_guard lock(mutex_);
  for (const std::string& digest : digests) namespaces_by_text_[digest].set(index);
  return PrefixScope{format_namespace(index), std::move(epoch)};
}

bool PrefixTracker::is_in_use(const std::string& digest) const {
  const std::lock_guard lock(mutex_);
  return in_use_.contains(digest);
}

Status PrefixTracker::remove(const std::string& digest) {
  std::unique_lock lock(mutex_);
  const std::bitset<kNamespaceCount> namespaces = namespaces_by_text_[digest];
  lock.unlock();
  for (std::size_t index = 0; index < kNamespaceCount; ++index) {
    if (namespaces[index]) TIFFIN_TRY(invalidate(index));
  }
  lock.lock();
  namespaces_by_text_.erase(digest);
  return {};
}

std::string PrefixTracker::format_namespace(std::size_t index) const {
  return fmt::format("{}/{:02x}", namespace_prefix_, index);
}

Status PrefixTracker::invalidate(std::size_t index) {
  TIFFIN_LET(scoped, store_.in_namespace(format_namespace(index)));
  // Clear the entries before invalidating. Doing so afterwards could clear those of the next epoch.
  std::vector<std::string> cleared;
  std::unique_lock lock(mutex_);
  for (auto& [digest, namespaces] : namespaces_by_text_) {
    if (namespaces[index]) cleared.push_back(digest);
    namespaces.reset(index);
  }
  lock.unlock();
  const Result<std::uint64_t> removed = scoped.invalidate();
  if (removed.ok()) return {};
  lock.lock();
  for (const std::string& digest : cleared) namespaces_by_text_[digest].set(index);
  return removed.error();
}

}  // namespace tiffin::rag
