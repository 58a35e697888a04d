// The types through which calls report errors. The library throws no exception except
// std::bad_alloc.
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
  kStoreFull,            // The store stayed full, and nothing in it could be evicted.
  kTimeout,              // The deadline passed. A write may or may not have taken effect.
  kUnavailable,          // The node or a resource is unavailable. The next call reconnects.
  kLeased,               // The key is leased, and the remove was not forced.
  kCancelled,            // The caller cancelled the call or closed the client.
};

struct Error {
  Code code;
  std::string message;  // Names the cause and the remedy.
};

// Holds either a value or an error. Check ok() before accessing either one.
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

// The result of a call that has no value. `return {};` reports success.
using Status = Result<std::monostate>;

// One result per key, in the order of the keys. An outer error means that the whole call failed.
template <class T>
using Batch = Result<std::vector<Result<T>>>;

}  // namespace tiffin
