// Arena memory as Python buffers. A hold lasts as long as any buffer made from it.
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
  bool abandoned = false;  // Aborted, as soon as nothing can write to it any more.
};

}  // namespace tiffin::python
