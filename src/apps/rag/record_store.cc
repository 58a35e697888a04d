#include "apps/rag/record_store.h"

#include <array>
#include <nlohmann/json.hpp>

#include "util/log.h"

namespace tiffin::rag {
namespace {

constexpr int kRecordFormat = 2;

std::string_view payload_of(std::string_view record) {
  return record.substr(record.find('\n') + 1);
}

}  // namespace

Status RecordStore::load(const Visitor& visit) const {
  TIFFIN_LET(objects, store_.list(prefix_, 2 * kMaxDocuments, {.timeout = kSlowCallTimeout}));
  for (const ObjectInfo& object : objects) {
    TIFFIN_LET(view, store_.view(object.key));
    const std::string_view record = view ? as_text(*view) : "";
    try {
      const auto header = http::Json::parse(record.substr(0, record.find('\n')));
      if (header.at("format") == 1 || header.at("format") == kRecordFormat) {
        visit(object.key.substr(prefix_.size()), header, payload_of(record));
      } else {
        log_warning("skipped the record '{}' of another release", printable(object.key));
      }
    } catch (const http::Json::exception&) {
      log_warning("skipped the corrupt record '{}'", printable(object.key));
    }
  }
  return {};
}

Status RecordStore::write(std::string_view name, http::Json header,
                          std::string_view payload) const {
  header["format"] = kRecordFormat;
  const std::string record = fmt::format("{}\n{}", http::dump_json(header), payload);
  TIFFIN_TRY(store_.put(key_of(name), source_of(record), {.pin = Pin::kHard, .overwrite = true}));
  return {};
}

Status RecordStore::make_durable(std::string_view name, const CallOptions& call) const {
  Status flushed = store_.flush({.timeout = kSlowCallTimeout, .stop = call.stop});
  if (flushed.ok() || flushed.error().code != Code::kStoreFull) return flushed;
  // The object that did not fit on disk may be another one. Demoting succeeds only for an object
  // that is on disk, so it shows whether this record is.
  const std::string key = key_of(name);
  TIFFIN_LET(demoted, store_.demote(std::array<std::string_view, 1>{key}, call));
  return demoted[0].ok() && *demoted[0] ? Status() : flushed;
}

Result<std::optional<std::string>> RecordStore::payload(std::string_view name) const {
  TIFFIN_LET(view, store_.view(key_of(name)));
  if (!view) return std::nullopt;
  return std::string(payload_of(as_text(*view)));
}

Status RecordStore::remove(std::string_view name) const {
  TIFFIN_TRY(store_.remove(key_of(name), true));
  return {};
}

}  // namespace tiffin::rag
