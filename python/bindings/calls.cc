#include "calls.h"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>

#include "util/errors.h"

namespace tiffin::python {
namespace {

nb::object make_error(const char* factory, const Error& error) {
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
      error.message.data(), static_cast<Py_ssize_t>(error.message.size()), "backslashreplace"));
  return nb::module_::import_("tiffin.errors").attr(factory)(static_cast<int>(error.code), message);
}

// Only the main thread runs signal handlers. Their exception stays set, and raise() propagates it.
bool signal_handler_raised() {
  if (::gettid() != ::getpid()) return false;
  const nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

}  // namespace

nb::object error_as_result(const Error& error) { return make_error("_as_result", error); }

nb::object exception_of(const Error& error) { return make_error("_from_code", error); }

void raise(const Error& error) {
  if (PyErr_Occurred() == nullptr) {
    const nb::object exception = exception_of(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
  throw nb::python_error();
}

std::chrono::nanoseconds duration_of(double seconds, const char* name) {
  if (!(seconds >= 0)) raise(invalid("{} is {}; give seconds, 0 or more", name, seconds));
  const std::chrono::duration<double> longest = kMaxTimeout + std::chrono::seconds(1);
  return std::chrono::ceil<std::chrono::nanoseconds>(
      std::min(std::chrono::duration<double>(seconds), longest));
}

std::chrono::milliseconds milliseconds_of(double seconds, const char* name) {
  return std::chrono::ceil<std::chrono::milliseconds>(duration_of(seconds, name));
}

CallOptions interruptible_options(Seconds timeout) {
  CallOptions options{.stop = {}, .interrupted = signal_handler_raised};
  if (timeout) options.timeout = duration_of(*timeout, "timeout");
  return options;
}

GilReleased::~GilReleased() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (const abi::__forced_unwind&) {
    // An exiting interpreter ends its daemon threads here. Unwinding would abort the process, so
    // the thread sleeps until the exit instead.
    while (true) ::pause();
  }
}

}  // namespace tiffin::python
