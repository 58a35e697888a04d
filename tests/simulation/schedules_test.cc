// Scripted faults in the simulator, for races that random seeds reach too seldom.
#include <gtest/gtest.h>

#include "convergence.h"

namespace tiffin::simulation {
namespace {

constexpr PutOptions kPinned{.pin = Pin::kHard};

class ScriptedCluster {
 public:
  // Runs `script` on a cluster of which the first `started` hosts are serving.
  static void run(std::uint64_t seed, std::size_t hosts, std::size_t started, bool has_disks,
                  const std::function<void(ScriptedCluster&)>& script) {
    auto* const cluster = new ScriptedCluster(seed, hosts, has_disks);  // See Scheduler.
    cluster->scheduler.run([&] {
      for (HostId host = 0; host < started; ++host) cluster->start(host);
      cluster->scheduler.sleep_for(1s);
      script(*cluster);
    });
  }

  void start(HostId host) {
    hosts[host].start_at(scheduler.now());
    await_serving(host);
  }
  void await_serving(HostId host) {
    while (hosts[host].state() != Host::State::kServing) scheduler.sleep_for(1ms);
  }
  // Returns once a client has connected to the node, whose scan stalls for `time`.
  void start_slowly(HostId host, Duration time) {
    hosts[host].drive.scan_stalls_until = scheduler.now() + time;
    hosts[host].start_at(scheduler.now());
    while (!hosts[host].is_connected()) scheduler.sleep_for(1ms);
  }
  void partition(HostId one, HostId other, Duration time) {
    network.link(one, other).drops_until = scheduler.now() + time;
    network.link(other, one).drops_until = scheduler.now() + time;
  }
  void cut_from_etcd(HostId host, Duration time) {
    etcd.links[host].drops_until = scheduler.now() + time;
  }

  template <class Call>
  auto on(HostId host, Call call) {
    std::invoke_result_t<Call, const Client&> result =
        Error{Code::kUnavailable, "the host is not serving"};
    run_on(scheduler, hosts[host], [&](const Client& client) { result = call(client); });
    return result;
  }
  bool put(HostId host, std::string_view key, std::string_view value, const PutOptions& options) {
    return on(host,
              [&](const Client& client) {
                return client.put(key, source_of(value), options, {.timeout = 300ms});
              })
        .ok();
  }
  bool flush(HostId host) {
    return on(host, [](const Client& client) { return client.flush(); }).ok();
  }
  Result<bool> remove(HostId host, std::string_view key) {
    return on(host,
              [&](const Client& client) { return client.remove(key, true, {.timeout = 20s}); });
  }
  // Returns the value, "miss" or "error".
  std::string get(HostId host, std::string_view key) {
    const auto view = on(host, [&](const Client& client) -> Result<std::string> {
      const Result<std::optional<View>> found = client.view(key, {.timeout = 300ms});
      if (!found.ok()) return found.error();
      if (!*found) return "miss";
      const std::span<const std::byte> bytes = found->value().bytes();
      return std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    });
    return view.ok() ? *view : "error";
  }
  std::size_t hidden_count(HostId host) {
    return on(host, [](const Client& client) { return client.hidden(); })->size();
  }
  bool settles() { return Convergence(scheduler, hosts, history).await_membership(); }

  Infrastructure shared;
  Scheduler& scheduler = shared.scheduler;
  SimulatedNetwork& network = shared.network;
  SimulatedEtcd& etcd = shared.etcd;
  std::deque<Host> hosts;
  History history;

 private:
  ScriptedCluster(std::uint64_t seed, std::size_t count, bool has_disks) : shared(seed, count) {
    while (hosts.size() < count) hosts.emplace_back(shared, hosts.size(), HostOptions{has_disks});
  }
};

TEST(Schedules, ANodeThatJoinsFencesTheMembersThatCannotReachEtcd) {
  ScriptedCluster::run(1, 3, 2, false, [](ScriptedCluster& cluster) {
    ASSERT_TRUE(cluster.put(0, "key", "old", kPinned));
    for (const HostId host : {0U, 1U}) cluster.cut_from_etcd(host, 30s);
    cluster.scheduler.sleep_for(5s);
    EXPECT_EQ(cluster.get(0, "key"), "old");
    cluster.start(2);
    ASSERT_TRUE(cluster.remove(2, "key").ok());
    EXPECT_EQ(cluster.get(0, "key"), "error");
    ASSERT_TRUE(cluster.settles());
    EXPECT_EQ(cluster.get(0, "key"), "miss");
  });
}

TEST(Schedules, APromiseToAPeerOutlastsTheIncarnationThatMadeIt) {
  ScriptedCluster::run(1, 2, 2, false, [](ScriptedCluster& cluster) {
    ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
    cluster.cut_from_etcd(0, 5s);
    cluster.cut_from_etcd(1, 30s);
    cluster.scheduler.sleep_for(5s);
    cluster.partition(0, 1, 25s);
    ASSERT_TRUE(cluster.remove(0, "key").ok());
    EXPECT_EQ(cluster.get(1, "key"), "error");
  });
}

TEST(Schedules, AHardPinFromTheOtherSideOfASplitIsHiddenAndNotDropped) {
  ScriptedCluster::run(1, 2, 1, true, [](ScriptedCluster& cluster) {
    cluster.cut_from_etcd(0, 10s);
    cluster.partition(0, 1, 10s);
    cluster.scheduler.sleep_for(4s);
    cluster.start(1);
    ASSERT_TRUE(cluster.remove(1, "key").ok());
    ASSERT_TRUE(cluster.put(0, "key", "later", kPinned));
    ASSERT_TRUE(cluster.settles());
    EXPECT_EQ(cluster.hidden_count(0), 1);
  });
}

TEST(Schedules, ARemovedNodeServesNoOldValueAfterEtcdAndItsOnlyWitnessAreGone) {
  ScriptedCluster::run(1, 2, 2, false, [](ScriptedCluster& cluster) {
    ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
    cluster.hosts[1].node_process().paused_until = cluster.scheduler.now() + 5s;
    ASSERT_TRUE(cluster.remove(0, "key").ok());
    cluster.hosts[0].crash(Host::Crash::kPowerCut, 1h);
    cluster.etcd.restore({});
    cluster.scheduler.sleep_for(15s);
    EXPECT_EQ(cluster.get(1, "key"), "miss");
    EXPECT_EQ(cluster.hidden_count(1), 1);
  });
}

TEST(Schedules, ALeaseThatARestoreOfEtcdRevivesServesNoOldValue) {
  ScriptedCluster::run(1, 2, 2, false, [](ScriptedCluster& cluster) {
    ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
    SimulatedEtcd::State backup = cluster.etcd.state();
    ++backup.cluster_id;
    const Time resumes_at = cluster.scheduler.now() + 5s;
    cluster.hosts[1].node_process().paused_until = resumes_at;
    ASSERT_TRUE(cluster.remove(0, "key").ok());
    cluster.hosts[0].crash(Host::Crash::kPowerCut, 1h);
    cluster.scheduler.sleep_until(resumes_at - 10ms);
    cluster.etcd.restore(backup);
    cluster.etcd.links[1] = {.is_slow_until = resumes_at + 3s, .slow_delay = 100ms};
    for (; cluster.scheduler.now() < resumes_at + 3s; cluster.scheduler.sleep_for(10ms))
      ASSERT_NE(cluster.get(1, "key"), "old");
  });
}

// The members notice the rollback while the returning node is between registering and reading.
TEST(Schedules, ANodeWhoseRecordIsMarkedAsItRegistersStillJoins) {
  for (std::uint64_t seed = 1; seed <= 20; ++seed) {
    ScriptedCluster::run(seed, 2, 2, true, [](ScriptedCluster& cluster) {
      const SimulatedEtcd::State backup = cluster.etcd.state();
      cluster.hosts[1].crash(Host::Crash::kKill, 5s);
      cluster.scheduler.sleep_for(4s);
      ASSERT_TRUE(cluster.remove(0, "key").ok());
      cluster.cut_from_etcd(0, cluster.scheduler.random.between(1s, 2s));
      cluster.etcd.links[1] = {.is_slow_until = cluster.scheduler.now() + 3s, .slow_delay = 200ms};
      cluster.etcd.restore(backup);
      EXPECT_TRUE(cluster.settles());
    });
  }
}

TEST(Schedules, AMissedInvalidationDeletesNoHardPinThatWasPutAfterIt) {
  ScriptedCluster::run(1, 2, 2, false, [](ScriptedCluster& cluster) {
    const auto blocks = [](const Client& client) { return client.with_kind(KeyKind::kBlock); };
    cluster.cut_from_etcd(1, 6s);
    cluster.scheduler.sleep_for(4s);
    ASSERT_TRUE(cluster.on(0, [](const Client& client) { return client.invalidate(); }).ok());
    const Result<bool> stored = cluster.on(1, [&](const Client& client) {
      return blocks(client).put("block", source_of("value"), kPinned);
    });
    ASSERT_TRUE(cluster.settles());
    const Result<bool> exists =
        cluster.on(1, [&](const Client& client) { return blocks(client).exists("block"); });
    EXPECT_EQ(*exists, stored.ok());
  });
}

TEST(Schedules, AnOverwriteThatOutlivesItsNodesMembershipDeletesNoLaterValue) {
  for (std::size_t step = 1; step <= 30; ++step) {
    ScriptedCluster::run(step, 2, 2, false, [&](ScriptedCluster& cluster) {
      const PutOptions overwrite{.pin = Pin::kHard, .overwrite = true};
      Process& node = cluster.hosts[0].node_process();
      node.machine.wall_clock_offset = 1h;
      ASSERT_TRUE(cluster.put(0, "key", "old", kPinned));
      node.trigger = [&] { node.paused_until = cluster.scheduler.now() + 5s; };
      node.steps_to_trigger = step;
      cluster.hosts[0].spawn_client([&](const Client& client) {
        static_cast<void>(client.put("key", source_of("slow"), overwrite, {.timeout = 20s}));
      });
      cluster.scheduler.sleep_for(4s);
      ASSERT_TRUE(cluster.put(1, "key", "later", overwrite));
      cluster.scheduler.sleep_for(10s);
      EXPECT_NE(cluster.get(1, "key"), "miss") << step;
    });
  }
}

// The old value's version is far ahead of the clock of the node that puts the later one.
TEST(Schedules, ASlowOverwriteDeletesNoValueThatWasPutAfterARemoval) {
  for (std::size_t step = 1; step <= 120; ++step) {
    ScriptedCluster::run(step, 3, 3, false, [&](ScriptedCluster& cluster) {
      Process& node = cluster.hosts[0].node_process();
      cluster.hosts[2].machine().wall_clock_offset = 1h;
      ASSERT_TRUE(cluster.put(2, "key", "old", kPinned));
      // Only the messages that are sent right after this step are slow.
      node.trigger = [&] {
        for (const HostId host : {1U, 2U}) {
          cluster.network.link(0, host) = {.is_slow_until = cluster.scheduler.now() + 100us,
                                           .slow_delay = 800ms};
        }
      };
      node.steps_to_trigger = (step + 1) / 2;
      cluster.hosts[0].spawn_client([](const Client& client) {
        static_cast<void>(
            client.put("key", source_of("slow"), {.pin = Pin::kHard, .overwrite = true}));
      });
      cluster.scheduler.sleep_for(10ms);
      const auto invalidate = [](const Client& client) { return client.invalidate(); };
      ASSERT_TRUE(step % 2 == 0 ? cluster.remove(2, "key").ok() : cluster.on(2, invalidate).ok());
      cluster.scheduler.sleep_for(150ms);  // Until the directory has forgotten the versions.
      if (!cluster.put(1, "key", "later", kPinned)) return;
      cluster.scheduler.sleep_for(3s);
      EXPECT_NE(cluster.get(1, "key"), "miss") << step;
    });
  }
}

TEST(Schedules, NodesWithSlowClocksGiveDifferentValuesDifferentVersions) {
  ScriptedCluster::run(1, 3, 3, true, [](ScriptedCluster& cluster) {
    cluster.hosts[2].machine().wall_clock_offset = 24h;
    ASSERT_TRUE(cluster.put(2, "other", "value", {.replicas = 3}));
    ASSERT_TRUE(cluster.put(0, "key", "first", kPinned));
    cluster.hosts[0].stop(2s);
    cluster.scheduler.sleep_for(1s);
    ASSERT_TRUE(cluster.put(1, "key", "second", kPinned));
    ASSERT_TRUE(cluster.settles());
    EXPECT_EQ(cluster.get(0, "key"), "second");
    EXPECT_EQ(cluster.hidden_count(0), 1);
  });
}

TEST(Schedules, ARemovedValueIsNotConfirmedByTheRecordOfTheNodeThatRemovedIt) {
  ScriptedCluster::run(1, 3, 3, false, [](ScriptedCluster& cluster) {
    ASSERT_TRUE(cluster.put(0, "key", "old", {.pin = Pin::kHard, .replicas = 3}));
    cluster.hosts[0].node_process().paused_until = cluster.scheduler.now() + 8s;
    cluster.scheduler.sleep_for(3s);
    // The first removal makes the node delay its next batch of location records.
    ASSERT_TRUE(cluster.put(2, "other", "value", kPinned) && cluster.remove(2, "other").ok());
    cluster.scheduler.sleep_for(5ms);
    ASSERT_TRUE(cluster.remove(2, "key").ok());
    cluster.hosts[2].crash(Host::Crash::kPowerCut, 1h);
    cluster.scheduler.sleep_for(10s);
    EXPECT_EQ(cluster.get(0, "key"), "miss");
  });
}

TEST(Schedules, AnOverwriteThatFailedEndsUpOnAllNodesOrNone) {
  for (std::size_t step = 1; step <= 30; ++step) {
    ScriptedCluster::run(step, 2, 2, false, [&](ScriptedCluster& cluster) {
      ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
      cluster.hosts[0].node_process().trigger = [&] { cluster.partition(0, 1, 10s); };
      cluster.hosts[0].node_process().steps_to_trigger = step;
      cluster.put(0, "key", "new", {.pin = Pin::kHard, .overwrite = true});
      cluster.scheduler.sleep_for(40s);
      EXPECT_EQ(cluster.get(0, "key"), cluster.get(1, "key")) << step;
    });
  }
}

TEST(Schedules, AnOverwriteLeavesNoOldValueIfAConcurrentInvalidationFails) {
  for (std::uint64_t seed = 1; seed <= 100; ++seed) {
    ScriptedCluster::run(seed, 2, 2, true, [&](ScriptedCluster& cluster) {
      ASSERT_TRUE(cluster.put(0, "key", "old", {}));
      ASSERT_TRUE(cluster.flush(0));
      Host& host = cluster.hosts[0];
      host.spawn_client([&](const Client& client) {
        cluster.scheduler.sleep_for(cluster.scheduler.random.between(0us, 300us));
        host.node_process().trigger = [&] { host.crash(Host::Crash::kPowerCut, 500ms); };
        host.node_process().steps_to_trigger = 1 + cluster.scheduler.random.below(20);
        static_cast<void>(client.invalidate());
      });
      const bool is_overwritten = cluster.put(1, "key", "new", {.overwrite = true});
      cluster.scheduler.sleep_for(2s);
      EXPECT_FALSE(is_overwritten && cluster.get(1, "key") == "old") << seed;
    });
  }
}

TEST(Schedules, ARemovalIsReportedEvenIfItsReplyIsLost) {
  for (std::size_t step = 1; step <= 15; ++step) {
    ScriptedCluster::run(step, 2, 2, false, [&](ScriptedCluster& cluster) {
      ASSERT_TRUE(cluster.put(1, "key", "value", kPinned));
      cluster.hosts[1].node_process().trigger = [&] { cluster.network.break_connections(1, 1); };
      cluster.hosts[1].node_process().steps_to_trigger = step;
      EXPECT_TRUE(*cluster.remove(0, "key")) << step;
    });
  }
}

TEST(Schedules, AFullNodeDoesNotGiveUpAReplicaThatIsStillWanted) {
  ScriptedCluster::run(1, 2, 2, false, [](ScriptedCluster& cluster) {
    const std::string value(16 << 10, 'v');
    ASSERT_TRUE(cluster.put(0, "kept", value, {.pin = Pin::kHard, .replicas = 2}));
    for (int count = 0; count < 8; ++count) cluster.put(0, std::to_string(count), value, kPinned);
    cluster.hosts[1].crash(Host::Crash::kKill, 1h);
    EXPECT_TRUE(cluster.get(0, "kept") == value);
  });
}

TEST(Schedules, AHardPinThatItsDiskRefusedDoesNotMoveToANodeWithoutADisk) {
  ScriptedCluster::run(1, 2, 1, true, [](ScriptedCluster& cluster) {
    cluster.hosts.pop_back();
    cluster.hosts.emplace_back(cluster.shared, 1, HostOptions{.has_disk = false});
    cluster.start(1);
    cluster.hosts[0].drive.is_full_until = cluster.scheduler.now() + 3s;
    ASSERT_TRUE(cluster.put(0, "key", "value", kPinned));
    ASSERT_TRUE(cluster.on(0, [](const Client& client) { return client.drain(); }).ok());
    cluster.scheduler.sleep_for(10s);
    ASSERT_TRUE(cluster.flush(0));
    cluster.hosts[1].crash(Host::Crash::kPowerCut, 1h);
    EXPECT_EQ(cluster.get(0, "key"), "value");
  });
}

TEST(Schedules, AnOverwriteThatAPowerCutHasTornReplacesNoFlushedHardPin) {
  for (std::uint64_t seed = 1; seed <= 60; ++seed) {
    ScriptedCluster::run(seed, 2, 2, true, [&](ScriptedCluster& cluster) {
      ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
      ASSERT_TRUE(cluster.flush(1));
      cluster.hosts[0].drive.max_latency = 20ms;
      cluster.hosts[0].spawn_client([](const Client& client) {
        static_cast<void>(client.put("key", source_of(std::string(8 << 10, 'v')),
                                     {.pin = Pin::kHard, .overwrite = true}));
      });
      cluster.scheduler.sleep_for(cluster.scheduler.random.between(0ms, 60ms));
      cluster.hosts[0].crash(Host::Crash::kPowerCut, 10ms);
      ASSERT_TRUE(cluster.settles());
      cluster.scheduler.sleep_for(5s);
      EXPECT_NE(cluster.get(1, "key"), "miss") << seed;
    });
  }
}

TEST(Schedules, AReadUsesAnotherReplicaIfAPowerCutHasTornTheLocalOne) {
  for (std::uint64_t seed = 1; seed <= 60; ++seed) {
    ScriptedCluster::run(seed, 2, 2, true, [](ScriptedCluster& cluster) {
      const std::string value(8 << 10, 'v');
      cluster.hosts[0].drive.max_latency = 20ms;
      ASSERT_TRUE(cluster.put(0, "key", value, {.pin = Pin::kHard, .replicas = 2}));
      cluster.scheduler.sleep_for(cluster.scheduler.random.between(0ms, 60ms));
      cluster.hosts[0].crash(Host::Crash::kPowerCut, 10ms);
      ASSERT_TRUE(cluster.settles());
      EXPECT_TRUE(cluster.get(0, "key") == value);
    });
  }
}

TEST(Schedules, AnOfflineNodeDropsAnOverwrittenHardPinOnlyIfTheNewValueIsDurable) {
  for (const bool is_full : {false, true}) {
    ScriptedCluster::run(1, 2, 2, true, [&](ScriptedCluster& cluster) {
      ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
      ASSERT_TRUE(cluster.flush(1));
      cluster.hosts[1].crash(Host::Crash::kKill, 1h);
      cluster.scheduler.sleep_for(4s);
      if (is_full) cluster.hosts[0].drive.is_full_until = cluster.scheduler.now() + 5s;
      ASSERT_TRUE(cluster.put(0, "key", "new", {.pin = Pin::kHard, .overwrite = true}));
      // This also copies the log into host 1's record.
      ASSERT_EQ(cluster.flush(0), !is_full);
      cluster.hosts[0].crash(Host::Crash::kPowerCut, 6s);
      cluster.start(1);
      ASSERT_TRUE(cluster.settles());
      EXPECT_EQ(cluster.get(1, "key"), is_full ? "miss" : "new");
      EXPECT_EQ(cluster.hidden_count(1), is_full ? 1 : 0);
    });
  }
}

TEST(Schedules, ANodeThatRestartsBeforeItsWitnessesReplyServesNoOldValue) {
  ScriptedCluster::run(1, 2, 2, true, [](ScriptedCluster& cluster) {
    ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
    ASSERT_TRUE(cluster.flush(1));
    cluster.hosts[1].node_process().paused_until = cluster.scheduler.now() + 5s;
    ASSERT_TRUE(cluster.remove(0, "key").ok());
    cluster.hosts[0].crash(Host::Crash::kPowerCut, 1h);
    cluster.etcd.restore({});
    while (cluster.etcd.state().members.empty()) cluster.scheduler.sleep_for(1ms);
    cluster.hosts[1].crash(Host::Crash::kKill, 1ms);
    cluster.await_serving(1);
    cluster.scheduler.sleep_for(5s);
    EXPECT_EQ(cluster.get(1, "key"), "miss");
    EXPECT_EQ(cluster.hidden_count(1), 1);
  });
}

TEST(Schedules, AMemberMarksRemovedNodesAgainIfEtcdIsWipedAgain) {
  ScriptedCluster::run(1, 3, 3, false, [](ScriptedCluster& cluster) {
    ASSERT_TRUE(cluster.put(1, "key", "old", kPinned));
    for (const HostId host : {1U, 2U})
      cluster.hosts[host].node_process().paused_until = cluster.scheduler.now() + 10s;
    cluster.scheduler.sleep_for(3s);
    cluster.etcd.restore({});
    cluster.scheduler.sleep_for(4s);
    ASSERT_TRUE(cluster.remove(0, "key").ok());
    // The other two are back in etcd first, and are a majority of the former members.
    cluster.hosts[0].node_process().paused_until = cluster.scheduler.now() + 4s;
    cluster.etcd.restore({});
    ASSERT_TRUE(cluster.settles());
    cluster.scheduler.sleep_for(5s);
    EXPECT_EQ(cluster.get(1, "key"), "miss");
  });
}

// Host 1 has a flushed block in each of two namespaces, and is down. One has been invalidated
// since.
class OfflineBlocks {
 public:
  explicit OfflineBlocks(ScriptedCluster& cluster) : cluster_(cluster) {
    const auto put_and_flush = [](const Client& client) -> Status {
      for (const char* const name : {"kept", "invalidated"})
        TIFFIN_TRY(blocks_of(client, name).put("block", source_of(std::string_view("value"))));
      return client.flush();
    };
    EXPECT_TRUE(cluster.on(1, put_and_flush).ok());
    cluster.hosts[1].crash(Host::Crash::kKill, 1h);
    cluster.scheduler.sleep_for(4s);
    backup = cluster.etcd.state();
    const auto invalidate = [](const Client& client) {
      return blocks_of(client, "invalidated").invalidate();
    };
    EXPECT_TRUE(cluster.on(0, invalidate).ok());
  }

  // Returns "hit", "miss" or "error".
  std::string look_up(std::string_view name) {
    const Result<bool> found = cluster_.on(1, [&](const Client& client) {
      return blocks_of(client, name).exists("block", {.timeout = 300ms});
    });
    if (!found.ok()) return "error";
    return *found ? "hit" : "miss";
  }

  SimulatedEtcd::State backup;  // From before the invalidation.

 private:
  static Client blocks_of(const Client& client, std::string_view name) {
    return client.in_namespace(name)->with_kind(KeyKind::kBlock);
  }

  ScriptedCluster& cluster_;
};

TEST(Schedules, ANodeThatHasNotJoinedServesOnlyTheRestoredBlocksThatEtcdShowsToBeValid) {
  ScriptedCluster::run(1, 2, 2, true, [](ScriptedCluster& cluster) {
    OfflineBlocks blocks(cluster);
    // A full etcd keeps the node from registering.
    cluster.etcd.is_full_until = cluster.scheduler.now() + 8s;
    cluster.start_slowly(1, 2s);
    EXPECT_EQ(blocks.look_up("kept"), "miss");
    cluster.scheduler.sleep_for(2s);
    EXPECT_EQ(blocks.look_up("kept"), "hit");
    EXPECT_EQ(blocks.look_up("invalidated"), "error");
    cluster.cut_from_etcd(1, 400ms);
    EXPECT_EQ(blocks.look_up("kept"), "error");
    ASSERT_TRUE(cluster.hosts[1].is_about_to_join());
    ASSERT_TRUE(cluster.settles());
    EXPECT_EQ(blocks.look_up("kept"), "hit");
    EXPECT_EQ(blocks.look_up("invalidated"), "miss");
  });
}

TEST(Schedules, ANodeThatHasNotJoinedServesNoBlockOnTheWordOfARestoredEtcd) {
  ScriptedCluster::run(1, 2, 2, true, [](ScriptedCluster& cluster) {
    OfflineBlocks blocks(cluster);
    cluster.hosts[0].crash(Host::Crash::kKill, 1h);
    ++blocks.backup.cluster_id;
    cluster.etcd.restore(blocks.backup);
    cluster.start_slowly(1, 5s);
    EXPECT_EQ(blocks.look_up("invalidated"), "error");
    EXPECT_TRUE(cluster.hosts[1].is_about_to_join());
  });
}

}  // namespace
}  // namespace tiffin::simulation
