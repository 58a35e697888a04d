// What every call from Python needs: errors as exceptions, timeouts, Ctrl-C and the GIL.
#pragma once

#include <nanobind/stl/optional.h>

#include <chrono>
#include <optional>
#include <type_traits>
#include <utility>

#include "module.h"
#include "tiffin/client.h"

namespace tiffin::python {

using Seconds = std::optional<double>;

// An instance of the matching subclass of tiffin.Error, for the list that a batch returns.
nb::object error_as_result(const Error& error);
[[noreturn]] void raise(const Error& error);

template <class T>
T value_of(Result<T>&& result) {
  if (!result.ok()) raise(result.error());
  return *std::move(result);
}

// Raises for a negative value or NaN. Longer times than kMaxTimeout become just over it.
std::chrono::nanoseconds duration_of(double seconds, const char* name);
std::chrono::milliseconds milliseconds_of(double seconds, const char* name);

// Runs Python's signal handlers during long waits.
CallOptions blocking_call(Seconds timeout);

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
