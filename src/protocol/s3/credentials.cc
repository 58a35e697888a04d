#include "protocol/s3/credentials.h"

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <pugixml.hpp>

#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::s3 {
namespace {

using std::chrono::seconds;

// A credential goes into a header, so it must be one word.
bool is_word(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char c) { return c > ' ' && c < 0x7f; });
}

Result<Credentials> checked(Credentials credentials, std::string_view source, Code code) {
  if (!credentials.access_key.empty() && !credentials.secret_key.empty() &&
      is_word(credentials.access_key + credentials.secret_key + credentials.session_token)) {
    return credentials;
  }
  return fail(code, "the AWS credentials from {} are incomplete or malformed; correct them",
              source);
}

// `field` returns the text of a named field of a service's reply.
Result<Credentials> from_reply(const std::function<std::string(const char*)>& field,
                               std::string_view source) {
  Credentials credentials{field("AccessKeyId"), field("SecretAccessKey"),
                          field("Token") + field("SessionToken")};
  std::tm time{};
  constexpr int kLastYear = 2200;  // The clock cannot represent much later times.
  if (::strptime(field("Expiration").c_str(), "%Y-%m-%dT%H:%M:%S", &time) != nullptr &&
      time.tm_year >= 70 && time.tm_year + 1900 < kLastYear) {
    credentials.expiry = std::chrono::system_clock::from_time_t(::timegm(&time));
  }
  return checked(std::move(credentials), source, Code::kUnavailable);
}

Result<Credentials> from_json(const std::string& body, std::string_view source) {
  const auto reply = nlohmann::json::parse(body, nullptr, false);
  return from_reply(
      [&](const char* name) {
        const auto found = reply.find(name);
        return found != reply.end() && found->is_string() ? found->get<std::string>() : "";
      },
      source);
}

Result<std::string> fetch(http::ClientRequest request, std::string_view source, seconds timeout) {
  request.timeout = timeout;
  request.max_response_bytes = 64 * kKiB;
  http::Client client;
  client.run(request);
  if (!client.error() && client.status() == 200) return client.take_body();
  return fail(Code::kUnavailable,
              "{} gave no AWS credentials ({}); check it, or set AWS_ACCESS_KEY_ID and "
              "AWS_SECRET_ACCESS_KEY",
              source,
              client.error() ? client.error()->reason : fmt::format("HTTP {}", client.status()));
}

Result<std::string> read_token(const std::string& path) {
  TIFFIN_LET(token, read_small_file(path));
  return token.erase(token.find_last_not_of(" \t\r\n") + 1);
}

Result<Credentials> from_web_identity(const AwsConfig& config, const std::string& token_file) {
  const std::string role = config.variable({"AWS_ROLE_ARN"});
  if (role.empty()) return invalid("AWS_WEB_IDENTITY_TOKEN_FILE is set; set AWS_ROLE_ARN too");
  TIFFIN_LET(token, read_token(token_file));
  const std::string session = config.variable({"AWS_ROLE_SESSION_NAME"});
  const std::string form = fmt::format(
      "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn={}&RoleSessionName={}"
      "&WebIdentityToken={}",
      http::url_encode(role), http::url_encode(session.empty() ? "tiffin" : session),
      http::url_encode(token));
  const std::string endpoint = config.endpoint_of("STS");
  http::ClientRequest request = config.request_to(
      (endpoint.empty() ? "https://" + aws_host("sts", config.region()) : endpoint) + "/");
  request.body = form;
  TIFFIN_LET(body, fetch(request, "STS", seconds(5)));
  pugi::xml_document reply;
  reply.load_buffer(body.data(), body.size());
  const pugi::xml_node found =
      reply.document_element().child("AssumeRoleWithWebIdentityResult").child("Credentials");
  return from_reply([&](const char* name) { return found.child_value(name); }, "STS");
}

Result<Credentials> from_container(const AwsConfig& config, const std::string& url) {
  constexpr std::string_view kSource = "the container's endpoint";
  const std::string token_file = config.variable({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"});
  TIFFIN_LET(token, token_file.empty() ? config.variable({"AWS_CONTAINER_AUTHORIZATION_TOKEN"})
                                       : read_token(token_file));
  if (token.find_first_of("\r\n") != std::string::npos)
    return invalid("the container's authorization token has several lines; give it as one");
  http::ClientRequest request{.url = url};
  if (!token.empty()) request.headers = {"Authorization: " + token};
  TIFFIN_LET(body, fetch(request, kSource, seconds(2)));
  return from_json(body, kSource);
}

// Uses version 2 of the service, which needs a token.
Result<Credentials> from_instance(const AwsConfig& config) {
  constexpr std::string_view kSource = "the instance's metadata service";
  const std::string endpoint = config.variable({"AWS_EC2_METADATA_SERVICE_ENDPOINT"});
  const std::string base =
      http::normalize_url(endpoint.empty() ? "169.254.169.254" : endpoint) + "/latest/";
  TIFFIN_LET(token, fetch({.url = base + "api/token",
                           .body = "",
                           .headers = {"X-aws-ec2-metadata-token-ttl-seconds: 60"},
                           .method = "PUT"},
                          kSource, seconds(1)));
  if (!is_word(token)) return checked({}, kSource, Code::kUnavailable);
  http::ClientRequest request{.url = base + "meta-data/iam/security-credentials/",
                              .headers = {"X-aws-ec2-metadata-token: " + token}};
  TIFFIN_LET(roles, fetch(request, kSource, seconds(1)));
  request.url += roles.substr(0, roles.find_first_of("\r\n"));
  TIFFIN_LET(body, fetch(request, kSource, seconds(1)));
  return from_json(body, kSource);
}

}  // namespace

Result<Credentials> find_credentials(const AwsConfig& config) {
  if (!config.variable({"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}).empty()) {
    return checked(
        {config.variable({"AWS_ACCESS_KEY_ID"}), config.variable({"AWS_SECRET_ACCESS_KEY"}),
         config.variable({"AWS_SESSION_TOKEN"})},
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", Code::kInvalidArgument);
  }
  if (const std::string file = config.variable({"AWS_WEB_IDENTITY_TOKEN_FILE"}); !file.empty())
    return from_web_identity(config, file);

  TIFFIN_LET(profile, config.read_profile());
  // Passing over these would make the node act under another identity than the user has chosen.
  for (const char* const setting :
       {"role_arn", "sso_session", "sso_start_url", "credential_process"}) {
    if (!profile.contains(setting)) continue;
    return invalid(
        "the AWS profile uses `{}`, which is not supported; put keys in the credentials file, or "
        "use the role of the instance or the pod",
        setting);
  }
  if (profile.contains("aws_access_key_id")) {
    return checked({profile["aws_access_key_id"], profile["aws_secret_access_key"],
                    profile["aws_session_token"]},
                   "the profile", Code::kInvalidArgument);
  }

  if (const std::string path = config.variable({"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"});
      path.starts_with('/')) {
    return from_container(config, "http://169.254.170.2" + path);
  }
  if (const std::string url = config.variable({"AWS_CONTAINER_CREDENTIALS_FULL_URI"}); !url.empty())
    return from_container(config, url);
  if (::strcasecmp(config.variable({"AWS_EC2_METADATA_DISABLED"}).c_str(), "true") != 0)
    return from_instance(config);
  return invalid("there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
}

}  // namespace tiffin::s3
