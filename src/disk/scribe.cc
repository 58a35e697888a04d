#include "disk/scribe.h"

#include <algorithm>

#include "base/thread.h"
#include "disk/format.h"

namespace tiffin::disk {

Scribe::~Scribe() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

Status Scribe::start() {
  TIFFIN_LET(thread, start_thread("tiffin-records", [this] { run(); }));
  thread_ = std::move(thread);
  return {};
}

void Scribe::accept_size() { written_end_ = records_.size(); }

void Scribe::write(std::uint64_t offset, std::string_view bytes) { add(offset, bytes, false); }

void Scribe::erase(std::uint64_t offset, std::size_t bytes) {
  add(offset, std::string(bytes, '\0'), true);
}

void Scribe::add(std::uint64_t offset, std::string_view bytes, bool erases) {
  unsynced_ = true;
  if (!collected_.empty() && collected_.back().erases == erases &&
      collected_.back().offset + collected_.back().bytes.size() == offset) {
    collected_.back().bytes += bytes;
  } else {
    collected_.push_back({offset, std::string(bytes), erases});
  }
}

void Scribe::send(std::uint64_t ticket) {
  if (collected_.empty() && ticket == 0) return;
  {
    const std::scoped_lock lock(mutex_);
    std::ranges::move(collected_, std::back_inserter(sent_));
    wanted_ticket_ = std::max(wanted_ticket_, ticket);
  }
  collected_.clear();
  if (ticket > 0) unsynced_ = false;
  changed_.notify_one();
}

void Scribe::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !sent_.empty() || wanted_ticket_ > synced_; });
    if (stopping_) return;
    const std::vector<Change> changes = std::exchange(sent_, {});
    const std::uint64_t ticket = wanted_ticket_;
    lock.unlock();
    if (health_ == Health::kSound) apply(changes, ticket > synced_);
    if (synced_.exchange(ticket) < ticket) done_.ring();
    lock.lock();
  }
}

void Scribe::apply(const std::vector<Change>& changes, bool sync) {
  // Someone else has cut the file, so what the node believes to be durable is not.
  if (records_.size() < written_end_) {
    ++errors_;
    abandon();
    return;
  }
  for (const Change& change : changes) {
    for (std::uint64_t page = change.offset / kPageBytes;
         page * kPageBytes < change.offset + change.bytes.size(); ++page) {
      if (dirty_pages_.empty() || dirty_pages_.back() != page) dirty_pages_.push_back(page);
    }
    if (records_.write(change.bytes, change.offset)) {
      written_end_ = std::max(written_end_.load(), change.offset + change.bytes.size());
      continue;
    }
    ++errors_;
    // A record that never reached the file needs no erasing.
    if (change.erases && change.offset < records_.size()) {
      abandon();
      return;
    }
  }
  if (!sync) return;
  // Payloads first: a record that is durable before its payload would only be a wasted read.
  if (!payloads_.sync()) ++errors_;
  if (!records_.sync()) {
    ++errors_;
    abandon();
  }
  std::ranges::sort(dirty_pages_);
  const auto distinct = std::ranges::unique(dirty_pages_).begin() - dirty_pages_.begin();
  written_bytes_ += static_cast<std::uint64_t>(distinct) * kPageBytes;
  dirty_pages_.clear();
}

void Scribe::abandon() { health_ = records_.destroy() ? Health::kAbandoned : Health::kUnsafe; }

}  // namespace tiffin::disk
