#include "protocol/transport/keyring.h"

#include "protocol/transport/secret.h"
#include "util/errors.h"
#include "util/namespaces.h"

namespace tiffin::transport {

Status Grant::check(std::string_view namespace_name, bool writes) const {
  if (is_confined() && !is_within(namespace_name, tenant)) {
    return invalid(
        "this token opens only the namespaces '{0}' and '{0}/...', and not '{1}'; use one of those",
        printable(tenant), printable(namespace_name));
  }
  if (writes && !may_write)
    return invalid("this token of '{}' only reads; use one that may write", printable(tenant));
  return {};
}

std::string key_id_of(std::string_view secret) {
  constexpr std::size_t kIdBytes = 16;
  return secret.empty() ? "" : sign(secret, "key id", {}).substr(0, kIdBytes);
}

bool Keyring::add(const std::string& secret, const Grant& grant) {
  return entries_.try_emplace(key_id_of(secret), Entry{secret, grant}).first->second.grant == grant;
}

const Keyring::Entry* Keyring::find(std::string_view key_id) const {
  const auto found = entries_.find(key_id);
  return found != entries_.end() ? &found->second : nullptr;
}

bool Keyring::still_accepts(const Caller& caller) const {
  const Entry* const entry = find(caller.key_id);
  return entry != nullptr ? entry->grant == caller.grant : is_empty();
}

}  // namespace tiffin::transport
