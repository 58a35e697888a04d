// Implements `tiffin retained` and `tiffin release`, for the prefixes that requests have retained.
#include <memory>
#include <set>

#include "apps/cli/commands.h"
#include "apps/cli/node_flags.h"
#include "apps/cli/tables.h"
#include "kv/prefix_hashes.h"
#include "tiffin/retention.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

struct RetentionFlags {
  NodeFlags node;
  std::optional<std::string> namespace_name;
  std::string name;
  bool prefetches = false;
  bool removes = false;
};

Result<std::set<std::string>> namespaces_to_search(const Client& client,
                                                   const RetentionFlags& flags) {
  if (flags.namespace_name) return std::set{*flags.namespace_name};
  TIFFIN_LET(namespaces, client.cluster_namespaces());
  std::set<std::string> outermost;
  for (const NamespaceInfo& info : namespaces)
    outermost.insert(info.name.substr(0, info.name.find('/')));
  return outermost;
}

Result<std::vector<kv::RetainedPrefix>> find_retained(const Client& client,
                                                      const RetentionFlags& flags) {
  TIFFIN_LET(names, namespaces_to_search(client, flags));
  std::vector<kv::RetainedPrefix> found;
  for (const std::string& name : names) {
    TIFFIN_LET(scoped, client.in_namespace(name));
    TIFFIN_LET(prefixes, kv::retained(scoped));
    std::ranges::move(prefixes, std::back_inserter(found));
  }
  std::erase_if(
      found, [&](const auto& prefix) { return !flags.name.empty() && prefix.name != flags.name; });
  if (found.empty() && !flags.name.empty())
    return fail(Code::kUnavailable, "nothing is retained as '{}'; see `tiffin retained`",
                printable(flags.name));
  std::ranges::sort(found, {},
                    [](const auto& prefix) { return std::tie(prefix.space, prefix.name); });
  return found;
}

Result<TableRow> describe(const Client& client, const kv::RetainedPrefix& prefix, bool prefetches) {
  TIFFIN_LET(scoped, client.with_kind(KeyKind::kBlock).in_namespace(prefix.space));
  const std::vector<std::string_view> keys = kv::as_keys(prefix.keys);
  TIFFIN_LET(located, scoped.locate_many(keys));
  if (prefetches) TIFFIN_TRY(scoped.prefetch(keys));
  std::uint64_t memory_bytes = 0;
  std::uint64_t disk_bytes = 0;
  std::size_t missing = 0;
  for (const Result<std::vector<CopyInfo>>& replicas : located) {
    if (!replicas.ok() || replicas->empty()) {
      ++missing;
    } else {
      (std::ranges::any_of(*replicas, &CopyInfo::in_memory) ? memory_bytes : disk_bytes) +=
          replicas->front().size;
    }
  }
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(prefix.time_left).count();
  return TableRow{printable(prefix.name),      format_duration(static_cast<std::uint64_t>(seconds)),
                  std::to_string(keys.size()), std::to_string(missing),
                  format_size(memory_bytes),   format_size(disk_bytes),
                  printable(prefix.space)};
}

Status list_retained(const RetentionFlags& flags) {
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(prefixes, find_retained(client, flags));
  std::vector<TableRow> rows{
      {"name", "time left", "objects", "missing", "in memory", "only on disk", "namespace"}};
  for (const kv::RetainedPrefix& prefix : prefixes) {
    TIFFIN_LET(row, describe(client, prefix, flags.prefetches));
    rows.push_back(std::move(row));
  }
  fmt::print("{}", format_table(rows));
  return {};
}

Status release_retained(const RetentionFlags& flags) {
  if (flags.name.empty()) return invalid("the name is empty; see `tiffin retained`");
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(prefixes, find_retained(client, flags));
  // Tenants and salts choose their names independently.
  if (std::ranges::count(prefixes, flags.namespace_name, &kv::RetainedPrefix::space) == 1)
    std::erase_if(prefixes,
                  [&](const auto& prefix) { return prefix.space != flags.namespace_name; });
  if (prefixes.size() > 1) {
    return invalid(
        "{} namespaces retain '{}'; see `tiffin retained`, and select one with --namespace",
        prefixes.size(), printable(flags.name));
  }
  TIFFIN_LET(scoped, client.in_namespace(prefixes[0].space));
  TIFFIN_TRY(kv::release(scoped, flags.name, flags.removes));
  fmt::print("released '{}' in {}\n", printable(flags.name), printable(prefixes[0].space));
  return {};
}

}  // namespace

void add_retention_commands(CLI::App& app, Status& status) {
  auto flags = std::make_shared<RetentionFlags>();
  const auto add = [&](const char* name, const char* help, auto run) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    flags->node.add_to(command);
    command.add_option("--namespace", flags->namespace_name, "Look only within this namespace");
    command.callback([flags, run, &status] { status = run(*flags); });
    return command;
  };
  CLI::App& retained =
      add("retained", "List the retained prefixes, and where they are", list_retained);
  retained.add_option("name", flags->name, "Only those of this name");
  retained.add_flag("--prefetch", flags->prefetches, "Start reading them from disk into memory");

  CLI::App& release = add("release", "Stop retaining a prefix", release_retained);
  release.add_option("name", flags->name)->required();
  release.add_flag("--remove", flags->removes, "Also remove the blocks that no other name retains");
}

}  // namespace tiffin::cli
