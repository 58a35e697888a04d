// Reads the settings that AWS's tools share: the AWS_* variables, and a profile in ~/.aws.
#pragma once

#include <initializer_list>
#include <map>
#include <string>
#include <string_view>

#include "protocol/http/client.h"

namespace tiffin::s3 {

// Fails for a file of over 1 MiB.
Result<std::string> read_small_file(const std::string& path);

class AwsConfig {
 public:
  using Profile = std::map<std::string, std::string>;

  // Copies the variables, because the process may change them while other threads run.
  static Result<AwsConfig> from_environment(bool allow_plaintext);

  // Returns the value of the first of these variables that is set, or an empty string.
  std::string variable(std::initializer_list<std::string_view> names) const;
  // Reads the selected profile from both files anew. It is empty if the default one does not exist.
  Result<Profile> read_profile() const;

  const std::string& region() const { return region_; }
  // Returns the URL that replaces AWS's own for "S3" or "STS", or an empty string.
  std::string endpoint_of(std::string_view service) const;
  // Returns a request with the TLS, proxy and plaintext rules for an S3 or STS endpoint.
  http::ClientRequest request_to(std::string url) const;

 private:
  std::map<std::string, std::string, std::less<>> variables_;
  std::string config_file_;
  std::string credentials_file_;
  std::string region_;
  std::string profile_endpoint_;
  std::string ca_file_;
  bool allow_plaintext_ = false;
};

// Whether the text can be a region's name. That makes it safe in a host name and in a signature.
bool is_region(std::string_view text);
// Returns the host of one of AWS's own services, such as "s3".
std::string aws_host(std::string_view service, std::string_view region);

}  // namespace tiffin::s3
