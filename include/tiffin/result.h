// Failures are values. Nothing in the library throws, except std::bad_alloc.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace tiffin {

enum class Code : std::uint8_t {
  kInvalidArgument = 1,  // The call can never succeed as written.
  kStoreFull,            // Everything in the store was held until the deadline.
  kTimeout,              // The deadline passed. A write may or may not have taken effect.
  kUnavailable,          // No node, or no resources. The next call connects again.
  kLeased,               // An unforced remove met a lease.
  kCancelled,            // The caller stopped the call, or closed the client.
};

struct Error {
  Code code;
  std::string message;  // Names the cause and the remedy.
};

// A value or an error. Ask ok() before taking either.
template <class T>
class [[nodiscard]] Result {
 public:
  Result() = default;
  Result(Error error) : state_(std::in_place_index<1>, std::move(error)) {}
  template <class U = T>
    requires(!std::is_same_v<std::remove_cvref_t<U>, Result> && std::is_convertible_v<U, T>)
  Result(U&& value) : state_(std::in_place_index<0>, std::forward<U>(value)) {}

  bool ok() const { return state_.index() == 0; }
  const Error& error() const { return std::get<1>(state_); }

  T& operator*() & { return std::get<0>(state_); }
  const T& operator*() const& { return std::get<0>(state_); }
  T operator*() && { return std::get<0>(std::move(state_)); }
  T* operator->() { return &std::get<0>(state_); }
  const T* operator->() const { return &std::get<0>(state_); }

 private:
  std::variant<T, Error> state_;
};

// `return {};` is success.
using Status = Result<std::monostate>;

// One result per key, in the order given. The outer error means that the call as a whole failed.
template <class T>
using Batch = Result<std::vector<Result<T>>>;

}  // namespace tiffin
