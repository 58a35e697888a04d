// The state that the transports of one UCX context share.
#pragma once

#include <atomic>

#include "protocol/transport/ucx.h"
#include "protocol/transport/ucx_library.h"
#include "util/errors.h"

namespace tiffin::transport {

class Ucx {
 public:
  explicit Ucx(const UcxLibrary& library) : api(library) {}
  Ucx(const Ucx&) = delete;
  Ucx& operator=(const Ucx&) = delete;
  ~Ucx() {
    if (registration != nullptr) api.ucp_mem_unmap(context, registration);
    if (context != nullptr) api.ucp_cleanup(context);
  }

  Status check(ucs_status_t status, std::string_view action) const {
    if (status == UCS_OK) return {};
    return fail(Code::kUnavailable, "UCX cannot {}: {}; check `ucx_info -d` and `ulimit -l`",
                action, api.ucs_status_string(status));
  }

  const UcxLibrary& api;
  ucp_context_h context = nullptr;
  bool only_shares_memory = false;  // UCX_TLS allows no transport that reaches another host.
  std::span<std::byte> arena;
  ucp_mem_h registration = nullptr;
  std::size_t max_workers = 0;
  std::atomic<std::size_t> transports = 0;
};

}  // namespace tiffin::transport
