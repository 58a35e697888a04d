#include "apps/cli/settings.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "apps/cli/suggest.h"
#include "apps/cli/toml.h"
#include "util/errors.h"
#include "util/paths.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

constexpr std::string_view kVariablePrefix = "TIFFIN_";

// Maps each long name, without its dashes, to the flag.
using Flags = std::map<std::string, CLI::Option*>;

Flags collect_flags(CLI::App& command) {
  Flags flags;
  for (CLI::Option* const flag : command.get_options()) {
    for (const std::string& name : flag->get_lnames()) flags[name] = flag;
  }
  for (CLI::App* const group :
       command.get_subcommands([](CLI::App* part) { return part->get_name().empty(); })) {
    flags.merge(collect_flags(*group));
  }
  return flags;
}

std::vector<std::string> flag_names(const Flags& flags) {
  std::vector<std::string> names;
  for (const auto& [name, flag] : flags) names.push_back(name);
  return names;
}

std::string as_flag_name(std::string name) {
  std::ranges::replace(name, '_', '-');
  return CLI::detail::to_lower(name);
}

std::string as_variable(std::string name) {
  for (char& character : name)
    character = character == '-' ? '_' : static_cast<char>(std::toupper(character));
  return std::string(kVariablePrefix) + name;
}

std::string hint(std::string_view prefix, const std::string& suggestion) {
  return suggestion.empty() ? "see --help" : fmt::format("did you mean {}{}?", prefix, suggestion);
}

// CLI11 appends the validators' descriptions to the type name, after a colon.
std::string flag_type(const CLI::Option& flag) {
  const std::string name = flag.get_type_name();
  return name.substr(0, name.find(':'));
}

bool is_repeated(const CLI::Option& flag) { return flag.get_items_expected_max() > 1; }
bool is_switch(const CLI::Option& flag) { return flag.get_items_expected_max() == 0; }
bool takes_pairs(const CLI::Option& flag) { return flag_type(flag).find('=') != std::string::npos; }

bool takes_path(const CLI::Option& flag) {
  const std::string type = flag_type(flag);
  return type == "PATH" || type == "FILE" || type == "DIR";
}

// Sets the flag, unless a source of higher precedence has already set it.
Status set_if_unset(CLI::Option& flag, const std::vector<std::string>& values) {
  if (flag.count() > 0 || values.empty()) return {};
  for (const std::string& value : values) {
    if (value.find('\0') != std::string::npos) return invalid("it has a NUL byte; remove it");
    if (flag_type(flag).ends_with("SIZE"))
      TIFFIN_TRY(parse_size(takes_pairs(flag) ? value.substr(value.rfind('=') + 1) : value));
  }
  try {
    flag.add_result(values)->run_callback();
    return {};
  } catch (const CLI::ConversionError&) {
    return invalid("'{}' is not valid; give {}", printable(values[0]),
                   is_switch(flag) ? "true or false" : "a whole number in the allowed range");
  } catch (const CLI::ParseError& error) {
    return invalid("{}", printable(error.what()));
  }
}

// Matches the variables that other parts of Tiffin read, and those that Kubernetes sets for a
// service named tiffin or tiffin-*.
bool is_unrelated_variable(const std::string& name) {
  const auto has = [words = '-' + name + '-'](std::string_view part) {
    return words.find(part) != std::string::npos;
  };
  return std::ranges::any_of(std::array{"-cuda-module-", "-cufile-", "-gpu-", "-ucx-library-",
                                        "-mooncake-", "-port-", "-service-host-"},
                             has);
}

// Other programs may set TIFFIN_ variables too, so only a likely typo is an error.
Status check_unknown_variable(const std::string& variable, const std::string& name,
                              const Flags& flags, std::vector<std::string>& warnings) {
  if (is_unrelated_variable(name)) return {};
  const std::string suggestion = suggest(name, flag_names(flags));
  const std::string text =
      fmt::format("{} is not a setting; {}", printable(variable),
                  hint("", suggestion.empty() ? suggestion : as_variable(suggestion)));
  if (!suggestion.empty() && is_typo(name, suggestion)) return invalid("{}", text);
  warnings.push_back("ignored: " + text);
  return {};
}

// Sets flags from TIFFIN_ variables, and returns the path in TIFFIN_CONFIG.
Result<std::string> read_environment(Flags flags, std::vector<std::string>& warnings) {
  flags["config"] = nullptr;
  std::string config;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string line = *entry;
    const std::size_t split = line.find('=');
    if (!line.starts_with(kVariablePrefix) || split >= line.size() - 1) continue;
    const std::string variable = line.substr(0, split);
    const std::string value = line.substr(split + 1);
    const std::string name = as_flag_name(variable.substr(kVariablePrefix.size()));
    if (!flags.contains(name) || variable != as_variable(name)) {
      TIFFIN_TRY(check_unknown_variable(variable, name, flags, warnings));
    } else if (CLI::Option* const flag = flags[name]) {
      std::vector values = is_repeated(*flag) ? CLI::detail::split(value, ',') : std::vector{value};
      if (is_repeated(*flag)) {
        for (std::string& item : values) CLI::detail::trim(item);
      }
      if (const Status given = set_if_unset(*flag, values); !given.ok())
        return invalid("{}: {}", variable, given.error().message);
    } else {
      config = value;
    }
  }
  return expand_home(config);
}

class ConfigFile {
 public:
  ConfigFile(std::string path, Flags flags) : path_(std::move(path)), flags_(std::move(flags)) {}

  Status read() {
    TIFFIN_LET(table, read_toml_file(path_, "config", R"(memory = "4GiB")"));
    std::map<std::string, std::string_view> spellings;
    for (const auto& [key, value] : table) {
      const std::string name = as_flag_name(std::string(key));
      const std::string where =
          fmt::format("{}:{}: '{}'", printable(path_), key.source().begin.line, printable(key));
      if (!flags_.contains(name)) {
        const std::string suggestion = suggest(name, flag_names(flags_));
        return invalid("{} is an unknown key; {}", where,
                       value.is_table() && (suggestion.empty() || !takes_pairs(*flags_[suggestion]))
                           ? "the file has no sections, so put its keys at the top"
                           : hint("", suggestion));
      }
      if (const auto [first, is_new] = spellings.emplace(name, key); !is_new)
        return invalid("{} is also given as '{}'; keep one", where, first->second);
      if (const Status given = apply(*flags_[name], value); !given.ok())
        return invalid("{}: {}", where, given.error().message);
    }
    return {};
  }

 private:
  Status apply(CLI::Option& flag, const toml::node& value) const {
    std::vector<std::string> values;
    if (const auto* const list = value.as_array(); list != nullptr && is_repeated(flag)) {
      for (const toml::node& item : *list) {
        TIFFIN_LET(text, value_text(flag, item));
        values.push_back(text);
      }
    } else if (const auto* const pairs = value.as_table(); pairs != nullptr && takes_pairs(flag)) {
      for (const auto& [name, item] : *pairs) {
        TIFFIN_TRY(check_pair(std::string(name), item, pairs->is_inline()));
        TIFFIN_LET(text, value_text(flag, item));
        values.push_back(fmt::format("{}={}", name.str(), text));
      }
    } else {
      TIFFIN_LET(text, value_text(flag, value));
      values.push_back(text);
    }
    return set_if_unset(flag, values);
  }

  Status check_pair(const std::string& name, const toml::node& item, bool is_inline) const {
    if (item.is_table())
      return invalid("'{}' is a table; put a name that has dots in quotes", printable(name));
    // TOML puts every key below a header into its table.
    if (is_inline || !flags_.contains(as_flag_name(name))) return {};
    return invalid(
        "'{}' on line {} falls under this header; move it above, or if it is a name, write the "
        "table in braces",
        name, item.source().begin.line);
  }

  Result<std::string> value_text(const CLI::Option& flag, const toml::node& value) const {
    const std::string type = flag_type(flag);
    if (const auto* const text = value.as_string()) {
      return takes_path(flag) ? resolve_path(**text) : **text;
    }
    if (is_switch(flag)) {
      if (const auto* const boolean = value.as_boolean()) return fmt::format("{}", **boolean);
      return invalid("give true or false");
    }
    if (const auto* const number = value.as_integer()) {
      // Both 660 and 0o660 mean the mode that chmod calls 660.
      const bool octal = type == "OCTAL" && number->flags() != toml::value_flags::none;
      return octal ? fmt::format("{:o}", **number) : fmt::format("{}", **number);
    }
    if (const auto* const number = value.as_floating_point()) return fmt::format("{}", **number);
    return invalid("give one number, or text in quotes{}",
                   is_repeated(flag) ? ", or an array of those" : "");
  }

  Result<std::string> resolve_path(const std::string& given) const {
    if (given.starts_with('~')) return expand_home(given);
    // A leading @ names an abstract socket. A config that comes from a pipe has no folder.
    std::error_code ignored;
    if (given.empty() || given.starts_with('@') || path_ == "/dev/stdin" ||
        !std::filesystem::is_regular_file(path_, ignored)) {
      return given;
    }
    return (std::filesystem::path(path_).parent_path() / given).string();
  }

  std::string path_;
  Flags flags_;
};

Status read_settings(CLI::App& command, SettingSources& sources) {
  Flags flags = collect_flags(command);
  std::erase_if(flags, [](const auto& flag) { return !flag.second->get_configurable(); });
  const bool ignores_environment = command.get_option("--ignore-environment")->as<bool>();
  TIFFIN_LET(config,
             ignores_environment ? std::string() : read_environment(flags, sources.warnings));
  if (const auto given = command.get_option("--config")->as<std::string>(); !given.empty())
    config = given;
  sources.config_path = config;
  return config.empty() ? Status() : ConfigFile(config, flags).read();
}

}  // namespace

std::shared_ptr<const SettingSources> add_settings(CLI::App& command) {
  auto sources = std::make_shared<SettingSources>();
  // CLI11 runs callbacks in the order in which their flags were added, after it has split the
  // command line and before it checks dependencies between flags. This callback thus runs first.
  const auto read = [&command, sources](const CLI::results_t& /*path*/) {
    if (!command.parsed() || command.get_help_ptr()->count() > 0) return true;
    if (const Status status = read_settings(command, *sources); !status.ok())
      throw SettingError(status.error());
    return true;
  };
  command.add_option("--config", read, "A TOML file with any of the flags below as its keys")
      ->type_name("FILE")
      ->force_callback()
      ->configurable(false);
  command.add_flag("--ignore-environment")
      ->description("Ignore TIFFIN_* environment variables")
      ->configurable(false);
  command.footer(
      "Each --some-flag may also be given as TIFFIN_SOME_FLAG, or as some-flag in the config.\n"
      "A flag overrides the variable, and the variable overrides the config.");
  return sources;
}

Settings given_settings(CLI::App& command) {
  Settings settings;
  for (const auto& [name, flag] : collect_flags(command)) {
    if (flag->get_configurable() && flag->count() > 0) settings[name] = flag->results();
  }
  return settings;
}

void expand_home_in_paths(CLI::App& app) {
  const auto expand = [](std::string& path) {
    const Result<std::string> expanded = expand_home(path);
    if (!expanded.ok()) throw SettingError(expanded.error());
    path = *expanded;
    return std::string();
  };
  for (CLI::Option* const flag : app.get_options()) {
    if (takes_path(*flag)) flag->transform(CLI::Validator(expand, ""));
  }
  for (CLI::App* const part : app.get_subcommands([](CLI::App*) { return true; }))
    expand_home_in_paths(*part);
}

Status check_for_typos(CLI::App& app) {
  const bool has_command = !app.get_subcommands().empty();
  CLI::App& command = has_command ? *app.get_subcommands()[0] : app;
  for (const std::string& word : command.remaining()) {
    if (word == "--") break;
    if (word.starts_with("--")) {
      const std::string flag = word.substr(0, word.find('='));
      const std::string suggestion =
          suggest(as_flag_name(flag.substr(2)), flag_names(collect_flags(command)));
      return invalid("{} is an unknown flag; {}", printable(flag), hint("--", suggestion));
    }
    if (has_command) continue;
    std::vector<std::string> names;
    for (const CLI::App* const item : app.get_subcommands([](CLI::App*) { return true; }))
      names.push_back(item->get_name());
    return invalid("'{}' is an unknown command; {}", printable(word),
                   hint("", suggest(word, names)));
  }
  return {};
}

}  // namespace tiffin::cli
