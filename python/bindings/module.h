// Declares what all bindings share, and the functions that add each part of tiffin._native.
#pragma once

#include <nanobind/nanobind.h>

namespace tiffin::python {

namespace nb = nanobind;

nb::bytes to_bytes(const auto& chars) { return nb::bytes(chars.data(), chars.size()); }

// Accepts any object, even None, so that a wrong one raises our error instead of nanobind's.
inline constexpr auto kAnyOrNone = nb::arg().none();

void bind_tasks(nb::module_& module);
void bind_handles(nb::module_& module);
void bind_client(nb::module_& module);
void bind_monitor(nb::module_& module);
void bind_addresses(nb::module_& module);
void bind_log(nb::module_& module);
void bind_layouts(nb::module_& module);
void bind_kv(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_documents(nb::module_& module);
void bind_block_manager(nb::module_& module);

}  // namespace tiffin::python
