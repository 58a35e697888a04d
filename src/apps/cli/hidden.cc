#include "apps/cli/hidden.h"

#include <algorithm>
#include <memory>
#include <set>

#include "apps/cli/node_flags.h"
#include "util/key.h"

namespace tiffin::cli {
namespace {

struct HiddenFlags {
  NodeFlags node;
  std::optional<std::string> namespace_name;
  std::vector<std::string> keys;
  bool all = false;
};

// Returns the key as the user types it. A block key is in hexadecimal, as in the listing.
std::string key_argument(const HiddenObject& object) {
  return object.kind == KeyKind::kBlock ? display_key(object.kind, object.key) : object.key;
}

// Returns the objects that the flags select, sorted by namespace and key, newest version first.
Result<std::vector<HiddenObject>> select_hidden(const Client& client, const HiddenFlags& flags) {
  TIFFIN_LET(objects, client.hidden());
  const std::set<std::string> requested(flags.keys.begin(), flags.keys.end());
  const std::optional<std::string> namespace_name =
      requested.empty() ? flags.namespace_name : flags.namespace_name.value_or("");
  std::set<std::string> missing = requested;
  std::erase_if(objects, [&](const HiddenObject& object) {
    if (namespace_name && object.space != *namespace_name) return true;
    missing.erase(key_argument(object));
    return !requested.empty() && !requested.contains(key_argument(object));
  });
  if (!missing.empty()) {
    return fail(Code::kUnavailable,
                "'{}' is not hidden on this node; check --namespace and `tiffin hidden list`",
                printable(*missing.begin()));
  }
  std::ranges::sort(objects, [](const HiddenObject& one, const HiddenObject& other) {
    return std::tie(one.space, one.kind, one.key, other.version) <
           std::tie(other.space, other.kind, other.key, one.version);
  });
  return objects;
}

Status print_hidden(const HiddenFlags& flags) {
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(objects, select_hidden(client, flags));
  for (const HiddenObject& object : objects) {
    fmt::print("{:>12}  {}  '{}'  {}\n", object.size,
               object.kind == KeyKind::kBlock ? "block" : "named", printable(object.space),
               display_key(object.kind, object.key));
  }
  return {};
}

Status restore_or_discard(const HiddenFlags& flags, bool restore) {
  // Each batch gets the whole timeout.
  constexpr std::size_t kBatchObjects = 1024;
  if (flags.all != flags.keys.empty()) return invalid("give either keys or --all");
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(objects, select_hidden(client, flags));
  std::size_t count = 0;
  for (std::size_t offset = 0; offset < objects.size(); offset += kBatchObjects) {
    const auto batch =
        std::span(objects).subspan(offset, std::min(kBatchObjects, objects.size() - offset));
    TIFFIN_LET(succeeded, restore ? client.restore_hidden(batch) : client.discard_hidden(batch));
    count += static_cast<std::size_t>(std::count(succeeded.begin(), succeeded.end(), true));
  }
  fmt::print("{} {} objects\n", restore ? "restored" : "discarded", count);
  if (!restore || count == objects.size()) return {};
  return fail(Code::kUnavailable,
              "{} objects stay hidden, because their keys have other values; discard them, or "
              "remove those values first",
              objects.size() - count);
}

}  // namespace

void add_hidden_commands(CLI::App& app, Status& status) {
  auto flags = std::make_shared<HiddenFlags>();
  CLI::App& hidden = *app.add_subcommand(
      "hidden", "List, restore or discard the hard pins that the cluster could not confirm");
  hidden.require_subcommand(1);
  const auto add = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *hidden.add_subcommand(name, help);
    flags->node.add_to(command);
    command
        .add_option(
            "--namespace", flags->namespace_name,
            "Only this namespace (default: all, or the default namespace if keys are given)")
        ->type_name("NAME");
    return command;
  };
  add("list", "Print each object's size, kind, namespace and key").callback([flags, &status] {
    status = print_hidden(*flags);
  });
  for (const bool restore : {true, false}) {
    CLI::App& command =
        restore ? add("restore", "Serve the objects again, unless their key has another value")
                : add("discard", "Delete the objects permanently");
    command.add_option("keys", flags->keys, "Keys; give block keys in hexadecimal");
    command.add_flag("--all", flags->all, "All hidden objects, instead of keys");
    command.callback([flags, restore, &status] { status = restore_or_discard(*flags, restore); });
  }
}

}  // namespace tiffin::cli
