#include "client/pipelined_get.h"

#include <algorithm>
#include <deque>

#include "client/copier.h"
#include "util/kernels/copy_stream.h"

namespace tiffin::client {
namespace {

constexpr std::size_t kKeysPerLookup = 128;

}  // namespace

Result<std::vector<PipelinedGet::Length>> PipelinedGet::run(std::span<const GetItem> items,
                                                            Keys keys) {
  const Session& session = call_.session();
  if (items.size() <= kKeysPerLookup || !session.is_local() || call_.device() != nullptr)
    return std::vector<Length>();
  group_at_start_ = session.table().header().last_group.get();
  lengths_.reserve(items.size());
  std::uint64_t buffer_bytes = 0;
  for (const GetItem& item : items) buffer_bytes += size_of(item.buffer);

  // Both outlive the copy threads.
  std::deque<Lookup> lookups;
  std::deque<kernels::CopyPlan> plans;
  const auto read = [&](kernels::CopyStream& stream) -> Status {
    std::uint64_t bytes = 0;
    while (lengths_.size() < items.size()) {
      const std::size_t first = lengths_.size();
      const std::size_t count = std::min(kKeysPerLookup, items.size() - first);
      Lookup& lookup = lookups.emplace_back(call_, Lookup::Mode::kReference);
      TIFFIN_TRY(lookup.run_local(keys.subspan(first, count)));
      if (!plan_copies(items.subspan(first, count), lookup, plans.emplace_back())) break;
      stream.append(plans.back());
      bytes += plans.back().bytes();
    }
    Copier copier(call_, Direction::kToDevice);
    return copier.repeat(bytes, [&] { return !stream.finish(); });
  };
  Status status;
  kernels::CopyStream::run(session.options().copy_threads, buffer_bytes,
                           [&](kernels::CopyStream& stream) { status = read(stream); });
  TIFFIN_TRY(status);
  return std::move(lengths_);
}

bool PipelinedGet::is_overtaken_by(const Lookup& lookup, std::size_t count) const {
  const shm::Table& table = call_.session().table();
  if (table.header().last_group.get() == group_at_start_) return false;
  for (std::size_t i = 0; i < count; ++i) {
    if (shm::committed_since(table, lookup[i], group_at_start_)) return true;
  }
  return false;
}

bool PipelinedGet::plan_copies(std::span<const GetItem> items, const Lookup& lookup,
                               kernels::CopyPlan& plan) {
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (!lookup.is_in_memory(i) || items[i].offset || size_of(items[i].buffer) < lookup[i].size)
      return false;
  }
  if (is_overtaken_by(lookup, items.size())) return false;
  plan.reserve(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) {
    plan.scatter(lookup.bytes(i), items[i].buffer);
    lookup.report_use(i);
    lengths_.emplace_back()->emplace(lookup[i].size);
  }
  return true;
}

}  // namespace tiffin::client
