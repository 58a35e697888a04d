// A Task is a call whose Python arguments have been converted, so that it can run without the GIL,
// either at once or in the background.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "calls.h"

namespace tiffin::python {

struct Task {
  // Makes the Python result, or raises. Needs the GIL.
  using Finish = std::function<nb::object()>;

  Client client;
  // Runs without the GIL. It owns Python objects, so it is destroyed with the GIL.
  std::function<Finish(const Client&, const CallOptions&)> run;
};

// `call` returns a Result, whose value `convert` turns into a Python object.
template <class Call, class Convert>
Task make_task(const Client& client, Call call, Convert convert) {
  auto callbacks = std::make_shared<std::pair<Call, Convert>>(std::move(call), std::move(convert));
  return {client, [callbacks](const Client& self, const CallOptions& options) -> Task::Finish {
            auto result = std::make_shared<decltype(callbacks->first(self, options))>(
                callbacks->first(self, options));
            return [result, &converter = callbacks->second]() -> nb::object {
              return converter(value_or_raise(std::move(*result)));
            };
          }};
}

// Makes a task that returns a list, with `convert` applied to each key's result.
template <class Arguments, class Call, class Convert>
Task batch_task(const Client& client, const std::shared_ptr<Arguments>& batch, Call call,
                Convert convert) {
  return make_task(
      client,
      [batch, call](const Client& self, const CallOptions& options) {
        return call(self, *batch, options);
      },
      [batch, convert](auto results) { return batch->to_list(results, convert); });
}

// A `convert` for types that nanobind can cast by itself.
inline constexpr auto kCast = []<class T>(T&& value) { return nb::cast(std::forward<T>(value)); };

template <auto kCall>
Task no_argument_task(const Client& client) {
  return make_task(
      client, [](const Client& self, const CallOptions& options) { return (self.*kCall)(options); },
      kCast);
}

}  // namespace tiffin::python
