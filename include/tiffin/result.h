// The types through which calls report errors. The library throws nothing but std::bad_alloc.
#pragma once

#include <cstdint>
#include <new>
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
  Result()
    requires std::is_default_constructible_v<T>
      : value_(), ok_(true) {}
  // Errors are rare, so their code stays out of the callers.
  [[gnu::cold, gnu::noinline]] Result(const Error& error) : error_(error), ok_(false) {}
  template <class U = T>
    requires(!std::is_same_v<std::remove_cvref_t<U>, Result> && std::is_convertible_v<U, T>)
  Result(U&& value) : value_(std::forward<U>(value)), ok_(true) {}

  Result(const Result& other)
    requires std::is_copy_constructible_v<T>
  {
    construct(other);
  }
  Result(Result&& other) noexcept { construct(std::move(other)); }
  Result& operator=(Result other) noexcept {
    destroy();
    construct(std::move(other));
    return *this;
  }
  ~Result() { destroy(); }

  bool ok() const { return ok_; }
  const Error& error() const { return expect(false).error_; }

  T& operator*() & { return expect(true), value_; }
  const T& operator*() const& { return expect(true).value_; }
  T operator*() && { return std::move(**this); }
  T* operator->() { return &**this; }
  const T* operator->() const { return &**this; }

 private:
  const Result& expect(bool ok) const {
    if (ok_ != ok) [[unlikely]]
      throw std::bad_variant_access();
    return *this;
  }

  template <class Other>
  void construct(Other&& other) {
    ok_ = other.ok_;
    if (ok_) {
      new (&value_) T(std::forward<Other>(other).value_);
    } else {
      new (&error_) Error(std::forward<Other>(other).error_);
    }
  }

  void destroy() {
    if (ok_) [[likely]] {
      value_.~T();
    } else {
      destroy_error(error_);
    }
  }

  [[gnu::cold, gnu::noinline]] static void destroy_error(Error& error) { error.~Error(); }

  // Not a std::variant, which takes far longer to compile for each T.
  union {
    T value_;
    Error error_;
  };
  bool ok_;
};

// The result of a call that has no value. `return {};` reports success.
using Status = Result<std::monostate>;

// One result per key, in the order of the keys. An outer error means that the whole call failed.
template <class T>
using Batch = Result<std::vector<Result<T>>>;

}  // namespace tiffin
