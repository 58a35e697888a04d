#include "protocol/transport/ucx_context.h"

#include <glob.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

namespace tiffin::transport {
namespace {

bool only_shares_memory() {
  constexpr std::array<std::string_view, 9> kLocal{"self", "sm",  "shm",  "mm",   "posix",
                                                   "sysv", "cma", "knem", "xpmem"};
  const char* const chosen = ::secure_getenv("UCX_TLS");
  std::istringstream names(chosen != nullptr ? chosen : "all");
  for (std::string name; std::getline(names, name, ',');) {
    if (std::ranges::count(kLocal, name) == 0) return false;
  }
  return true;
}

// Returns UCX's names of the active RDMA ports, each after a comma.
std::string rdma_ports() {
  constexpr int kActive = 4;
  std::string names;
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only the expansion of `~` is unsafe.
  ::glob("/sys/class/infiniband/*/ports/*", 0, nullptr, &found);
  for (const std::filesystem::path port : std::span(found.gl_pathv, found.gl_pathc)) {
    int state = 0;
    std::ifstream(port / "state") >> state;
    if (state != kActive) continue;
    names += fmt::format(",{}:{}", port.parent_path().parent_path().filename().string(),
                         port.filename().string());
  }
  ::globfree(&found);
  return names;
}

// UCX listens on each network interface that it is given, and the same list names the RDMA ports.
Result<std::string> devices_for(const IpAddress& local) {
  if (local.is_wildcard()) return "all";
  TIFFIN_LET(name, interface_of(local));
  return local.is_loopback() ? name : name + rdma_ports();
}

// UCX_ variables in the environment take precedence, except for the rendezvous scheme.
void configure(const UcxLibrary& api, ucp_config_t* config, const std::string& devices) {
  const auto set = [&](const std::string& name, const char* value, std::size_t skip = 0) {
    if (::secure_getenv(("UCX_" + name).c_str()) == nullptr)
      api.ucp_config_modify(config, &name[skip], value);
  };
  // The receiver fetches large messages itself, so that it can stop all writes to its buffers.
  api.ucp_config_modify(config, "RNDV_SCHEME", "get_zcopy");
  if (only_shares_memory()) return;
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  api.ucp_get_version(&major, &minor, &release);
  // Before 1.16, UCX takes a transport's settings without the transport's name as a prefix.
  const std::size_t skip = major == 1 && minor < 16 ? std::string_view("TCP_").size() : 0;
  set("TCP_TX_SEG_SIZE", "1M", skip);
  set("TCP_RX_SEG_SIZE", "1M", skip);
  // A blocking connect to an unresponsive host would stall a call for minutes.
  set("TCP_CONN_NB", "y", skip);
  set("NET_DEVICES", devices.c_str());
}

}  // namespace

Result<std::shared_ptr<Ucx>> open_ucx(std::span<std::byte> arena, const IpAddress& local,
                                      std::size_t max_workers) {
  TIFFIN_LET(devices, devices_for(local));
  TIFFIN_LET(api, UcxLibrary::load());
  auto ucx = std::make_shared<Ucx>(*api);
  ucx->max_workers = max_workers;
  ucx->only_shares_memory = only_shares_memory();
  ucp_config_t* config = nullptr;
  TIFFIN_TRY(ucx->check(api->ucp_config_read(nullptr, nullptr, &config), "read its settings"));
  configure(*api, config, devices);
  const ucp_params_t params{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  const ucs_status_t started =
      api->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &ucx->context);
  api->ucp_config_release(config);
  TIFFIN_TRY(ucx->check(started, "start"));
  if (arena.empty()) return ucx;
  const ucp_mem_map_params_t mapping{
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
      .address = arena.data(),
      .length = arena.size()};
  TIFFIN_TRY(ucx->check(api->ucp_mem_map(ucx->context, &mapping, &ucx->registration),
                        "register the node's memory"));
  ucx->arena = arena;
  return ucx;
}

UcxSource open_ucx_on_demand() {
  struct Contexts {
    std::mutex mutex;
    std::map<std::string, Result<std::shared_ptr<Ucx>>> by_host;
  };
  return [contexts = std::make_shared<Contexts>()](const IpAddress& local) {
    const std::scoped_lock lock(contexts->mutex);
    const auto [entry, is_new] = contexts->by_host.try_emplace(local.host());
    if (is_new) entry->second = open_ucx({}, local);
    return entry->second;
  };
}

}  // namespace tiffin::transport
