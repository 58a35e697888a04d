#include "storage/disk/check.h"

#include <algorithm>

#include "storage/disk/folder_lock.h"
#include "storage/disk/recovery_scan.h"

namespace tiffin::disk {

Result<CheckReport> check(const std::string& folder, const CheckListener& listener) {
  const Result<Fd> lock = lock_folder(folder);
  if (!lock.ok()) return lock.error();
  FileSystem& files = real_file_system();
  TIFFIN_LET(records, files.open(fmt::format("{}/{}", folder, kRecordsName), OpenMode::kExisting));
  TIFFIN_LET(payloads,
             files.open(fmt::format("{}/{}", folder, kPayloadsName), OpenMode::kExisting));
  if (!records && !payloads) return no_store_error(folder);
  TIFFIN_LET(scan, RecoveryScan::run(folder, records.get(), payloads.get()));

  const std::unordered_set<std::uint64_t> epochs = scan.namespace_epochs();
  std::erase_if(scan.records, [&](const Record& record) {
    return record.head().type != RecordType::kObject || !epochs.contains(record.head().epoch);
  });
  std::ranges::sort(scan.records, {},
                    [](const Record& record) { return record.pieces()[0].offset; });

  CheckReport report{.objects = scan.records.size(),
                     .corrupt_records = scan.corrupt_count,
                     .header = scan.header,
                     .refusal_reason = scan.refusal_reason};
  for (const Record& record : scan.records) {
    report.bytes += record.head().size;
    report.compressed_objects += record.head().is_compressed;
    report.saved_bytes += record.head().size - record.payload_bytes();
    if (record.head().state.hidden != 0) ++report.hidden_objects;
  }
  PageBuffer buffer;
  std::uint64_t done = 0;
  for (const Record& record : scan.records) {
    if (verify_value(*payloads, record, buffer) != ValueState::kValid) {
      ++report.corrupt_values;
      listener.on_corrupt_value(record.key());
    }
    done += record.head().size;
    listener.on_progress(done, report.bytes);
  }
  return report;
}

}  // namespace tiffin::disk
