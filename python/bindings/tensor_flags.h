// Reads the boolean attributes of a tensor from any framework. A missing one counts as false.
#pragma once

#include "module.h"

namespace tiffin::python {

inline bool has_flag(nb::handle object, const char* name) {
  return nb::getattr(object, name, nb::none()).is(Py_True);
}

// PyTorch refuses to export a tensor that requires gradients, and only its bytes are needed here.
inline nb::object detached(nb::handle object) {
  return has_flag(object, "requires_grad") ? object.attr("detach")() : nb::borrow(object);
}

}  // namespace tiffin::python
