// The rules for keys and namespaces, which clients and nodes both enforce.
#pragma once

#include <string_view>

#include "tiffin/types.h"
#include "util/errors.h"

namespace tiffin {

// The namespace and the kind of key that a request applies to.
struct Scope {
  std::string_view namespace_name;  // Empty for the default namespace.
  KeyKind kind = KeyKind::kNamed;
};

inline Status check_key(std::string_view key) {
  if (key.empty()) return invalid("the key is empty; use 1 to {} bytes", kMaxKeyBytes);
  if (key.size() > kMaxKeyBytes) {
    return invalid("the key has {} bytes and the limit is {}; shorten or hash it", key.size(),
                   kMaxKeyBytes);
  }
  return {};
}

inline Status check_namespace(std::string_view name) {
  if (name.size() > kMaxNamespaceBytes) {
    return invalid("the namespace has {} bytes and the limit is {}; shorten it", name.size(),
                   kMaxNamespaceBytes);
  }
  return {};
}

// Formats a key for display: a block key in hexadecimal, and a named key through printable().
inline std::string display_key(KeyKind kind, std::string_view key) {
  if (kind == KeyKind::kNamed) return printable(key);
  std::string digits;
  for (const char byte : key) digits += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return digits;
}

}  // namespace tiffin
