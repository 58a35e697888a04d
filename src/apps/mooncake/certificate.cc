#include "apps/mooncake/certificate.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <array>
#include <memory>

#include "protocol/transport/secret.h"
#include "util/errors.h"

namespace tiffin::mooncake {
namespace {

template <class T, auto Free>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(Free), Free>>;

const unsigned char* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

// Anyone who connects sees the public key, so PBKDF2 makes guessing a weak token expensive.
Owned<EVP_PKEY, ::EVP_PKEY_free> key_from(const std::string& secret) {
  constexpr std::string_view kSalt = "tiffin-mooncake master";
  constexpr int kIterations = 100'000;
  std::array<unsigned char, 32> seed{};
  if (::PKCS5_PBKDF2_HMAC(secret.data(), static_cast<int>(secret.size()), unsigned_bytes(kSalt),
                          static_cast<int>(kSalt.size()), kIterations, ::EVP_sha256(),
                          static_cast<int>(seed.size()), seed.data()) != 1) {
    return nullptr;
  }
  return Owned<EVP_PKEY, ::EVP_PKEY_free>(
      ::EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size()));
}

// The certificate never expires, because it must stay valid for as long as the token is in use.
bool self_sign(X509* certificate, EVP_PKEY* key) {
  X509_NAME* const name = ::X509_get_subject_name(certificate);
  return ::X509_set_version(certificate, 2) == 1 &&
         ::ASN1_INTEGER_set(::X509_get_serialNumber(certificate), 1) == 1 &&
         ::ASN1_TIME_set_string(::X509_getm_notBefore(certificate), "700101000000Z") == 1 &&
         ::ASN1_TIME_set_string(::X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
         ::X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, unsigned_bytes("tiffin-mooncake"),
                                      -1, -1, 0) == 1 &&
         ::X509_set_issuer_name(certificate, name) == 1 &&
         ::X509_set_pubkey(certificate, key) == 1 && ::X509_sign(certificate, key, nullptr) > 0;
}

}  // namespace

Result<std::string> certificate_of(std::string_view token) {
  TIFFIN_LET(secret, transport::secret_of(token));
  const auto key = key_from(secret);
  const Owned<X509, ::X509_free> certificate(::X509_new());
  const Owned<BIO, ::BIO_free_all> pem(::BIO_new(::BIO_s_mem()));
  if (!key || !certificate || !pem || !self_sign(certificate.get(), key.get()) ||
      ::PEM_write_bio_X509(pem.get(), certificate.get()) != 1 ||
      ::PEM_write_bio_PrivateKey(pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) !=
          1) {
    return fail(Code::kUnavailable,
                "OpenSSL cannot make an Ed25519 certificate; check its configuration");
  }
  std::string text(::BIO_ctrl_pending(pem.get()), '\0');
  ::BIO_read(pem.get(), text.data(), static_cast<int>(text.size()));
  return text;
}

}  // namespace tiffin::mooncake
