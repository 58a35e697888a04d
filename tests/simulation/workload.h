// The calls that the simulated clients make while the faults last.
#pragma once

#include "prompts.h"

namespace tiffin::simulation {

class Workload {
 public:
  // Each seed chooses its own mix of calls.
  explicit Workload(Scheduler& scheduler);

  // Makes calls until `end`.
  void run(RecordingClient& client, Time end);
  // Mostly uses blocks, for as long as `host` is starting.
  void run_during_start(RecordingClient& client, const Host& host);
  // Every key that a call may have used.
  std::vector<Key> keys() const;
  std::uint64_t loaded_blocks() const { return loaded_blocks_; }

 private:
  using Action = void (Workload::*)(RecordingClient&);

  void put_contended(RecordingClient& client);
  void put_pin_once(RecordingClient& client);
  void overwrite_pin(RecordingClient& client);
  void put_blocks(RecordingClient& client);
  void remove(RecordingClient& client);
  void remove_old_pin(RecordingClient& client);
  void get(RecordingClient& client) { client.get(any_keys()); }
  void lease(RecordingClient& client) { client.lease_and_get(any_keys()); }
  void save_kv(RecordingClient& client) { save_prompt(client, random_.below(16)); }
  void load_kv(RecordingClient& client);
  void set_pin(RecordingClient& client);
  void invalidate(RecordingClient& client);
  void flush(RecordingClient& client) { client.flush(); }
  void wait(RecordingClient& client) { client.wait(random_.pick(contended_)); }
  void demote(RecordingClient& client) { client.demote(any_keys()[0]); }

  std::vector<Key> any_keys();
  PutOptions put_options(Pin pin, bool overwrite);

  Scheduler& scheduler_;
  Random& random_;
  std::vector<Action> actions_;  // Each appears as often as it is likely.
  Duration tick_;
  std::size_t max_size_;
  unsigned max_replicas_;
  bool pins_blocks_;  // A node with a hard-pinned block serves nothing while it scans its drive.
  std::vector<Key> contended_;    // Put, overwritten, unpinned and removed by all clients.
  std::vector<Key> overwritten_;  // Hard pins that are only overwritten.
  std::vector<Key> pins_;         // Hard pins that racing clients put once.
  std::vector<Key> blocks_;
  Time last_pin_at_;
  Time start_seen_until_;  // Blocks are invalidated more often while a node is starting.
  std::uint64_t loaded_blocks_ = 0;
};

}  // namespace tiffin::simulation
