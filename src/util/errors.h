// Functions that make errors, and the two macros that propagate them.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

#include "tiffin/result.h"

namespace tiffin {

template <class... Args>
Error fail(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
Error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return fail(Code::kInvalidArgument, format, std::forward<Args>(args)...);
}

// Returns kUnavailable, with the message "cannot <action>: <errno's text>".
Error errno_error(std::string_view action);

// Escapes a user's text for messages and listings: control characters, backslashes and bytes that
// are not UTF-8 become \xNN.
std::string printable(std::string_view text);

}  // namespace tiffin

#define TIFFIN_TRY(expression)                                      \
  do {                                                              \
    if (const auto& tried = (expression); !tried.ok()) [[unlikely]] \
      return tried.error();                                         \
  } while (false)

// Declares `name` as the value of `expression`, or returns its error.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared, not evaluated.
#define TIFFIN_LET(name, expression)    \
  auto name##_result = (expression);    \
  if (!name##_result.ok()) [[unlikely]] \
    return name##_result.error();       \
  auto& name = *name##_result
// NOLINTEND(bugprone-macro-parentheses)
