// Mooncake's data calls, on the nodes of a pool. docs/mooncake.md lists where they differ.
//
// For any thread. A result has an entry for each key, and a failure is a code.
#pragma once

#include <functional>

#include "apps/mooncake/rows.h"
#include "apps/mooncake/segments.h"
#include "apps/mooncake/staging.h"
#include "apps/mooncake/written.h"
#include "util/fork.h"

namespace tiffin::mooncake {

enum class Write : std::uint8_t { kPut, kUpsert };

class Store {
 public:
  static Result<std::shared_ptr<Store>> open(Settings settings);
  explicit Store(Settings settings) : settings_(std::move(settings)) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): an error is read only where there is one.
  ~Store() { close(); }

  // Ends the calls that are under way, and takes the lent node out of the pool. False if that
  // lost a hard pin or a flush failed, which it logs.
  bool close();
  // The lent node's in the roster, or empty.
  const std::string& member_name() const { return member_name_; }
  Status check_health();
  const Settings& settings() const { return settings_; }
  Buffers& buffers() { return buffers_; }

  Codes put(std::span<const PutItem> items, const Config& config, Write write, Memory memory);
  Codes remove(Keys keys, bool force);
  // The number removed, or a code.
  std::int64_t remove_matching(const std::string& pattern, bool force);
  // Removes those that this client wrote, if all their copies are on `segment` or that is empty.
  std::vector<bool> clear(Keys keys, std::string_view segment);

  // The lengths.
  Codes get(std::span<const GetItem> items, Memory memory);
  Codes sizes(Keys keys);
  // These give nothing for any kind of failure.
  std::vector<std::optional<View>> views(Keys keys);
  std::vector<Staged> stage(Keys keys);
  std::vector<std::vector<CopyInfo>> copies(Keys keys);

 private:
  static constexpr std::size_t kMostTried = 8;  // Nodes, for one call.

  using Call = std::function<Status(const Client&)>;
  using Order = std::function<std::vector<Segment*>(const Pool&)>;

  Segments& segments() { return segments_.get().of(settings_); }
  // Runs `call` on the first node that works, of those that `order` gives or of all. False: there
  // is none to try.
  Result<bool> through_any(const Call& call, const Order& order = nullptr);
  // Has each row read on the near node that holds its key, or else on any. Fills in the codes of
  // the rows that no node answers for.
  void read(Keys keys, Rows rows, Codes& codes,
            const std::function<Status(const Client&, const Rows&)>& visit);
  Batch<std::vector<CopyInfo>> locate(Keys keys);
  void put_rows(std::span<const PutItem> items, const Rows& rows, const Config& config,
                std::string_view holder, PutOptions options, const CallOptions& call, Codes& codes);
  void excuse_duplicates(std::span<const PutItem> items, Rows rows, Codes& codes);
  void upsert_rows(std::span<const PutItem> items, const Rows& rows, const Config& config,
                   PutOptions options, const CallOptions& call, Codes& codes);

  struct Following {
    Segments& of(const Settings& settings) {
      std::call_once(made, [&] { segments.emplace(settings); });
      return segments.value();
    }
    std::once_flag made;
    std::optional<Segments> segments;
  };

  const Settings settings_;
  std::optional<Node> node_;
  std::string member_name_;
  std::once_flag closed_;
  PerProcess<Following> segments_;
  std::shared_ptr<Staging> staging_;
  Buffers buffers_;
  Written written_;
};

}  // namespace tiffin::mooncake
