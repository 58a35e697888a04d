// Makes calls with the production client and records them in the history. It checks at once what
// needs no other call: that a read is exact, and that a call ends by its deadline.
#pragma once

#include "history.h"
#include "host.h"

namespace tiffin::simulation {

class RecordingClient {
 public:
  RecordingClient(Scheduler& scheduler, History& history, Host& host, const Client& client)
      : scheduler_(scheduler), history_(history), host_(host), client_(client) {}

  // The keys of a call must have one namespace and kind. Blocks form a chain, in the given order.
  bool put(std::span<const Key> keys, const PutOptions& options, std::size_t max_size);
  // Returns the recorded operation of each key.
  std::vector<const Operation*> get(std::span<const Key> keys, LeaseId lease = LeaseId::kNone);
  void lease_and_get(std::span<const Key> keys);
  bool remove(const Key& key, bool force);
  void set_pin(const Key& key, Pin pin);
  void invalidate(const std::string& namespace_name);
  void flush();
  // These change nothing that the history could show.
  void wait(const Key& key);
  void demote(const Key& key);

  Client client_for(const Key& key) const {
    return client_.in_namespace(key.namespace_name)->with_kind(key.kind);
  }

  // Returns call(options), and checks how long it took.
  template <class Call>
  auto timed(std::string_view name, Call call) {
    // The client notices a deadline within 50 ms, and time spent on transfers does not count.
    constexpr std::chrono::milliseconds kSlack{100};
    const Time start = Clock::now();
    auto result = call(CallOptions{.timeout = timeout});
    if (const Duration took = Clock::now() - start; took > timeout + kSlack) {
      history_.violate("a call outlives its deadline",
                       fmt::format("{} on host {} took {} ms of {}, until {:.6f}", name, host_.id,
                                   took / 1ms, timeout / 1ms, seconds_of(scheduler_.now())));
    }
    return result;
  }

  History& history() { return history_; }

  Duration timeout = 5s;

 private:
  Operation& begin(Operation operation);
  void end(Operation& operation, const Result<bool>& result);
  Result<bool> identify(Operation& read, std::string_view bytes);

  Scheduler& scheduler_;
  History& history_;
  Host& host_;
  const Client& client_;
};

}  // namespace tiffin::simulation
