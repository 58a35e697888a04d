#include "handles.h"

#include <array>

#include "calls.h"
#include "util/errors.h"

namespace tiffin::python {
namespace {

int export_view(PyObject* self, Py_buffer* buffer, int flags) {
  const std::span<const std::byte> bytes = nb::inst_ptr<PythonView>(self)->view.bytes();
  return PyBuffer_FillInfo(buffer, self, const_cast<std::byte*>(bytes.data()),
                           static_cast<Py_ssize_t>(bytes.size()), 1, flags);
}

int export_reservation(PyObject* self, Py_buffer* buffer, int flags) {
  PythonReservation& wrapper = *nb::inst_ptr<PythonReservation>(self);
  if (!wrapper.reservation || wrapper.abort_pending) {
    PyErr_SetString(PyExc_BufferError, "the reservation has ended");
    return -1;
  }
  const std::span<std::byte> bytes = wrapper.reservation->bytes();
  const int outcome = PyBuffer_FillInfo(buffer, self, bytes.data(),
                                        static_cast<Py_ssize_t>(bytes.size()), 0, flags);
  if (outcome == 0) ++wrapper.exports;
  return outcome;
}

void end_reservation_export(PyObject* self, Py_buffer* /*buffer*/) {
  PythonReservation& wrapper = *nb::inst_ptr<PythonReservation>(self);
  if (--wrapper.exports == 0 && wrapper.abort_pending) wrapper.reservation.reset();
}

bool commit(PythonReservation& self, Seconds timeout) {
  const CallOptions options = interruptible_options(timeout);
  if (!self.reservation || self.abort_pending) {
    raise(invalid("the reservation was committed or aborted; reserve again"));
  }
  if (self.exports > 0) {
    raise(
        invalid("an array or a slice of the reservation's data is still alive, and could change "
                "the stored value; delete it, then commit"));
  }
  Reservation reservation = std::move(*self.reservation);
  self.reservation.reset();
  return value_or_raise(without_gil([&] { return reservation.commit(options); }));
}

}  // namespace

void bind_handles(nb::module_& module) {
  static const std::array<PyType_Slot, 2> view_slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_view)}, {}}};
  [[maybe_unused]] const nb::class_<PythonView> view(module, "View",
                                                     nb::type_slots(view_slots.data()));

  static const std::array<PyType_Slot, 3> reservation_slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_reservation)},
       {Py_bf_releasebuffer, reinterpret_cast<void*>(end_reservation_export)},
       {}}};
  nb::class_<PythonReservation>(module, "Reservation", nb::type_slots(reservation_slots.data()))
      .def("commit", &commit, kAnyOrNone)
      .def("abort", [](PythonReservation& self) {
        self.abort_pending = true;
        if (self.exports == 0) self.reservation.reset();
      });

  nb::class_<Lease>(module, "Lease")
      .def_prop_ro("id", [](const Lease& self) { return static_cast<std::uint64_t>(self.id()); })
      .def_prop_ro("held",
                   [](const Lease& self) {
                     nb::list held;
                     for (const bool is_held : self.held()) held.append(is_held);
                     return held;
                   })
      .def("release", [](const Lease& self) {
        const CallOptions options = interruptible_options(std::nullopt);
        value_or_raise(without_gil([&] { return self.release(options); }));
      });
}

}  // namespace tiffin::python
