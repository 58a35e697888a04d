// Checks the object store with each kind of request that a node sends.
#include "apps/doctor/checks.h"
#include "server/object_store/object_store_tier.h"
#include "util/random.h"

namespace tiffin::doctor {
namespace {

// Returns the time of a small read.
Result<Clock::duration> try_requests(const ObjectStoreOptions& options) {
  using object_store::kUrgent;
  TIFFIN_LET(bucket, object_store::ObjectStoreTier::open_bucket(options));
  TIFFIN_TRY(bucket->refresh_credentials());
  const std::string key = fmt::format("v1/doctor-{:016x}", random_uint64());
  TIFFIN_LET(etag, bucket->put(key, key, kUrgent));
  const Time start = Clock::now();
  const Result<std::optional<std::string>> read = bucket->get_start(key, key.size(), kUrgent);
  const Clock::duration latency = Clock::now() - start;
  const Result<s3::ListPage> page = bucket->list(key, {}, {}, kUrgent);
  TIFFIN_TRY(bucket->remove(key, kUrgent));
  TIFFIN_TRY(read);
  TIFFIN_TRY(page);
  if (*read == key && page->objects.size() == 1 && page->objects[0].etag == etag) return latency;
  return invalid(
      "a read or a listing lacks what was just written; use a strongly consistent server");
}

}  // namespace

Finding check_object_store(const ObjectStoreOptions& options) {
  const Result<Clock::duration> latency = try_requests(options);
  if (!latency.ok()) return make_finding("bucket", Level::kFailure, latency.error());
  return {"bucket", Level::kOk,
          fmt::format("{} can be listed, written and deleted from, and a read takes {:.0f} ms",
                      options.url, std::chrono::duration<double, std::milli>(*latency).count())};
}

}  // namespace tiffin::doctor
