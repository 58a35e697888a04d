#include "server/trace/trace.h"

#include <algorithm>
#include <memory>

#include "server/trace/request_log.h"
#include "util/errors.h"

namespace tiffin::trace {
namespace {

Status read_lines(std::istream& text, RequestLog& log) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const auto buffer = std::make_unique_for_overwrite<char[]>(kMaxLineBytes + 1);
  for (std::uint64_t number = 1; !text.eof(); ++number) {
    text.getline(buffer.get(), kMaxLineBytes + 1);
    if (text.bad()) return errno_error("read it");
    if (text.fail() && !text.eof())
      return invalid("line {} is longer than {}; write one request a line", number, kMaxLineBytes);
    std::string_view line(buffer.get(),
                          static_cast<std::size_t>(text.gcount()) - (text.eof() ? 0 : 1));
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const Result<TraceRecord> record = parse_record(line);
    const Status added = record.ok() ? log.add(*record) : Status(record.error());
    if (!added.ok()) return invalid("line {}: {}", number, added.error().message);
  }
  return {};
}

}  // namespace

Result<Trace> Trace::read(std::istream& text, const ReadOptions& options) {
  RequestLog log(options);
  TIFFIN_TRY(read_lines(text, log));
  TIFFIN_LET(block_tokens, log.finish());
  Trace trace;
  trace.block_tokens_ = block_tokens;
  trace.length_mismatches_ = log.length_mismatches(block_tokens);
  std::vector<Block> block_of_prefix(log.prefix_count());
  for (const RequestLog::Entry& entry : log.entries()) {
    const std::uint64_t ids = entry.ids;
    const std::uint64_t tokens = entry.input_tokens.value_or(ids * block_tokens);
    const std::uint64_t weight = options.in_bytes ? entry.block_bytes : block_tokens;
    const std::uint64_t requested = options.in_bytes ? ids * weight : tokens;
    if (requested > (UINT64_MAX / 2) - trace.requested_)
      return invalid("the trace passes 2^63 bytes; replay a part of it");
    trace.requested_ += requested;
    for (const std::uint32_t prefix :
         log.prefixes(entry).first(std::min(ids, tokens / block_tokens))) {
      Block& block = block_of_prefix[prefix];
      if (block == 0) {
        trace.weights_.push_back(weight);
        trace.working_set_ += weight;
        block = trace.blocks();
      }
      trace.uses_.push_back(block);
    }
    trace.ends_.push_back(static_cast<std::uint32_t>(trace.uses_.size()));
  }
  return trace;
}

}  // namespace tiffin::trace
