#include "protocol/s3/aws_config.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <sstream>

#include "util/errors.h"
#include "util/paths.h"
#include "util/sizes.h"

namespace tiffin::s3 {
namespace {

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r")));
  return text.substr(0, text.find_last_not_of(" \t\r") + 1);
}

// Returns the name in a line such as `[profile "team a"]`.
std::string_view profile_name(std::string_view line) {
  std::string_view name = trimmed(line.substr(1, line.find(']') - 1));
  if (name.starts_with("profile ")) name = trimmed(name.substr(8));
  const bool is_quoted = name.size() > 1 && name.starts_with('"') && name.ends_with('"');
  return is_quoted ? name.substr(1, name.size() - 2) : name;
}

// Returns whether the file has the profile. INI libraries reject the format's nested settings,
// which are the lines that are indented further than the setting above them.
bool add_settings(std::string_view text, std::string_view name, AwsConfig::Profile& profile) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::istringstream lines{std::string(text)};
  bool is_found = false;
  bool is_selected = false;
  std::size_t setting_indent = SIZE_MAX;
  for (std::string whole; std::getline(lines, whole);) {
    const std::string_view line = trimmed(whole);
    const std::size_t indent = whole.find_first_not_of(" \t");
    if (line.empty() || line[0] == '#' || line[0] == ';' || indent > setting_indent) continue;
    if (line[0] == '[') {
      is_selected = profile_name(line) == name;
      is_found = is_found || is_selected;
      setting_indent = SIZE_MAX;
      continue;
    }
    setting_indent = indent;
    const std::size_t split = line.find_first_of("=:");
    if (!is_selected || split == std::string_view::npos) continue;
    std::string key(trimmed(line.substr(0, split)));
    std::ranges::transform(key, key.begin(), [](unsigned char c) { return std::tolower(c); });
    profile[key] = trimmed(line.substr(split + 1));
  }
  return is_found;
}

std::string first_set(const std::string& first, const std::string& second) {
  return first.empty() ? second : first;
}

// A user without a home folder has no such file.
std::string file_in_home(const std::string& path) {
  const Result<std::string> expanded = expand_home(path);
  return expanded.ok() ? *expanded : std::string();
}

}  // namespace

Result<std::string> read_small_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMiB + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.eof() || file.bad())
    return invalid("cannot read '{}'; check that it is a readable file of up to 1 MiB",
                   printable(path));
  text.resize(static_cast<std::size_t>(file.gcount()));
  return text;
}

Result<AwsConfig> AwsConfig::from_environment(bool allow_plaintext) {
  AwsConfig config;
  config.allow_plaintext_ = allow_plaintext;
  for (char** entry = ::environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t split = text.find('=');
    if (text.starts_with("AWS_") && split != std::string_view::npos)
      config.variables_.emplace(text.substr(0, split), text.substr(split + 1));
  }
  // A secret that was made with `echo` ends in a newline.
  for (auto& [name, value] : config.variables_) value.erase(value.find_last_not_of(" \t\r\n") + 1);
  config.config_file_ =
      file_in_home(first_set(config.variable({"AWS_CONFIG_FILE"}), "~/.aws/config"));
  config.credentials_file_ = file_in_home(
      first_set(config.variable({"AWS_SHARED_CREDENTIALS_FILE"}), "~/.aws/credentials"));
  TIFFIN_LET(profile, config.read_profile());
  config.region_ = first_set(config.variable({"AWS_REGION", "AWS_DEFAULT_REGION"}),
                             first_set(profile["region"], "us-east-1"));
  config.profile_endpoint_ = profile["endpoint_url"];
  config.ca_file_ =
      file_in_home(first_set(config.variable({"AWS_CA_BUNDLE"}), profile["ca_bundle"]));
  if (!is_region(config.region_))
    return invalid("'{}' is not a region; set AWS_REGION to one such as us-east-1",
                   printable(config.region_));
  // Ignoring that section would send the requests to AWS instead.
  if (profile.contains("services") && config.endpoint_of("S3").empty())
    return invalid("a profile's `services` section is not supported; set AWS_ENDPOINT_URL");
  for (const std::string_view service : {"S3", "STS"}) {
    const std::string url = config.endpoint_of(service);
    if (!url.empty() && (http::url_host(url).empty() || url.find_first_of("?#") != url.npos))
      return invalid("the {} endpoint is malformed; give it as https://HOST:PORT", service);
  }
  return config;
}

std::string AwsConfig::variable(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    const auto found = variables_.find(name);
    if (found != variables_.end() && !found->second.empty()) return found->second;
  }
  return {};
}

Result<AwsConfig::Profile> AwsConfig::read_profile() const {
  const std::string name = first_set(variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}), "default");
  Profile profile;
  bool is_found = name == "default";
  for (const std::string& path : {config_file_, credentials_file_}) {
    if (::access(path.c_str(), F_OK) != 0) continue;
    TIFFIN_LET(text, read_small_file(path));
    is_found = add_settings(text, name, profile) || is_found;
  }
  if (is_found) return profile;
  return invalid("neither '{}' nor '{}' has the profile '{}'; check AWS_PROFILE",
                 printable(config_file_), printable(credentials_file_), printable(name));
}

std::string AwsConfig::endpoint_of(std::string_view service) const {
  std::string url =
      first_set(variable({fmt::format("AWS_ENDPOINT_URL_{}", service), "AWS_ENDPOINT_URL"}),
                profile_endpoint_);
  return url.erase(url.find_last_not_of('/') + 1);
}

http::ClientRequest AwsConfig::request_to(std::string url) const {
  const bool is_encrypted = url.starts_with("https://");
  // Each of HTTP/2's parallel requests would share one connection's bandwidth.
  return {.url = std::move(url),
          .tls = {.ca_file = ca_file_},
          .loopback_only = !is_encrypted && !allow_plaintext_,
          .force_http1 = true,
          .use_proxy = is_encrypted};
}

bool is_region(std::string_view text) {
  return !text.empty() && text.size() <= 64 && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_';
  });
}

std::string aws_host(std::string_view service, std::string_view region) {
  return fmt::format("{}.{}.amazonaws.com{}", service, region,
                     region.starts_with("cn-") ? ".cn" : "");
}

}  // namespace tiffin::s3
