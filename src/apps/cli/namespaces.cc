// Implements `tiffin namespaces`, which lists namespaces and explains why two of them differ.
//
// An engine's adapter names its namespace by a digest of a description, which it also puts there.
#include <algorithm>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>

#include "apps/cli/commands.h"
#include "apps/cli/node_flags.h"
#include "apps/cli/tables.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

constexpr std::string_view kDescriptionKey = "tiffin-description";
constexpr std::size_t kMaxDescriptionBytes = 16 * kMiB;

struct NamespaceFlags {
  NodeFlags node;
  std::vector<std::string> compared;
};

struct Description {
  std::string model;
  std::string shape;
  std::map<std::string, std::string> properties;
};

// Returns nothing if the namespace has no valid description.
Result<std::optional<Description>> read_description(const Client& client, std::string_view name) {
  TIFFIN_LET(scoped, client.in_namespace(name));
  TIFFIN_LET(view, scoped.view(kDescriptionKey));
  if (!view || view->bytes().size() > kMaxDescriptionBytes) return std::optional<Description>();
  const std::string_view text(reinterpret_cast<const char*>(view->bytes().data()),
                              view->bytes().size());
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.contains("model") || !json["model"].is_string() || !json.contains("properties") ||
      !json["properties"].is_object())
    return std::optional<Description>();
  Description description{json["model"], "", {}};
  if (json.contains("shape") && json["shape"].is_string()) description.shape = json["shape"];
  for (const auto& [property, value] : json["properties"].items()) {
    if (!value.is_string()) return std::optional<Description>();
    description.properties[property] = value;
  }
  return std::optional(std::move(description));
}

// Tokens weigh a hit by the work that it saves, but only KV has them.
std::string hit_ratio(const NamespaceInfo& info) {
  const bool has_tokens = info.hit_tokens + info.missed_tokens != 0;
  const auto hits = static_cast<double>(has_tokens ? info.hit_tokens : info.hit_keys);
  return format_percent(
      hits, hits + static_cast<double>(has_tokens ? info.missed_tokens : info.missed_keys));
}

Status list_namespaces(const Client& client) {
  TIFFIN_LET(namespaces, client.cluster_namespaces());
  std::vector<TableRow> rows{
      {"namespace", "objects", "memory", "disk", "quota", "hits", "saved", "model", "shape"}};
  for (const NamespaceInfo& info : namespaces) {
    TIFFIN_LET(description, read_description(client, info.name));
    rows.push_back(
        {info.name.empty() ? "(unnamed)" : one_line(info.name), std::to_string(info.objects),
         format_size(info.memory_bytes), format_size(info.disk_bytes),
         info.quota_bytes == 0 ? "-"
                               : fmt::format("{} of {}", format_size(info.quota_used_bytes),
                                             format_size(info.quota_bytes)),
         hit_ratio(info),
         info.saved_microseconds == 0
             ? "-"
             : fmt::format("{:.1f} s", static_cast<double>(info.saved_microseconds) / 1e6),
         description ? one_line(description->model) : "",
         description ? one_line(description->shape) : ""});
  }
  fmt::print("{}", format_table(rows));
  return {};
}

Result<Description> required_description(const Client& client, const std::string& name) {
  TIFFIN_LET(description, read_description(client, name));
  if (!description) {
    return fail(Code::kUnavailable,
                "the namespace '{}' has no description; check its name with `tiffin namespaces`, "
                "or send its vLLM engine a request, which renews the description once a minute",
                printable(name));
  }
  // The digest follows the connector's `namespace` setting.
  description->properties["connector setting namespace"] = name.substr(0, name.rfind('/'));
  return std::move(*description);
}

Status print_differences(const Client& client, const std::vector<std::string>& names) {
  TIFFIN_LET(first, required_description(client, names[0]));
  TIFFIN_LET(second, required_description(client, names[1]));
  fmt::print("A: {} ({})\nB: {} ({})\n", one_line(names[0]), one_line(first.model),
             one_line(names[1]), one_line(second.model));
  std::set<std::string> properties;
  for (const Description* each : {&first, &second}) {
    for (const auto& [property, value] : each->properties) properties.insert(property);
  }
  for (const std::string& property : properties) {
    const auto value_in = [&](const Description& description) {
      const auto found = description.properties.find(property);
      return found != description.properties.end() ? found->second : "(not set)";
    };
    if (value_in(first) == value_in(second)) continue;
    fmt::print("\n{}\n  A: {}\n  B: {}\n", one_line(property), one_line(value_in(first)),
               one_line(value_in(second)));
  }
  if (first.properties == second.properties) fmt::print("\nTheir descriptions are equal.\n");
  return {};
}

Status run_namespaces(const NamespaceFlags& flags) {
  TIFFIN_LET(client, flags.node.connect());
  return flags.compared.empty() ? list_namespaces(client)
                                : print_differences(client, flags.compared);
}

}  // namespace

void add_namespaces(CLI::App& app, Status& status) {
  auto flags = std::make_shared<NamespaceFlags>();
  CLI::App& command =
      *app.add_subcommand("namespaces", "List namespaces, or show why two engines share no KV");
  flags->node.add_to(command);
  command.add_option("--diff", flags->compared, "Print what differs between two namespaces")
      ->type_name("NAME")
      ->expected(2);
  command.callback([flags, &status] { status = run_namespaces(*flags); });
}

}  // namespace tiffin::cli
