#include "disk/drive.h"

#include <algorithm>
#include <chrono>
#include <filesystem>

#include "disk/folder_lock.h"

namespace tiffin::disk {
namespace {

constexpr std::uint64_t kMinSizeBytes = kMiB;
constexpr std::uint64_t kMaxSizeBytes = std::uint64_t{1} << 50U;

std::uint64_t today() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint64_t>(std::chrono::floor<std::chrono::days>(now).count());
}

// Calls `use` with each stretch of `pieces` that lies in [start, start + bytes) of their value.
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

Result<std::unique_ptr<Drive>> Drive::open(const DiskOptions& options, FileSystem& files,
                                           Survey& survey) {
  TIFFIN_TRY(check_size(options.size_bytes));
  std::error_code failure;
  DiskOptions anchored = options;
  anchored.folder = std::filesystem::absolute(options.folder, failure);
  if (!failure) std::filesystem::create_directories(anchored.folder, failure);
  if (failure) {
    return invalid("cannot make the folder '{}': {}; choose one that you can write to",
                   printable(options.folder), failure.message());
  }
  const std::string& folder = anchored.folder;
  const std::string records_path = fmt::format("{}/{}", folder, kRecordsName);
  const std::string payloads_path = fmt::format("{}/{}", folder, kPayloadsName);
  TIFFIN_LET(lock, lock_folder(folder));
  {
    // A newer format may have other files, and must not gain ours.
    TIFFIN_LET(records, files.open(records_path, OpenMode::kExisting));
    TIFFIN_LET(payloads, files.open(payloads_path, OpenMode::kExisting));
    TIFFIN_LET(found, Survey::take(folder, records.get(), payloads.get()));
    survey = std::move(found);
  }
  sign_folder(folder);
  TIFFIN_LET(records, files.open(records_path, OpenMode::kBuffered));
  TIFFIN_LET(payloads,
             files.open(payloads_path,
                        options.io == DiskIo::kBuffered ? OpenMode::kBuffered : OpenMode::kDirect));
  return std::make_unique<Drive>(std::move(anchored), std::move(lock), std::move(records),
                                 std::move(payloads), survey.header);
}

Drive::Drive(DiskOptions options, Fd lock, std::unique_ptr<File> records,
             std::unique_ptr<File> payloads, const Header& header)
    : options_(std::move(options)),
      lock_(std::move(lock)),
      records_(std::move(records)),
      payloads_(std::move(payloads)),
      header_(header),
      space_(options_.size_bytes, *payloads_) {}

Drive::~Drive() {
  if (queue_) queue_->close();
}

void Drive::stamp(std::uint32_t identity, std::uint64_t run_count, std::uint64_t run,
                  std::uint64_t next_run) {
  header_.identity = identity;
  header_.run_count = run_count;
  header_.run = run;
  header_.next_run = next_run;
  if (!records_->write(encode(header_), 0) || !records_->sync()) ++start_errors_;
}

bool Drive::copy_payload(std::span<const Piece> from, std::span<const Piece> to) {
  const PageBuffer buffer(4 * kMiB);
  const auto mover = [&](Direction direction) {
    return [&, direction](std::uint64_t offset, std::uint64_t at, std::uint64_t bytes) {
      iovec memory{&buffer.bytes()[at], round_up(bytes, kPageBytes)};
      return payloads_->transfer_all(direction, {&memory, 1}, offset - (offset % kPageBytes));
    };
  };
  std::uint64_t size = 0;
  for (const Piece& piece : from) size += piece.bytes;
  for (std::uint64_t start = 0; start < size; start += buffer.bytes().size()) {
    if (!for_range(from, start, buffer.bytes().size(), mover(Direction::kRead))) return false;
    if (size <= kMaxPackedBytes) {
      // The target page may hold values that were moved just before.
      const std::span<std::byte> value = buffer.bytes().subspan(from[0].offset % kPageBytes, size);
      const std::span<std::byte> page = buffer.bytes().subspan(kPageBytes, kPageBytes);
      const std::uint64_t page_offset = to[0].offset - (to[0].offset % kPageBytes);
      if (!payloads_->read(page, page_offset)) return false;
      std::ranges::copy(value, page.subspan(to[0].offset % kPageBytes).begin());
      return payloads_->write(page, page_offset);
    }
    if (!for_range(to, start, buffer.bytes().size(), mover(Direction::kWrite))) return false;
  }
  return true;
}

bool Drive::set_file_sizes() {
  const std::uint64_t size = options_.size_bytes;
  const PageBuffer page(kPageBytes);
  std::ranges::fill(page.bytes(), std::byte{0});
  const std::string header = encode(Header{});
  std::ranges::copy(std::as_bytes(std::span(header)), page.bytes().begin());
  if (records_->size() > Space::records_end(size)) records_->resize(Space::records_end(size));
  if (!payloads_->resize(Space::payloads_end(size)) || !payloads_->write(page.bytes(), 0)) {
    ++start_errors_;
  }
  records_->reserve(kPageBytes + Space::own_record_bytes(size));
  const bool reserved = payloads_->reserve(Space::payloads_end(size));
  scribe_->accept_size();
  space_.return_borrowed_to_file_system();
  return reserved;
}

Status Drive::start(const Bell& done) {
  scribe_ = std::make_unique<Scribe>(*records_, *payloads_, done);
  TIFFIN_TRY(scribe_->start());
  TIFFIN_LET(arrived, Bell::create());
  queue_ = std::make_unique<IoQueue>(done, std::move(arrived));
  io_method_ = "threads";
  if (options_.io == DiskIo::kAuto) {
    Result<std::unique_ptr<Engine>> uring = start_uring_engine(*queue_, *payloads_);
    io_method_ = uring.ok() ? "io_uring" : fmt::format("threads ({})", uring.error().message);
    if (uring.ok()) engine_ = std::move(*uring);
  }
  io_method_ += payloads_->is_direct() ? ", O_DIRECT" : ", buffered";
  if (engine_) return {};
  TIFFIN_LET(threads, start_thread_engine(*queue_, *payloads_));
  engine_ = std::move(threads);
  return {};
}

void Drive::add(Direction direction, Move move) {
  if (direction == Direction::kWrite) unsent_bytes_ += move.memory.size();
  (direction == Direction::kRead ? reads_ : writes_).push_back(std::move(move));
}

void Drive::send() {
  space_.close_page();
  unsent_bytes_ = 0;
  for (const Direction direction : {Direction::kRead, Direction::kWrite}) {
    const bool reading = direction == Direction::kRead;
    auto operations = Operation::plan(direction, std::exchange(reading ? reads_ : writes_, {}));
    operations_ += operations.size();
    for (const auto& operation : operations)
      (reading ? read_bytes_ : written_bytes_) += operation->bytes();
    queue_->add(std::move(operations));
  }
  scribe_->send();
}

void Drive::sync(std::uint64_t ticket) {
  if (options_.write_budget_bytes > 0 && scribe_->has_unsynced_changes()) {
    budget_allows(0);
    scribe_->write(0, encode(header_));
  }
  scribe_->send(ticket);
}

bool Drive::budget_allows(std::uint64_t bytes) {
  if (options_.write_budget_bytes == 0) return true;
  const std::uint64_t day = today();
  if (std::exchange(header_.budget_day, day) != day) header_.budget_spent = 0;
  const std::uint64_t written = written_bytes();
  header_.budget_spent += written - std::exchange(charged_bytes_, written);
  return header_.budget_spent + unsent_bytes_ + bytes <= options_.write_budget_bytes;
}

}  // namespace tiffin::disk
