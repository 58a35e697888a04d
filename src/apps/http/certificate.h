// The server's TLS certificate, which follows its files.
#pragma once

#include <gnutls/gnutls.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::http {

// For one thread at a time.
class Certificate {
 public:
  // A TLS session needs its own until it ends.
  using Credentials = std::shared_ptr<gnutls_certificate_credentials_st>;

  static Result<std::unique_ptr<Certificate>> load(std::string chain_file, std::string key_file);

  // Reads the files again. While they are not a valid pair, as in the middle of a renewal, it gives
  // the last one that was, and logs the reason once.
  Credentials current();

  const std::string& chain() const { return chain_; }
  const std::string& key() const { return key_; }

 private:
  Status reload();

  std::string chain_file_;
  std::string key_file_;
  std::string chain_;  // These two are the PEM texts of `credentials_`.
  std::string key_;
  Credentials credentials_;
  std::string failure_;  // Of the last reload.
};

}  // namespace tiffin::http
