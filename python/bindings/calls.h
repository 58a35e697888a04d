// Helpers that every call from Python needs: they turn errors into exceptions, convert timeouts,
// let Ctrl-C interrupt a wait, and release the GIL.
#pragma once

#include <nanobind/stl/optional.h>

#include <chrono>
#include <optional>
#include <utility>

#include "module.h"
#include "tiffin/client.h"

namespace tiffin::python {

using Seconds = std::optional<double>;

// Makes an instance of the matching subclass of tiffin.Error.
nb::object exception_of(const Error& error);
// The same, but falsy, for a batch's list of results.
nb::object error_as_result(const Error& error);
[[noreturn]] void raise(const Error& error);

template <class T>
T value_or_raise(Result<T>&& result) {
  if (!result.ok()) raise(result.error());
  return *std::move(result);
}

// These raise for a negative value or NaN, and cap the value at one second over kMaxTimeout.
std::chrono::nanoseconds duration_of(double seconds, const char* name);
std::chrono::milliseconds milliseconds_of(double seconds, const char* name);

// Returns options with which a call runs Python's signal handlers during long waits.
CallOptions interruptible_options(Seconds timeout);

class GilReleased {
 public:
  GilReleased() : thread_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased();

 private:
  PyThreadState* thread_;
};

template <class F>
auto without_gil(F call) {
  const GilReleased released;
  return call();
}

}  // namespace tiffin::python
