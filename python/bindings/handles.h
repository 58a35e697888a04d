// Exposes views and reservations as Python buffers. Each keeps its arena memory for as long as any
// buffer made from it exists.
#pragma once

#include <optional>

#include "module.h"
#include "tiffin/client.h"

namespace tiffin::python {

struct PythonView {
  View view;
};

struct PythonReservation {
  std::optional<Reservation> reservation;
  unsigned exports = 0;
  bool abort_pending = false;  // The abort takes effect once no exported buffer can write to it.
};

}  // namespace tiffin::python
