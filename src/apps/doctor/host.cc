// Checks the host's memory, huge pages, NUMA nodes and GPUs.
#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "apps/doctor/checks.h"
#include "server/node/sizing.h"
#include "storage/memory/arena.h"
#include "storage/memory/headroom.h"
#include "storage/memory/numa.h"
#include "tiffin/gpu.h"
#include "util/clock.h"

namespace tiffin::doctor {
namespace {

constexpr const char* kShmemSetting = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
constexpr const char* kModuleVariable = "TIFFIN_CUDA_MODULE";

// Returns the selected (bracketed) value, or "" if the kernel has no transparent huge pages.
std::string shmem_setting() {
  std::ifstream file(kShmemSetting);
  for (std::string word; file >> word;) {
    if (word.starts_with('[')) return word.substr(1, word.size() - 2);
  }
  return {};
}

Result<bool> try_huge_page() {
  TIFFIN_LET(arena, memory::Arena::create(kHugePageBytes));
  const Time deadline = Clock::now() + std::chrono::seconds(5);
  while (arena->prefaulted_bytes() == 0 && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return arena->huge_page_bytes() > 0;
}

// No page is touched, so the trial uses no memory.
Status try_binding(std::uint64_t bytes, unsigned node) {
  TIFFIN_LET(memory, SharedMemory::create("tiffin-doctor", bytes, Access::kRead));
  return memory::bind_to_numa_node(memory.mapping, node);
}

// Returns the NUMA nodes that would get a segment. The trial also tests that mbind is allowed.
Result<memory::AvailableMemory> try_placement(std::uint64_t bytes) {
  TIFFIN_LET(nodes, memory::host_numa().nodes_for(bytes));
  if (nodes.size() <= 1) return nodes;
  TIFFIN_LET(trial, SharedMemory::create("tiffin-doctor", kHugePageBytes, Access::kRead));
  for (const auto& [node, available] : nodes) {
    TIFFIN_TRY(memory::host_numa().prefer({trial.mapping.data(), kHugePageBytes}, node));
  }
  return nodes;
}

Result<int> count_gpus() {
  void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return fail(Code::kUnavailable, "there is no NVIDIA driver");
  const auto start = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  const auto count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  int gpus = 0;
  if (start != nullptr && count != nullptr && start(0) == 0 && count(&gpus) == 0 && gpus > 0)
    return gpus;
  return fail(Code::kUnavailable, "the NVIDIA driver shows no GPU");
}

// The library looks for the CUDA module in its own folder, but this program is installed elsewhere.
// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs.
void set_cuda_module_path() {
  std::error_code ignored;
  const std::string prefix =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  const std::string folders = prefix + "/{lib,tiffin,lib*/python3*/*-packages/tiffin}";
  glob_t found{};
  if (::glob((folders + "/libtiffin_cuda.so").c_str(), GLOB_BRACE, nullptr, &found) == 0)
    ::setenv(kModuleVariable, found.gl_pathv[0], 0);
  ::globfree(&found);
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

Finding check_memory(const CheckContext& context) {
  memory::Headroom headroom = memory::measure_headroom();
  if (context.running_node && !headroom.limit.empty()) {
    headroom.bytes += context.running_node->memory_bytes;
    headroom.limit += fmt::format(", beside the running node's {}",
                                  format_size(context.running_node->memory_bytes));
  }
  const auto objects = node::choose_max_objects(context.options, headroom);
  if (!objects.ok()) return make_finding("memory", Level::kFailure, objects.error());
  if (headroom.limit.empty())
    return {"memory", Level::kWarning, "the host's limits cannot be read", "mount /proc"};
  return {"memory", Level::kOk,
          fmt::format("{} and an index of {} objects fit: {}",
                      format_size(context.options.memory_bytes), *objects, headroom.limit)};
}

Finding check_huge_pages() {
  const Result<bool> collapsed = try_huge_page();
  if (!collapsed.ok()) return make_finding("huge pages", Level::kFailure, collapsed.error());
  if (*collapsed) return {"huge pages", Level::kOk, "a trial arena got one"};
  const std::string setting = shmem_setting();
  if (setting.empty()) {
    return {"huge pages", Level::kWarning, "the kernel has none, so copies are slower",
            "use a kernel with CONFIG_TRANSPARENT_HUGEPAGE"};
  }
  if (setting == "never" || setting == "deny") {
    return {"huge pages", Level::kWarning,
            fmt::format("a trial arena got none, so copies are slower; the setting is {}", setting),
            fmt::format("as root: echo advise > {}", kShmemSetting)};
  }
  return {"huge pages", Level::kNote,
          fmt::format("the setting is {}, but a trial could not confirm one", setting),
          "watch ShmemHugePages in /proc/meminfo, and if it stays low, set vm.compact_memory=1"};
}

Finding check_numa(const CheckContext& context) {
  const auto nodes = memory::measure_numa_nodes();
  if (const std::optional<unsigned> node = context.options.numa_node) {
    const std::uint64_t wanted = context.options.memory_bytes;
    const std::uint64_t in_use_bytes =
        context.running_node ? context.running_node->memory_bytes : 0;
    const Status bound = try_binding(wanted > in_use_bytes ? wanted - in_use_bytes : kKiB, *node);
    if (!bound.ok()) return make_finding("numa", Level::kFailure, bound.error());
    return {"numa", Level::kOk,
            fmt::format("memory can be bound to node {}: {}", *node, memory::describe(nodes))};
  }
  if (nodes.size() <= 1) return {"numa", Level::kOk, "there is one node, so nothing to choose"};
  const auto placed = try_placement(context.options.memory_bytes);
  if (!placed.ok()) return make_finding("numa", Level::kWarning, placed.error());
  if (placed->size() > 1) {
    return {"numa", Level::kOk,
            "the arena gets a segment on each of these nodes: " + memory::describe(*placed)};
  }
  return {"numa", Level::kNote, "the arena gets only one segment: " + memory::describe(nodes),
          fmt::format("for one on each node that has CPUs, give {} of memory or more, allow the "
                      "nodes in cpuset.mems, and set no memory policy with numactl",
                      format_size(memory::kMinDividedArenaBytes))};
}

// The node itself needs no GPU, so nothing here is a failure.
Finding check_cuda() {
  const Result<int> gpus = count_gpus();
  if (!gpus.ok() && ::secure_getenv(kModuleVariable) == nullptr) {
    return {"cuda", Level::kNote, gpus.error().message + ", so only host memory can be copied",
            "for CUDA tensors, make `nvidia-smi` work here; the node itself needs no GPU"};
  }
  set_cuda_module_path();
  const int count = gpus.ok() ? *gpus : 1;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    if (const Result<Gpu> gpu = Gpu::open(ordinal); !gpu.ok())
      return make_finding("cuda", Level::kWarning, gpu.error());
  }
  return {"cuda", Level::kOk, fmt::format("GPUs that copied a test there and back: {}", count)};
}

}  // namespace tiffin::doctor
