#include "server/node/credentials.h"

#include "protocol/transport/secret.h"
#include "util/errors.h"

namespace tiffin::node {
namespace {

constexpr std::size_t kMaxTenantNameBytes = 64;

Status add_tokens(std::span<const std::string> tokens, const transport::Grant& grant,
                  transport::Keyring& keyring) {
  const std::string owner =
      grant.is_confined() ? fmt::format("the tenant '{}'", printable(grant.tenant)) : "the node";
  if (tokens.size() > transport::kMaxTokens)
    return invalid("{} has {} tokens; give up to {}", owner, tokens.size(), transport::kMaxTokens);
  for (const std::string& token : tokens) {
    if (const Status checked = transport::check_listed_token(token); !checked.ok())
      return invalid("{}: {}", owner, checked.error().message);
    TIFFIN_LET(secret, transport::secret_of(token));
    if (!keyring.add(secret, grant))
      return invalid("a token of {} is used elsewhere too; give each use its own", owner);
  }
  return {};
}

}  // namespace

Result<Credentials> Credentials::create(const std::string& token, const NetworkOptions& options) {
  TIFFIN_LET(secret, transport::secret_of(token));
  if (secret.empty()) {
    if (!options.tenants) return Credentials();
    return invalid("without a token, anyone could reach every tenant's data; give --token-file");
  }
  auto keyring = std::make_shared<transport::Keyring>();
  keyring->add(secret);
  TIFFIN_TRY(add_tokens(options.other_tokens, {}, *keyring));
  if (!options.tenants) return Credentials{secret, keyring};
  if (options.transport == Transport::kUcx)
    return invalid(
        "UCX opens all of the node's memory to its callers; give --transport tcp with tenants");
  if (options.tenants->size() > kMaxTenants)
    return invalid("there are {} tenants; give up to {}", options.tenants->size(), kMaxTenants);
  for (const auto& [name, tenant] : *options.tenants) {
    if (name.empty() || name.size() > kMaxTenantNameBytes || name.find('/') != std::string::npos) {
      return invalid("'{}' cannot name a tenant; give 1 to {} bytes, without a slash",
                     printable(name), kMaxTenantNameBytes);
    }
    TIFFIN_TRY(add_tokens(tenant.tokens, {name, true}, *keyring));
    TIFFIN_TRY(add_tokens(tenant.read_tokens, {name, false}, *keyring));
  }
  return Credentials{secret, keyring};
}

}  // namespace tiffin::node
