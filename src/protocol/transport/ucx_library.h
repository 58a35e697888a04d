// The functions of libucp that Tiffin calls, resolved at run time.
#pragma once

#include <ucp/api/ucp.h>

#include "tiffin/result.h"

// clang-format off
#define TIFFIN_UCX_FUNCTIONS(each)                                                              \
  each(ucp_cleanup) each(ucp_config_modify) each(ucp_config_read) each(ucp_config_release)      \
  each(ucp_ep_close_nbx) each(ucp_ep_create) each(ucp_init_version) each(ucp_mem_map)           \
  each(ucp_mem_unmap) each(ucp_request_cancel) each(ucp_request_check_status)                   \
  each(ucp_request_free) each(ucp_tag_recv_nbx) each(ucp_tag_send_nbx) each(ucp_worker_arm)     \
  each(ucp_worker_create) each(ucp_worker_destroy) each(ucp_worker_get_address)                 \
  each(ucp_worker_get_efd) each(ucp_worker_progress) each(ucp_worker_release_address)           \
  each(ucp_get_version) each(ucs_status_string)
// clang-format on

namespace tiffin::transport {

struct UcxLibrary {
  // Loads libucp.so.0, or what TIFFIN_UCX_LIBRARY names, once.
  static Result<const UcxLibrary*> load();

  // NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is declared.
#define TIFFIN_DECLARE(name) decltype(&::name) name = nullptr;
  TIFFIN_UCX_FUNCTIONS(TIFFIN_DECLARE)
#undef TIFFIN_DECLARE
};

}  // namespace tiffin::transport
