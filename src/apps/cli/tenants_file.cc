#include "apps/cli/tenants_file.h"

#include "apps/cli/durations.h"
#include "apps/cli/toml.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

// No error repeats a value, since a token may stand under the wrong key.
Status read_tokens(const toml::node& value, std::vector<std::string>& tokens) {
  const toml::array* const list = value.as_array();
  if (list == nullptr || !(list->empty() || list->is_homogeneous<std::string>()))
    return invalid("give an array of tokens in quotes");
  for (const toml::node& token : *list) tokens.push_back(token.value_or(std::string()));
  return {};
}

template <class Limit>
Status add_limit(const Result<Limit>& limit, std::string_view example, const std::string& tenant,
                 std::map<std::string, Limit>& limits) {
  if (!limit.ok()) return invalid("give text in quotes, such as \"{}\"", example);
  if (limits.emplace(tenant, *limit).second) return {};
  return invalid("the node's settings give it too; keep one");
}

Status read_key(std::string_view key, const toml::node& value, const std::string& name,
                Tenant& tenant, NodeOptions& options) {
  const std::string text = value.value_or(std::string());
  if (key == "tokens") return read_tokens(value, tenant.tokens);
  if (key == "read-tokens") return read_tokens(value, tenant.read_tokens);
  if (key == "quota") return add_limit(parse_size(text), "100GiB", name, options.quotas);
  if (key == "max-age") return add_limit(parse_duration(text), "24h", name, options.max_ages);
  return invalid("the key is unknown; give tokens, read-tokens, quota or max-age");
}

}  // namespace

Status read_tenants_file(const std::string& path, NodeOptions& options) {
  TIFFIN_LET(file, read_toml_file(path, "list of tenants", R"(tokens = ["..."])"));
  std::map<std::string, Tenant> tenants;
  for (const auto& [name, section] : file) {
    if (!section.is_table()) {
      return invalid("{}:{}: the key belongs to no tenant; put it below a header such as [search]",
                     printable(path), name.source().begin.line);
    }
    const std::string tenant_name(name);
    Tenant& tenant = tenants[tenant_name];
    for (const auto& [key, value] : *section.as_table()) {
      if (const Status read = read_key(key, value, tenant_name, tenant, options); !read.ok()) {
        return invalid("{}:{}: '{}' of the tenant '{}': {}", printable(path),
                       key.source().begin.line, printable(key), printable(name),
                       read.error().message);
      }
    }
  }
  options.network.tenants = std::move(tenants);
  return {};
}

}  // namespace tiffin::cli
