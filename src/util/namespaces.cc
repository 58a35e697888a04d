#include "util/namespaces.h"

#include "util/key.h"

namespace tiffin {

std::vector<NamespaceSet> NamespaceSet::all_containing(std::string_view name) {
  std::vector<NamespaceSet> sets{{std::string(name)}};
  if (const std::string salt(salt_of(name)); !salt.empty()) {
    sets.push_back({std::string(without_salt(name))});
    sets.push_back({"", Kind::kSalt, salt});
    if (name[0] != '/')
      sets.push_back({std::string(name.substr(0, name.find('/'))), Kind::kSalt, salt});
  }
  for (std::size_t end = name.size(); end != std::string_view::npos; end = name.rfind('/')) {
    name = name.substr(0, end);
    sets.push_back({std::string(name), Kind::kNested});
  }
  return sets;
}

Status NamespaceSet::check() const {
  TIFFIN_TRY(check_namespace(name));
  const bool is_valid = kind == Kind::kSalt
                            ? salt.size() == kSaltDigits && name.find('/') == std::string::npos
                            : salt.empty();
  return is_valid ? Status() : invalid("the set of namespaces is malformed; upgrade the client");
}

bool NamespaceSet::contains(std::string_view other) const {
  if (kind == Kind::kOne) return other == name || without_salt(other) == name;
  if (kind == Kind::kNested) return is_within(other, name);
  return salt_of(other) == salt && (name.empty() || is_within(other, name));
}

std::string NamespaceSet::suffix() const {
  return kind == Kind::kOne ? "" : kind == Kind::kNested ? "nested" : "salt " + salt;
}

}  // namespace tiffin
