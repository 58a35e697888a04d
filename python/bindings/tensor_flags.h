// Reads the flags of a tensor from any framework. One that it lacks counts as false.
#pragma once

#include "module.h"

namespace tiffin::python {

inline bool has_flag(nb::handle object, const char* name) {
  return nb::getattr(object, name, nb::none()).is(Py_True);
}

// DLPack carries the bytes alone, and torch exports no tensor that records gradients.
inline nb::object detached(nb::handle object) {
  return has_flag(object, "requires_grad") ? object.attr("detach")() : nb::borrow(object);
}

}  // namespace tiffin::python
