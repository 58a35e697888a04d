#include "apps/http/certificate.h"

#include <openssl/pem.h>

#include <fstream>

#include "util/errors.h"
#include "util/log.h"
#include "util/sizes.h"

namespace tiffin::http {
namespace {

constexpr std::size_t kMaxPemBytes = 256 * kKiB;

Result<std::string> read_pem(const std::string& path) {
  std::ifstream file(path);
  std::string text(kMaxPemBytes, '\0');
  if (file.read(text.data(), std::ssize(text)).gcount() == 0 || !file.eof()) {
    return invalid("cannot read '{}'; give a PEM file of under {}", printable(path),
                   format_size(kMaxPemBytes));
  }
  return text.substr(0, static_cast<std::size_t>(file.gcount()));
}

// GnuTLS checks that the key matches the certificate only for some key types, and not for Ed25519.
bool key_matches(const std::string& key, const std::string& chain) {
  const auto reader = [](const std::string& text) {
    return std::unique_ptr<BIO, int (*)(BIO*)>(
        ::BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), ::BIO_free);
  };
  std::string no_password;
  const std::unique_ptr<X509, void (*)(X509*)> leaf(
      ::PEM_read_bio_X509(reader(chain).get(), nullptr, nullptr, no_password.data()), ::X509_free);
  const std::unique_ptr<EVP_PKEY, void (*)(EVP_PKEY*)> parsed(
      ::PEM_read_bio_PrivateKey(reader(key).get(), nullptr, nullptr, no_password.data()),
      ::EVP_PKEY_free);
  return leaf && parsed && ::X509_check_private_key(leaf.get(), parsed.get()) == 1;
}

gnutls_datum_t to_datum(std::string& text) {
  return {reinterpret_cast<unsigned char*>(text.data()), static_cast<unsigned>(text.size())};
}

}  // namespace

Result<std::unique_ptr<Certificate>> Certificate::load(std::string chain_file,
                                                       std::string key_file) {
  auto certificate = std::make_unique<Certificate>();
  certificate->chain_file_ = std::move(chain_file);
  certificate->key_file_ = std::move(key_file);
  TIFFIN_TRY(certificate->reload());
  return certificate;
}

Certificate::Credentials Certificate::current() {
  const Status reloaded = reload();
  const std::string failure = reloaded.ok() ? "" : reloaded.error().message;
  if (!failure.empty() && failure != failure_) {
    log_warning("HTTPS keeps its previous certificate: {}", failure);
  }
  failure_ = failure;
  return credentials_;
}

Status Certificate::reload() {
  TIFFIN_LET(chain, read_pem(chain_file_));
  TIFFIN_LET(key, read_pem(key_file_));
  if (chain == chain_ && key == key_) return {};
  gnutls_certificate_credentials_t allocated = nullptr;
  int code = ::gnutls_certificate_allocate_credentials(&allocated);
  Credentials credentials;
  if (code >= 0) {
    credentials.reset(allocated, ::gnutls_certificate_free_credentials);
    const gnutls_datum_t chain_datum = to_datum(chain);
    const gnutls_datum_t key_datum = to_datum(key);
    code = ::gnutls_certificate_set_x509_key_mem(allocated, &chain_datum, &key_datum,
                                                 GNUTLS_X509_FMT_PEM);
  }
  if (code >= 0 && !key_matches(key, chain)) code = GNUTLS_E_CERTIFICATE_KEY_MISMATCH;
  if (code < 0) {
    return invalid(
        "TLS cannot start with '{}' ({}); give a PEM certificate, and its own key with no password",
        printable(chain_file_), ::gnutls_strerror(code));
  }
  chain_ = std::move(chain);
  key_ = std::move(key);
  credentials_ = std::move(credentials);
  return {};
}

}  // namespace tiffin::http
