// A call whose arguments have been read, so that it can run now or in the background.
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

// `call` gives a Result, whose value `convert` turns into a Python object.
template <class Call, class Convert>
Task make_task(const Client& client, Call call, Convert convert) {
  auto both = std::make_shared<std::pair<Call, Convert>>(std::move(call), std::move(convert));
  return {client, [both](const Client& self, const CallOptions& options) -> Task::Finish {
            auto result =
                std::make_shared<decltype(both->first(self, options))>(both->first(self, options));
            return [result, &converter = both->second]() -> nb::object {
              return converter(value_of(std::move(*result)));
            };
          }};
}

// A task over a batch, whose results `convert` turns into a list one by one.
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

// A `convert` for values that nanobind knows.
inline constexpr auto kCast = []<class T>(T&& value) { return nb::cast(std::forward<T>(value)); };

}  // namespace tiffin::python
