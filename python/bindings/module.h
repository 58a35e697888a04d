// Declares the functions that add each part of the API to tiffin._native.
#pragma once

#include <nanobind/nanobind.h>

namespace tiffin::python {

namespace nb = nanobind;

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
