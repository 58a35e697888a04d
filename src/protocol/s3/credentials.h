// Finds AWS credentials where AWS's tools do, in this order: the variables, a web identity token,
// the profile, the container's endpoint, and the instance's metadata service.
#pragma once

#include <chrono>
#include <string>

#include "protocol/s3/aws_config.h"

namespace tiffin::s3 {

struct Credentials {
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  std::chrono::system_clock::time_point expiry = std::chrono::system_clock::time_point::max();
};

// May block for a few seconds. Fails with kInvalidArgument if trying again cannot help.
Result<Credentials> find_credentials(const AwsConfig& config);

}  // namespace tiffin::s3
