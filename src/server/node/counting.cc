#include "server/node/counting.h"

namespace tiffin::node {

std::vector<std::uint8_t> fates_of(const store::ObjectTable& objects, const wire::Keys& keys) {
  std::vector<std::uint8_t> fates;
  for (const std::string_view key : keys.keys)
    fates.push_back(static_cast<std::uint8_t>(objects.fate_of(keys.scope, key)));
  return fates;
}

void take_counts(store::Store& store, const wire::Count& count) {
  for (const wire::Count::Read& read : count.reads) {
    if (read.fate < index::kFates)
      store.count(static_cast<index::Fate>(read.fate), {read.keys, read.bytes, read.tokens});
  }
  for (const wire::Count::Call& call : count.calls) {
    if (call.operation >= index::kOperations || call.failure > index::CallCounts::kCodes) continue;
    store.count({static_cast<index::Operation>(call.operation), static_cast<Code>(call.failure),
                 call.nanoseconds});
  }
}

}  // namespace tiffin::node
