// The result type of request handlers, whose errors carry an HTTP status. TIFFIN_TRY and TIFFIN_LET
// propagate these errors, and convert the store's errors to them.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "util/errors.h"

namespace tiffin::http {

enum StatusCode : std::uint16_t {
  kOk = 200,
  kCreated = 201,
  kBadRequest = 400,
  kUnauthorized = 401,
  kForbidden = 403,
  kNotFound = 404,
  kMethodNotAllowed = 405,
  kContentTooLarge = 413,
  kUnsupportedMediaType = 415,
  kTooManyRequests = 429,
  kInternalError = 500,
  kBadGateway = 502,
  kServiceUnavailable = 503,
  kGatewayTimeout = 504,
  kInsufficientStorage = 507,
};

struct Problem {
  StatusCode status;
  std::string message;  // Names the cause and the remedy.
};

template <class... Args>
Problem problem(StatusCode status, fmt::format_string<Args...> format, Args&&... args) {
  return {status, fmt::format(format, std::forward<Args>(args)...)};
}

inline Problem to_problem(const Error& error) {
  const bool is_full = error.code == Code::kStoreFull || error.code == Code::kInvalidArgument;
  return problem(is_full ? kInsufficientStorage : kServiceUnavailable, "the store failed: {}",
                 error.message);
}

// A value or a problem. Check ok() before accessing either.
template <class T>
class [[nodiscard]] Outcome {
 public:
  Outcome() = default;
  Outcome(T value) : state_(std::in_place_index<0>, std::move(value)) {}
  Outcome(Problem failure) : state_(std::in_place_index<1>, std::move(failure)) {}
  Outcome(const Error& error) : Outcome(to_problem(error)) {}

  bool ok() const { return state_.index() == 0; }
  const Problem& error() const { return std::get<1>(state_); }
  T& operator*() { return std::get<0>(state_); }
  const T& operator*() const { return std::get<0>(state_); }
  const T* operator->() const { return &**this; }

 private:
  std::variant<T, Problem> state_;
};

// `return {};` is success.
using VoidOutcome = Outcome<std::monostate>;

}  // namespace tiffin::http
