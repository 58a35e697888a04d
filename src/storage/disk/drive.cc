#include "storage/disk/drive.h"

#include <algorithm>
#include <chrono>

#include "util/clock.h"

namespace tiffin::disk {
namespace {

constexpr std::uint64_t kMinSizeBytes = kMiB;
constexpr std::uint64_t kMaxSizeBytes = std::uint64_t{1} << 50U;

std::uint64_t today() {
  const auto now = wall_time().time_since_epoch();
  return static_cast<std::uint64_t>(std::chrono::floor<std::chrono::days>(now).count());
}

// Calls use(file offset, offset in the range, length) for each part of `pieces` that holds bytes
// [start, start + bytes) of the value. Stops and returns false if a call does.
template <class Use>
bool for_range(std::span<const Piece> pieces, std::uint64_t start, std::uint64_t bytes, Use use) {
  std::uint64_t position = 0;
  for (const Piece& piece : pieces) {
    const std::uint64_t from = std::max(start, position);
    const std::uint64_t to = std::min(start + bytes, position + piece.bytes);
    if (from < to && !use(piece.offset + from - position, from - start, to - from)) return false;
    position += piece.bytes;
  }
  return true;
}

}  // namespace

Status Drive::check_size(std::uint64_t bytes) {
  if (bytes >= kMinSizeBytes && bytes <= kMaxSizeBytes) return {};
  return invalid("the disk size is {}; give {} to {}, with a unit such as 100GiB",
                 format_size(bytes), format_size(kMinSizeBytes), format_size(kMaxSizeBytes));
}

Result<std::unique_ptr<Drive>> Drive::open(DiskOptions options, FileSystem& files, Folder& folder) {
  options.folder = folder.path;
  TIFFIN_LET(opened, folder.open_files(files, options.io != DiskIo::kBuffered));
  return std::make_unique<Drive>(std::move(options), std::move(folder.lock), std::move(opened));
}

Drive::Drive(DiskOptions options, Fd lock, DriveFiles files)
    : options_(std::move(options)),
      lock_(std::move(lock)),
      files_(std::move(files)),
      allocator_(options_.size_bytes, *files_.payloads) {}

Drive::~Drive() {
  if (queue_) queue_->close();
}

ValueState Drive::verify(const Record& record) {
  PageBuffer buffer;
  return verify_value(*files_.payloads, record, buffer);
}

bool Drive::copy_payload(std::span<const Piece> from, std::span<const Piece> to) {
  const PageBuffer buffer(4 * kMiB);
  const auto transfer = [&](Direction direction) {
    return [&, direction](std::uint64_t offset, std::uint64_t at, std::uint64_t bytes) {
      iovec memory{&buffer.bytes()[at], round_up(bytes, kPageBytes)};
      return files_.payloads->transfer_all(direction, {&memory, 1}, page_start(offset));
    };
  };
  const std::uint64_t size = total_bytes(from);
  for (std::uint64_t start = 0; start < size; start += buffer.bytes().size()) {
    if (!for_range(from, start, buffer.bytes().size(), transfer(Direction::kRead))) return false;
    if (size <= kMaxPackedBytes) {
      // Read, modify and write the target page, which may hold values that were just moved there.
      const std::span<std::byte> value = buffer.bytes().subspan(from[0].offset % kPageBytes, size);
      const std::span<std::byte> page = buffer.bytes().subspan(kPageBytes, kPageBytes);
      const std::uint64_t page_offset = page_start(to[0].offset);
      if (!files_.payloads->read(page, page_offset)) return false;
      std::ranges::copy(value, page.subspan(to[0].offset % kPageBytes).begin());
      return files_.payloads->write(page, page_offset);
    }
    if (!for_range(to, start, buffer.bytes().size(), transfer(Direction::kWrite))) return false;
  }
  return true;
}

// Each file first gives up the space that it no longer needs, which the other may need.
bool Drive::set_file_sizes() {
  const std::uint64_t records_end =
      std::min(allocator_.usable_records_end(), ExtentAllocator::records_end(options_.size_bytes));
  if (files_.records->size() > records_end) files_.records->resize(records_end);
  if (!files_.payloads->resize(ExtentAllocator::payloads_end(options_.size_bytes))) ++start_errors_;
  for (const Piece& lent : allocator_.lent_ranges())
    files_.payloads->punch_hole(lent.offset, lent.bytes);
  const bool has_records =
      records_end <= files_.records->reservable_bytes() && files_.records->reserve(records_end);
  is_reserved_ = reserve_payloads() && has_records;
  metadata_writer_->record_file_sizes();
  allocator_.grow_in_steps();
  return is_reserved_;
}

bool Drive::reserve_payloads() {
  const std::uint64_t end = ExtentAllocator::payloads_end(options_.size_bytes);
  RangeSet needed;
  needed.add(0, end);
  for (const Piece& lent : allocator_.lent_ranges())
    needed.remove(lent.offset, lent.offset + lent.bytes);
  // A reservation that fails keeps what it has allocated, and would leave the file system full.
  if (kPageBytes + allocator_.payload_capacity() > files_.payloads->reservable_bytes())
    return false;
  return std::ranges::all_of(needed.extract(0, SIZE_MAX, end), [&](const Piece& range) {
    return files_.payloads->reserve_range(range.offset, range.bytes);
  });
}

Status Drive::start(const EventFd& completion_event) {
  metadata_writer_ =
      std::make_unique<MetadataWriter>(*files_.records, *files_.payloads, completion_event);
  TIFFIN_TRY(metadata_writer_->start());
  TIFFIN_LET(submission_event, EventFd::create());
  queue_ = std::make_unique<IoQueue>(completion_event, std::move(submission_event));
  io_method_ = "threads";
  if (options_.io == DiskIo::kAuto) {
    Result<std::unique_ptr<IoEngine>> uring = start_uring_engine(*queue_, *files_.payloads);
    io_method_ = uring.ok() ? "io_uring" : fmt::format("threads ({})", uring.error().message);
    if (uring.ok()) engine_ = std::move(*uring);
  }
  io_method_ += files_.payloads->is_direct() ? ", O_DIRECT" : ", buffered";
  if (engine_) return {};
  TIFFIN_LET(threads, start_thread_engine(*queue_, *files_.payloads));
  engine_ = std::move(threads);
  return {};
}

void Drive::add(Direction direction, IoRequest request) {
  if (direction == Direction::kWrite) unsubmitted_bytes_ += request.memory.size();
  (direction == Direction::kRead ? reads_ : writes_).push_back(std::move(request));
}

void Drive::submit(bool more_writes_follow) {
  constexpr std::size_t kMaxHeldWrites = 512;
  constexpr std::uint64_t kMaxHeldBytes = 256 * kKiB;
  submit_reads();
  if (!more_writes_follow || writes_.size() >= kMaxHeldWrites ||
      unsubmitted_bytes_ >= kMaxHeldBytes) {
    allocator_.close_page();
    unsubmitted_bytes_ = 0;
    submit_requests(Direction::kWrite);
  }
  metadata_writer_->submit();
  if (const auto& growth = allocator_.growth();
      growth && !std::exchange(has_submitted_growth_, true))
    metadata_writer_->grow_records(*growth);
}

void Drive::submit_reads() { submit_requests(Direction::kRead); }

void Drive::submit_requests(Direction direction) {
  const bool reading = direction == Direction::kRead;
  auto operations = Operation::plan(direction, std::exchange(reading ? reads_ : writes_, {}));
  operations_ += operations.size();
  for (const auto& operation : operations)
    (reading ? read_bytes_ : written_bytes_) += operation->bytes();
  queue_->add(std::move(operations));
}

std::vector<IoCompletion> Drive::take_completions() {
  const std::optional<bool> grown =
      has_submitted_growth_ ? metadata_writer_->take_growth_result() : std::nullopt;
  if (grown) {
    has_submitted_growth_ = false;
    // A drive that runs without a reservation relies on the file system's free space throughout.
    allocator_.end_growth(*grown || !is_reserved_);
  }
  return queue_->take_completions();
}

// The sync that makes the pin durable covers the header too.
void Drive::note_pinned_block() {
  if (std::exchange(files_.header.has_no_pinned_blocks, 0) != 0)
    metadata_writer_->write(0, encode(files_.header));
}

void Drive::sync(std::uint64_t sequence) {
  if (options_.write_budget_bytes > 0 && metadata_writer_->has_unsynced_changes()) {
    budget_allows(0);
    metadata_writer_->write(0, encode(files_.header));
  }
  metadata_writer_->submit(sequence);
}

bool Drive::budget_allows(std::uint64_t bytes) {
  if (options_.write_budget_bytes == 0) return true;
  const std::uint64_t day = today();
  if (std::exchange(files_.header.budget_day, day) != day) files_.header.budget_spent = 0;
  const std::uint64_t written = written_bytes();
  files_.header.budget_spent += written - std::exchange(charged_bytes_, written);
  return files_.header.budget_spent + unsubmitted_bytes_ + bytes <= options_.write_budget_bytes;
}

}  // namespace tiffin::disk
