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
  TIFFIN_TRY(bucket->list(object_store::kMetadataFolder, {}, {}, kUrgent));
  const std::string key = fmt::format("v1/doctor-{:016x}", random_uint64());
  TIFFIN_LET(etag, bucket->put(key, key, kUrgent));
  const Time start = Clock::now();
  const Result<std::optional<s3::Object>> read = bucket->get(key, kUrgent);
  const Clock::duration latency = Clock::now() - start;
  TIFFIN_TRY(bucket->remove(key, kUrgent));
  TIFFIN_TRY(read);
  if (*read && (*read)->body == key && (*read)->etag == etag) return latency;
  return invalid("a read did not return what was just written; use a strongly consistent server");
}

}  // namespace

Finding check_object_store(const ObjectStoreOptions& options) {
  const Result<Clock::duration> latency = try_requests(options);
  if (!latency.ok()) return make_finding("object store", Level::kFailure, latency.error());
  return {"object store", Level::kOk,
          fmt::format("{} can be listed, written and deleted from, and a read takes {:.0f} ms",
                      options.url, std::chrono::duration<double, std::milli>(*latency).count())};
}

}  // namespace tiffin::doctor
