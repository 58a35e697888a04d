// Implements `tiffin stats`, `flush`, `ls`, `get`, `put` and `rm`, which act on a running node.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>

#include "apps/cli/commands.h"
#include "apps/cli/node_flags.h"
#include "apps/rag/monitoring.h"
#include "util/errors.h"
#include "util/key.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

struct ObjectFlags {
  NodeFlags node;
  std::string namespace_name;
  std::string key;
  std::vector<std::string> keys;
  std::string file = "-";
  std::string pin = "none";
  std::size_t limit = 1000;
  unsigned replicas = 1;
  bool json = false;
  bool blocks = false;
  bool overwrite = false;
  bool force = false;
  bool all = false;
};

constexpr std::array<const char*, 3> kPinNames{"none", "soft", "hard"};

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

Result<File> open_file(const std::string& path, const char* mode, std::FILE* default_stream) {
  if (path == "-") return File(default_stream, [](std::FILE*) { return 0; });
  File file(std::fopen(path.c_str(), mode), [](std::FILE* opened) { return std::fclose(opened); });
  if (!file) return errno_error(fmt::format("open '{}'", printable(path)));
  return file;
}

Status show_stats(const Client& client, const ObjectFlags& flags) {
  TIFFIN_LET(stats, client.stats());
  if (flags.json) return fmt::print("{}\n", rag::json_of(stats).dump(2)), Status();
  for (const auto& [name, value] : stats) {
    const auto* number = std::get_if<std::uint64_t>(&value);
    std::string shown = number != nullptr ? std::to_string(*number) : std::get<std::string>(value);
    if (number != nullptr && name.ends_with("_bytes")) shown = format_size(*number);
    fmt::print("{:<26}{}\n", name, shown);
  }
  return {};
}

Status list(const Client& client, const ObjectFlags& flags) {
  const KeyKind kind = flags.blocks ? KeyKind::kBlock : KeyKind::kNamed;
  TIFFIN_LET(objects, client.with_kind(kind).list(flags.key, flags.limit + 1));
  const bool is_truncated = objects.size() > flags.limit;
  if (is_truncated) objects.pop_back();
  std::ranges::sort(objects, {}, &ObjectInfo::key);
  for (const ObjectInfo& object : objects) {
    fmt::print("{:>12}  {}  {}\n", object.size, kPinNames[static_cast<std::size_t>(object.pin)],
               display_key(kind, object.key));
  }
  if (is_truncated) fmt::print(stderr, "tiffin: there are more; raise --limit, or give a prefix\n");
  return {};
}

Status get(const Client& client, const ObjectFlags& flags) {
  TIFFIN_LET(view, client.view(flags.key));
  if (!view) return fail(Code::kUnavailable, "'{}' is not in the store", printable(flags.key));
  TIFFIN_LET(file, open_file(flags.file, "wb", stdout));
  const std::span<const std::byte> bytes = view->bytes();
  if (std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size() ||
      std::fflush(file.get()) != 0) {
    return errno_error(fmt::format("write '{}'", printable(flags.file)));
  }
  return {};
}

Status put(const Client& client, const ObjectFlags& flags) {
  TIFFIN_LET(file, open_file(flags.file, "rb", stdin));
  TIFFIN_LET(stats, client.stats());
  const auto capacity = std::get<std::uint64_t>(stats["memory_capacity_bytes"]);
  std::vector<std::string> chunks;
  std::vector<Source> value;
  // Stop one chunk past the capacity. The node refuses such a value, and the input may be endless.
  for (std::uint64_t total = 0; std::feof(file.get()) == 0 && total <= capacity;) {
    std::string& chunk = chunks.emplace_back(kMiB, '\0');
    chunk.resize(std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()) != 0) {
      return errno_error(fmt::format("read '{}'", printable(flags.file)));
    }
    total += chunk.size();
    value.push_back(source_of(chunk));
  }
  const auto pin = static_cast<Pin>(std::ranges::find(kPinNames, flags.pin) - kPinNames.begin());
  const PutItem item{flags.key, value};
  TIFFIN_LET(results, client.put_many(
                          {&item, 1},
                          {.pin = pin, .overwrite = flags.overwrite, .replicas = flags.replicas}));
  TIFFIN_LET(stored, results[0]);
  if (stored) return {};
  return fail(Code::kUnavailable, "'{}' has a value already; pass --overwrite to replace it",
              printable(flags.key));
}

Status remove(const Client& client, const ObjectFlags& flags) {
  if (flags.all != flags.keys.empty()) return invalid("give either keys or --all");
  if (flags.all) {
    TIFFIN_LET(count, client.invalidate());
    fmt::print("removed {} objects\n", count);
    return {};
  }
  const std::vector<std::string_view> keys(flags.keys.begin(), flags.keys.end());
  TIFFIN_LET(results, client.remove_many(keys, flags.force));
  std::size_t failures = 0;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (results[i].ok() && *results[i]) continue;
    ++failures;
    fmt::print(stderr, "tiffin: {}\n",
               results[i].ok() ? fmt::format("'{}' is not in the store", printable(keys[i]))
                               : results[i].error().message);
  }
  if (failures == 0) return {};
  return fail(Code::kUnavailable, "{} of {} keys were not removed", failures, keys.size());
}

Status flush(const Client& client, const ObjectFlags& /*flags*/) { return client.flush(); }

using Action = Status (*)(const Client&, const ObjectFlags&);

Status connect_and_run(const ObjectFlags& flags, Action action) {
  TIFFIN_LET(connected, flags.node.connect());
  TIFFIN_LET(client, connected.in_namespace(flags.namespace_name));
  return action(client, flags);
}

}  // namespace

void add_object_commands(CLI::App& app, Status& status) {
  auto flags = std::make_shared<ObjectFlags>();
  const auto add = [&](const char* name, const char* help, Action action) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    flags->node.add_to(command);
    if (action != show_stats && action != flush)
      command.add_option("--namespace", flags->namespace_name,
                         "Namespace (default: the unnamed one)");
    command.callback([flags, action, &status] { status = connect_and_run(*flags, action); });
    return command;
  };

  add("stats", "Show the node's counters", show_stats)
      .add_flag("--json", flags->json, "Print JSON");

  add("flush", "Write all stored data to the node's disks", flush);

  CLI::App& ls = add("ls", "List objects: bytes, pin and key", list);
  ls.add_option("prefix", flags->key, "Only keys that start with this prefix");
  ls.add_flag("--blocks", flags->blocks, "List KV blocks instead of named objects");
  ls.add_option("--limit", flags->limit, "List at most this many objects")
      ->check(CLI::Range(std::size_t{1}, std::size_t{1} << 30U))
      ->capture_default_str();

  CLI::App& get_command = add("get", "Write a value to a file or to standard output", get);
  get_command.add_option("key", flags->key)->required();
  get_command.add_option("file", flags->file, "Default: standard output");

  CLI::App& put_command = add("put", "Store a file, or standard input", put);
  put_command.add_option("key", flags->key)->required();
  put_command.add_option("file", flags->file, "Default: standard input");
  put_command.add_option("--pin", flags->pin)
      ->check(CLI::IsMember(std::vector<std::string>(kPinNames.begin(), kPinNames.end())));
  put_command.add_flag("--overwrite", flags->overwrite, "Replace the key's value");
  put_command.add_option("--replicas", flags->replicas, "Number of copies in a cluster")
      ->capture_default_str();

  CLI::App& rm = add("rm", "Remove objects", remove);
  rm.add_option("keys", flags->keys);
  rm.add_flag("--force", flags->force, "Remove leased objects too");
  rm.add_flag("--all", flags->all,
              "Remove everything in the namespace, including KV blocks and pinned objects");
}

}  // namespace tiffin::cli
