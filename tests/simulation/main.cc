// The simulator's command line. It runs each seed in a child process, so that no seed affects
// another, and a crash or a hang is reported as that seed's failure.
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <map>

#include "message_costs.h"
#include "prompts.h"
#include "scenario.h"
#include "util/thread.h"

namespace tiffin::simulation {
namespace {

struct Options {
  std::uint64_t first = 1;
  std::uint64_t count = 1000;
  std::uint64_t max_failures = 10;
  unsigned jobs = usable_cores();
  bool is_verbose = false;
};

// Page faults would otherwise take half of a seed's time.
void put_heap_on_huge_pages() {
  constexpr int kHeapBytes = 256 << 20;
  constexpr std::uintptr_t kHugePageSize = 2 << 20;
  // NOLINTBEGIN(concurrency-mt-unsafe): the process has one thread.
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
  ::mallopt(M_TOP_PAD, kHeapBytes);
  ::mallopt(M_TRIM_THRESHOLD, 2 * kHeapBytes);
  // NOLINTEND(concurrency-mt-unsafe)
  auto* const end = static_cast<char*>(::sbrk(0));
  char* const start =
      end + (kHugePageSize - (reinterpret_cast<std::uintptr_t>(end) % kHugePageSize));
  static void* const volatile filler = std::malloc(2 * kHugePageSize);  // Makes the heap grow.
  if (filler != nullptr) ::madvise(start, kHeapBytes - kHugePageSize, MADV_HUGEPAGE);
}

[[noreturn]] void run_child(std::uint64_t seed, bool is_verbose, Report& report) {
  // A busy loop hits the first limit, and a deadlock on a real mutex the second.
  constexpr rlimit kCpuSeconds{20, 20};
  ::setrlimit(RLIMIT_CPU, &kCpuSeconds);
  ::alarm(120);
  put_heap_on_huge_pages();
  std::vector<std::string> violations;
  report = run_scenario(seed, is_verbose, violations);
  if (!is_verbose) violations.resize(std::min<std::size_t>(violations.size(), 1));
  for (const std::string& violation : violations) fmt::print("seed {}: {}\n", seed, violation);
  static_cast<void>(std::fflush(stdout));
  ::_exit(violations.empty() ? 0 : 1);
}

void print_summary(std::span<const Report> reports, std::uint64_t failures) {
  const auto sum = [&](auto field) {
    std::uint64_t total = 0;
    for (const Report& report : reports) total += std::invoke(field, report);
    return total;
  };
  const auto covered = [&](std::uint64_t Coverage::* field) {
    return sum([&](const Report& report) { return report.coverage.*field; });
  };
  fmt::print("{} seeds, {} failed; fingerprint {:016x}\n", reports.size(), failures,
             sum(&Report::fingerprint));
  fmt::print("{} simulated seconds, {} node starts, {} operations\n",
             sum(&Report::simulated_seconds), sum(&Report::node_starts), sum(&Report::operations));
  fmt::print("checked: {} hits, {} reads after a deletion, {} calls that had to find their key\n",
             covered(&Coverage::hits), covered(&Coverage::reads_after_deletion),
             covered(&Coverage::reads_that_had_to_hit));
  fmt::print("checked: {} hits on nodes that were scanning their drives\n",
             covered(&Coverage::hits_before_join));
  fmt::print("checked: {} hard pins that had to survive; {} replicas ended up hidden\n",
             covered(&Coverage::pins_that_had_to_survive), covered(&Coverage::hidden_pins));
  fmt::print("{} seeds may have split in two, and were checked for staleness only until then\n",
             sum(&Report::splits));
}

bool run_seeds(const Options& options) {
  void* const shared = ::mmap(nullptr, options.count * sizeof(Report), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc();
  const std::span reports(static_cast<Report*>(shared), options.count);
  std::map<pid_t, std::uint64_t> running;
  std::uint64_t started = 0;
  std::uint64_t failures = 0;
  while (true) {
    while (running.size() < options.jobs && started < options.count &&
           failures < options.max_failures) {
      static_cast<void>(std::fflush(stdout));
      const pid_t child = ::fork();
      if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
      if (child == 0) run_child(options.first + started, options.is_verbose, reports[started]);
      running[child] = options.first + started++;
    }
    if (running.empty()) break;
    int status = 0;
    const auto ended = running.extract(::wait(&status));
    if (!ended || status == 0) continue;
    ++failures;
    if (WIFSIGNALED(status))
      fmt::print("seed {}: ended by signal {}\n", ended.mapped(), WTERMSIG(status));
  }
  print_summary(reports.first(started), failures);
  if (failures > 0 && !options.is_verbose)
    fmt::print("To see what happened, give --replay SEED.\n");
  return failures == 0;
}

int run(int argc, char** argv) {
  CLI::App app("Simulates clusters under faults, and checks Tiffin's promises.");
  Options options;
  std::optional<std::uint64_t> replay;
  std::size_t nodes = 0;
  app.add_option("--seeds", options.count, "How many seeds to run")->check(CLI::PositiveNumber);
  app.add_option("--first", options.first, "The first seed");
  app.add_option("--jobs", options.jobs, "How many seeds to run at once")
      ->check(CLI::PositiveNumber);
  app.add_option("--max-failures", options.max_failures, "Stop after this many seeds have failed");
  app.add_option("--replay", replay, "Run one seed, and print every event");
  app.add_option("--count-messages", nodes, "Instead, count the messages in a cluster of this size")
      ->check(CLI::Range(5, 1024));
  CLI11_PARSE(app, argc, argv);

  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);
  prepare_prompts();
  if (replay) options = {.first = *replay, .count = 1, .is_verbose = true};
  return (nodes > 0 ? print_message_costs(nodes) : run_seeds(options)) ? 0 : 1;
}

}  // namespace
}  // namespace tiffin::simulation

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) { return tiffin::simulation::run(argc, argv); }
