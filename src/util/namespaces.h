// How namespaces nest, and the sets of them that one invalidation can cover.
//
// `team/model` lies within `team`. The KV of a cache salt is kept in a *salted* namespace, whose
// name is that of its parent, "/salt-" and the salt's digest.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"

namespace tiffin {

inline constexpr std::string_view kSaltPrefix = "/salt-";
inline constexpr std::size_t kSaltDigits = 32;

// A namespace lies within itself too.
inline bool is_within(std::string_view name, std::string_view root) {
  return name.starts_with(root) && (name.size() == root.size() || name[root.size()] == '/');
}

// Returns the digest in a salted namespace's name, or an empty string for any other name.
inline std::string_view salt_of(std::string_view name) {
  constexpr std::size_t kSuffixBytes = kSaltPrefix.size() + kSaltDigits;
  if (name.size() < kSuffixBytes ||
      !name.substr(name.size() - kSuffixBytes).starts_with(kSaltPrefix))
    return {};
  return name.substr(name.size() - kSaltDigits);
}

inline std::string_view without_salt(std::string_view name) {
  return salt_of(name).empty() ? name
                               : name.substr(0, name.size() - kSaltPrefix.size() - kSaltDigits);
}

// Returns the value for the innermost key of `map` that `name` lies within, or the map's end.
template <class Map>
auto find_enclosing(Map& map, std::string_view name) {
  for (std::size_t end = name.size(); !map.empty() && end != std::string_view::npos;
       end = name.rfind('/')) {
    name = name.substr(0, end);
    if (const auto found = map.find(name); found != map.end()) return found;
  }
  return map.end();
}

struct NamespaceSet {
  enum class Kind : std::uint8_t {
    kOne,     // `name`, and the salted namespaces directly below it.
    kNested,  // All that lie within `name`.
    kSalt,    // All that have the digest `salt`, and lie within `name` unless that is empty.
  };

  // Returns every set that contains the namespace. There are at most four, plus one for each slash.
  static std::vector<NamespaceSet> all_containing(std::string_view name);

  Status check() const;
  bool contains(std::string_view other) const;
  // Differs between sets. It is empty for kOne, which `name` alone identifies.
  std::string suffix() const;
  auto operator<=>(const NamespaceSet&) const = default;

  std::string name;
  Kind kind = Kind::kOne;
  std::string salt = {};
};

template <class Sets>
bool any_contains(const Sets& sets, std::string_view name) {
  return std::ranges::any_of(sets, [&](const NamespaceSet& set) { return set.contains(name); });
}

}  // namespace tiffin
