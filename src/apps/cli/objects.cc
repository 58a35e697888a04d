// Implements `tiffin stats`, `flush`, `ls`, `get`, `put`, `rm` and `forget`, on a running node.
#include <openssl/crypto.h>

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
  std::string salt;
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

// The unnamed namespace holds no other, so that a forgotten flag cannot remove everything.
bool covers_nested(const Client& client) { return !client.namespace_name().empty(); }

void print_where_objects_are(const Client& client, const ObjectFlags& flags) {
  const Result<std::vector<NamespaceInfo>> namespaces = client.cluster_namespaces();
  if (!namespaces.ok() || namespaces->empty() || namespaces->front().objects == 0) return;
  fmt::print(
      stderr,
      "tiffin: nothing matches. The largest namespace is '{}'; select one with --namespace{}\n",
      printable(namespaces->front().name), flags.blocks ? "" : ", and KV with --blocks");
}

Status list(const Client& client, const ObjectFlags& flags) {
  const KeyKind kind = flags.blocks ? KeyKind::kBlock : KeyKind::kNamed;
  const Client scoped = client.with_kind(kind);
  TIFFIN_LET(objects, covers_nested(client) ? scoped.list_nested(flags.key, flags.limit + 1)
                                            : scoped.list(flags.key, flags.limit + 1));
  if (objects.empty()) print_where_objects_are(client, flags);
  const bool is_truncated = objects.size() > flags.limit;
  if (is_truncated) objects.pop_back();
  std::ranges::sort(objects, {},
                    [](const ObjectInfo& object) { return std::tie(object.space, object.key); });
  for (const ObjectInfo& object : objects) {
    const bool is_nested = object.space != client.namespace_name();
    fmt::print("{:>12}  {}  {}{}\n", object.size, kPinNames[static_cast<std::size_t>(object.pin)],
               display_key(kind, object.key), is_nested ? "  in " + printable(object.space) : "");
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

Result<std::string> parse_block_key(const std::string& digits) {
  std::string key(digits.size() / 2, '\0');
  if (::OPENSSL_hexstr2buf_ex(reinterpret_cast<unsigned char*>(key.data()), key.size(), nullptr,
                              digits.c_str(), '\0') == 1)
    return key;
  return invalid("'{}' is not a block's key; give it as `tiffin ls --blocks` prints it",
                 printable(digits));
}

Status remove(const Client& client, const ObjectFlags& flags) {
  if (flags.all != flags.keys.empty()) return invalid("give either keys or --all");
  if (flags.all) {
    if (flags.blocks) return invalid("--all removes named objects too; leave out --blocks");
    TIFFIN_LET(count, covers_nested(client) ? client.invalidate_nested() : client.invalidate());
    fmt::print("removed {} objects\n", count);
    return {};
  }
  std::vector<std::string> parsed;
  for (const std::string& given : flags.keys) {
    TIFFIN_LET(key, flags.blocks ? parse_block_key(given) : given);
    parsed.push_back(key);
  }
  const std::vector<std::string_view> keys(parsed.begin(), parsed.end());
  const KeyKind kind = flags.blocks ? KeyKind::kBlock : KeyKind::kNamed;
  TIFFIN_LET(results, client.with_kind(kind).remove_many(keys, flags.force));
  std::size_t failures = 0;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (results[i].ok() && *results[i]) continue;
    ++failures;
    fmt::print(stderr, "tiffin: {}\n",
               results[i].ok() ? fmt::format("'{}' is not in the store", printable(flags.keys[i]))
                               : results[i].error().message);
  }
  if (failures == 0) return {};
  return fail(Code::kUnavailable, "{} of {} keys were not removed", failures, keys.size());
}

Status forget(const Client& client, const ObjectFlags& flags) {
  TIFFIN_LET(count, client.forget(flags.salt));
  fmt::print("removed {} objects\n", count);
  TIFFIN_LET(nodes, client.nodes_with_offline());
  for (const NodeInfo& node : nodes) {
    if (node.health == "offline")
      fmt::print("{} is offline, and will remove its part before it serves again\n",
                 printable(node.address));
  }
  return {};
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
    if (action != show_stats && action != flush && action != forget)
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
  rm.add_flag("--blocks", flags->blocks, "The keys are those of KV blocks, in hexadecimal");
  rm.add_flag("--all", flags->all,
              "Remove everything within the namespace, including KV blocks and pinned objects");

  add("forget", "Remove all KV of a cache salt from every tier and node", forget)
      .add_option("--salt", flags->salt, "The cache_salt of the requests")
      ->required();
}

}  // namespace tiffin::cli
