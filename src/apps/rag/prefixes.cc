#include "apps/rag/prefixes.h"

#include <charconv>

#include "apps/rag/text.h"

namespace tiffin::service {
namespace {

constexpr std::string_view kEpochKey = "epoch";

// An invalidation removes the key, so the next question makes another epoch.
Result<std::string> epoch_of(const Client& space) {
  TIFFIN_LET(is_there, space.exists(kEpochKey));
  if (!is_there) {
    const std::string made = random_name();
    TIFFIN_TRY(space.put(kEpochKey, source_of(made), {.pin = Pin::kHard, .wait_for_room = false}));
  }
  TIFFIN_LET(view, space.view(kEpochKey));
  if (!view) return fail(Code::kUnavailable, "a document is being deleted; try again");
  return std::string(chars_of(*view));
}

}  // namespace

Prefixes::Prefixes(Client store, std::string_view records_namespace)
    : store_(std::move(store)), common_name_("tiffin-prompts/" + digest_of(records_namespace)) {}

void Prefixes::load(const std::vector<Document>& documents) {
  const std::lock_guard lock(mutex_);
  for (const Document& document : documents) spaces_with_text_[document.digest].set();
}

Prefixes::Use Prefixes::use(std::vector<std::string> digests) {
  {
    const std::lock_guard lock(mutex_);
    in_use_.insert(digests.begin(), digests.end());
  }
  return {nullptr, [this, used = std::move(digests)](void* /*nothing*/) {
            const std::lock_guard lock(mutex_);
            for (const std::string& digest : used) in_use_.erase(in_use_.find(digest));
          }};
}

Result<PrefixScope> Prefixes::scope_for(const std::vector<std::string>& digests) {
  const std::string_view first_digits = std::string_view(digests.at(0)).substr(0, 2);
  std::size_t space = 0;
  std::from_chars(first_digits.begin(), first_digits.end(), space, 16);
  space %= kSpaces;
  TIFFIN_LET(scoped, store_.in_namespace(name_of(space)));
  TIFFIN_LET(epoch, epoch_of(scoped));
  // Record the texts after reading the epoch, so that an invalidation that clears them also ends
  // that epoch.
  const std::lock_guard lock(mutex_);
  for (const std::string& digest : digests) spaces_with_text_[digest].set(space);
  return PrefixScope{name_of(space), std::move(epoch)};
}

bool Prefixes::is_in_use(const std::string& digest) const {
  const std::lock_guard lock(mutex_);
  return in_use_.contains(digest);
}

Status Prefixes::remove(const std::string& digest) {
  std::unique_lock lock(mutex_);
  const std::bitset<kSpaces> spaces = spaces_with_text_[digest];
  lock.unlock();
  for (std::size_t space = 0; space < kSpaces; ++space) {
    if (spaces[space]) TIFFIN_TRY(invalidate(space));
  }
  lock.lock();
  spaces_with_text_.erase(digest);
  return {};
}

std::string Prefixes::name_of(std::size_t space) const {
  return fmt::format("{}/{:02x}", common_name_, space);
}

Status Prefixes::invalidate(std::size_t space) {
  TIFFIN_LET(scoped, store_.in_namespace(name_of(space)));
  // Clear the entries before invalidating. Doing so afterwards could clear those of the next epoch.
  std::vector<std::string> forgotten;
  std::unique_lock lock(mutex_);
  for (auto& [digest, spaces] : spaces_with_text_) {
    if (spaces[space]) forgotten.push_back(digest);
    spaces.reset(space);
  }
  lock.unlock();
  const Result<std::uint64_t> removed = scoped.invalidate();
  if (removed.ok()) return {};
  lock.lock();
  for (const std::string& digest : forgotten) spaces_with_text_[digest].set(space);
  return removed.error();
}

}  // namespace tiffin::service
