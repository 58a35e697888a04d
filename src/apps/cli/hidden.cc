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
  std::optional<std::string> space;
  std::vector<std::string> keys;
  bool all = false;
};

// Returns the key as the user types it. A block key is in hexadecimal, as in the listing.
std::string typed_key(const HiddenObject& object) {
  return object.kind == KeyKind::kBlock ? shown_key(object.kind, object.key) : object.key;
}

// Returns the objects that the flags select, sorted by namespace and key, newest version first.
Result<std::vector<HiddenObject>> choose_hidden(const Client& client, const HiddenFlags& flags) {
  TIFFIN_LET(objects, client.hidden());
  const std::set<std::string> wanted(flags.keys.begin(), flags.keys.end());
  const std::optional<std::string> space = wanted.empty() ? flags.space : flags.space.value_or("");
  std::set<std::string> missing = wanted;
  std::erase_if(objects, [&](const HiddenObject& object) {
    if (space && object.space != *space) return true;
    missing.erase(typed_key(object));
    return !wanted.empty() && !wanted.contains(typed_key(object));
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
  TIFFIN_LET(objects, choose_hidden(client, flags));
  for (const HiddenObject& object : objects) {
    fmt::print("{:>12}  {}  '{}'  {}\n", object.size,
               object.kind == KeyKind::kBlock ? "block" : "named", printable(object.space),
               shown_key(object.kind, object.key));
  }
  return {};
}

Status settle_hidden(const HiddenFlags& flags, bool restore) {
  // Each batch gets the whole timeout.
  constexpr std::size_t kBatchObjects = 1024;
  if (flags.all != flags.keys.empty()) return invalid("give either keys or --all");
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(objects, choose_hidden(client, flags));
  std::size_t count = 0;
  for (std::size_t at = 0; at < objects.size(); at += kBatchObjects) {
    const auto batch = std::span(objects).subspan(at, std::min(kBatchObjects, objects.size() - at));
    TIFFIN_LET(settled, restore ? client.restore_hidden(batch) : client.discard_hidden(batch));
    count += static_cast<std::size_t>(std::count(settled.begin(), settled.end(), true));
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
            "--namespace", flags->space,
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
    command.callback([flags, restore, &status] { status = settle_hidden(*flags, restore); });
  }
}

}  // namespace tiffin::cli
