// The records of a trace as they were read, before their order and their block size are known.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "server/trace/trace.h"

namespace tiffin::trace {

class RequestLog {
 public:
  struct Entry {
    std::uint32_t first = 0;  // Of its prefixes.
    std::uint32_t ids = 0;
    std::optional<std::uint64_t> input_tokens;
    std::uint64_t block_bytes = 0;
    std::optional<double> time;
  };

  explicit RequestLog(const ReadOptions& options) : options_(options) {}

  Status add(const Record& record);
  // Puts the entries in order, and returns the tokens of a block. A trace that can be read in two
  // ways is an error.
  Result<std::uint64_t> finish();

  std::span<const Entry> entries() const { return entries_; }
  // For each id, a number that is equal only where all the ids up to it are. So ids that digest
  // only their own block come out like those that digest the whole prefix.
  std::span<const std::uint32_t> prefixes(const Entry& entry) const {
    return std::span(prefixes_).subspan(entry.first, entry.ids);
  }
  // Above every prefix's number.
  std::uint32_t prefix_count() const { return prefix_count_; }
  // How many entries have a length that does not go with their number of ids.
  std::uint64_t misfits(std::uint64_t block_tokens) const;

 private:
  struct Session {
    // While the ids count up from 0 or 1 without a gap, the highest that may come next.
    std::optional<std::uint64_t> next_id = 1;
    std::optional<std::uint64_t> first_id;  // Of its last request that had several.
  };
  using Link = std::pair<std::uint32_t, std::uint64_t>;  // A prefix, and the id that follows it.
  struct LinkHash {
    std::size_t operator()(const Link& link) const noexcept;
  };

  Result<std::uint32_t> empty_prefix(const Record& record);
  void note_session(const Record& record);
  Status check_sessions() const;
  Status sort_by_time();
  Result<std::uint64_t> find_block_tokens() const;

  ReadOptions options_;
  std::vector<Entry> entries_;
  std::vector<std::uint32_t> prefixes_;
  std::uint32_t prefix_count_ = 0;
  std::unordered_map<Link, std::uint32_t, LinkHash> prefix_after_;
  std::unordered_map<std::string, std::uint32_t> empty_prefixes_;  // By model and scope.
  std::optional<std::uint64_t> stated_block_tokens_;
  bool states_scope_ = false;
  std::unordered_map<std::string, Session> sessions_;
  std::uint64_t later_turns_ = 0;
  std::uint64_t turns_that_begin_anew_ = 0;
};

}  // namespace tiffin::trace
