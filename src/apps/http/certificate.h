// The server's TLS certificate. It is reloaded from its files, so a renewal needs no restart.
#pragma once

#include <gnutls/gnutls.h>

#include <memory>
#include <string>

#include "tiffin/result.h"

namespace tiffin::http {

// Not thread-safe.
class Certificate {
 public:
  // A TLS session must keep a reference to its credentials until it ends.
  using Credentials = std::shared_ptr<gnutls_certificate_credentials_st>;

  static Result<std::unique_ptr<Certificate>> load(std::string chain_file, std::string key_file);

  // Rereads the files. If they are not a valid pair, as in the middle of a renewal, returns the
  // last valid credentials and logs the reason once.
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
  std::string failure_;  // The error of the last reload, if any.
};

}  // namespace tiffin::http
