#include "trace/trace.h"

#include <algorithm>
#include <memory>

#include "base/errors.h"
#include "base/sizes.h"

namespace tiffin::trace {

Result<Trace> Trace::read(std::istream& text, Measure measure) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  Trace trace(measure);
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
    const Result<Request> request = parse_request(line);
    if (!request.ok()) {
      return invalid(
          R"(line {}: {}; write each request on a line in UTF-8, as {{"input_length": 600, )"
          R"("hash_ids": [7, 8]}})",
          number, request.error().message);
    }
    if (const Status added = trace.add(*request); !added.ok())
      return invalid("line {}: {}", number, added.error().message);
  }
  if (trace.requests() == 0) return invalid("it has no requests; write one on each line");
  return trace;
}

Status Trace::add(const Request& request) {
  const std::uint64_t ids = request.blocks.size();
  const std::uint64_t tokens = request.input_tokens.value_or(ids * measure_.block_tokens);
  const std::uint64_t whole = std::min(ids, tokens / measure_.block_tokens);
  if (measure_.in_bytes && !request.block_bytes)
    return invalid(R"(it has no "block_bytes"; give the capacity in tokens)");
  const std::uint64_t weight = measure_.in_bytes ? *request.block_bytes : measure_.block_tokens;
  const std::uint64_t requested = measure_.in_bytes ? ids * weight : tokens;
  if (uses_.size() + whole > kMaxBlockUses || weights_.size() + whole > kMaxDistinctBlocks ||
      ends_.size() >= kMaxBlockUses || requested > (UINT64_MAX / 2) - requested_) {
    return invalid("the trace passes {} blocks, {} uses or 2^63 bytes; replay a part of it",
                   kMaxDistinctBlocks, kMaxBlockUses);
  }
  if (ids < tokens / measure_.block_tokens || ids > divide_up(tokens, measure_.block_tokens))
    ++misfits_;
  requested_ += requested;
  for (const std::uint64_t id : std::span(request.blocks).first(whole)) {
    const auto [known, is_new] = numbers_.try_emplace(id, blocks() + 1);
    if (is_new) {
      weights_.push_back(weight);
      working_set_ += weight;
    }
    uses_.push_back(known->second);
  }
  ends_.push_back(static_cast<std::uint32_t>(uses_.size()));
  return {};
}

}  // namespace tiffin::trace
