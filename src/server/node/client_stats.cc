#include "server/node/client_stats.h"

namespace tiffin::node {

std::vector<std::uint8_t> lookup_results_of(const store::ObjectTable& objects,
                                            const wire::Keys& keys) {
  std::vector<std::uint8_t> results;
  for (const std::string_view key : keys.keys)
    results.push_back(static_cast<std::uint8_t>(objects.lookup_result_of(keys.scope, key)));
  return results;
}

void add_client_counts(store::Store& store, const wire::Count& count) {
  shm::NamespaceCounts counts{.saved_microseconds = count.saved_microseconds};
  for (const wire::Count::Read& read : count.reads) {
    if (read.result < shm::kLookupResults)
      counts.reads.by_result[read.result] += {read.keys, read.bytes, read.tokens};
  }
  if (count.has_reads() && check_namespace(count.namespace_name).ok())
    store.count(count.namespace_name, counts);
  for (const wire::Count::Call& call : count.calls) {
    if (call.operation >= shm::kOperations || call.failure > shm::CallCounts::kCodes) continue;
    store.count(shm::FinishedCall{static_cast<shm::Operation>(call.operation),
                                  static_cast<Code>(call.failure), call.nanoseconds});
  }
}

}  // namespace tiffin::node
