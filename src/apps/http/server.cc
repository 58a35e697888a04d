#include "apps/http/server.h"

#include <fcntl.h>
#include <microhttpd.h>

#include "apps/http/transaction.h"
#include "protocol/transport/endpoint.h"
#include "util/sizes.h"

namespace tiffin::http {
namespace {

constexpr int kMaxConnections = 128;
constexpr std::intptr_t kMaxHeaderBytes = 64 * kKiB;
constexpr std::chrono::seconds kStopTimeout{1};

}  // namespace

struct Server::Callbacks {
  // Called once for the headers, once for each chunk of the body, and once at its end.
  static MHD_Result advance(void* self, MHD_Connection* connection, const char* path,
                            const char* method, const char* /*version*/, const char* bytes,
                            std::size_t* count, void** state) try {
    Server& server = *static_cast<Server*>(self);
    auto* transaction = static_cast<Transaction*>(*state);
    bool keep_open = false;
    if (transaction == nullptr) {
      *state = transaction = new Transaction(connection, server.stopping_.get_token());
      {
        const std::lock_guard lock(server.mutex_);
        ++server.open_requests_;
      }
      keep_open = transaction->begin(method, path, server.access_, server.routes_);
    } else if (*count > 0) {
      keep_open = transaction->receive({bytes, std::exchange(*count, 0)});
    } else {
      keep_open = transaction->respond();
    }
    return keep_open ? MHD_YES : MHD_NO;
  } catch (const std::bad_alloc&) {
    return MHD_NO;
  }

  static void end(void* self, MHD_Connection* /*connection*/, void** state,
                  MHD_RequestTerminationCode /*reason*/) {
    if (*state == nullptr) return;
    delete static_cast<Transaction*>(std::exchange(*state, nullptr));
    Server& server = *static_cast<Server*>(self);
    const std::lock_guard lock(server.mutex_);
    --server.open_requests_;
    server.request_ended_.notify_all();
  }

  // libmicrohttpd reads its certificate only at startup. To support renewal, each session is given
  // the current credentials before its handshake, and keeps them until it is closed.
  static void on_connection(void* self, MHD_Connection* connection, void** state,
                            MHD_ConnectionNotificationCode event) try {
    Server& server = *static_cast<Server*>(self);
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
      delete static_cast<Certificate::Credentials*>(std::exchange(*state, nullptr));
    } else if (server.certificate_) {
      auto* const credentials = new Certificate::Credentials(server.certificate_->current());
      *state = credentials;
      const auto* const info =
          ::MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION);
      ::gnutls_credentials_set(static_cast<gnutls_session_t>(info->tls_session),
                               GNUTLS_CRD_CERTIFICATE, credentials->get());
    }
  } catch (const std::bad_alloc&) {
    return;  // The session keeps the certificate that the server started with.
  }
};

Result<std::unique_ptr<Server>> Server::bind(const ServerOptions& options) {
  if (options.cert_file.empty() != options.key_file.empty()) {
    return invalid("give --http-cert and --http-key together");
  }
  TIFFIN_LET(endpoint, transport::Endpoint::parse(options.listen));
  TIFFIN_LET(addresses, transport::resolve(endpoint));
  const bool is_local = addresses[0].is_loopback();
  const bool has_tls = !options.cert_file.empty();
  if (!is_local && !has_tls && !options.allows_plaintext) {
    return invalid(
        "the token and the documents would reach {} in clear; give --http-cert and --http-key, "
        "or --http-plaintext",
        endpoint.text());
  }
  auto server = std::make_unique<Server>();
  if (has_tls) {
    TIFFIN_LET(certificate, Certificate::load(options.cert_file, options.key_file));
    server->certificate_ = std::move(certificate);
  }
  TIFFIN_LET(socket, transport::bind_to(addresses[0], endpoint));
  endpoint.port = transport::address_of(socket).port();
  server->socket_ = std::move(socket);
  server->url_ = fmt::format("{}://{}", has_tls ? "https" : "http", endpoint.text());
  server->access_ = {options.token, endpoint.host, is_local, options.allows_own_user};
  return server;
}

Status Server::start(std::vector<Route> routes) {
  routes_ = std::move(routes);
  if (::listen(socket_.get(), kMaxConnections) != 0) return errno_error("listen on " + url_);
  // libmicrohttpd closes the descriptor that it is given, so give it a duplicate.
  const int listener = ::fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0);
  if (listener < 0) return errno_error("listen on " + url_);
  unsigned flags = MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC;
  std::vector<MHD_OptionItem> settings = {
      {MHD_OPTION_LISTEN_SOCKET, listener},
      {MHD_OPTION_CONNECTION_LIMIT, kMaxConnections},
      {MHD_OPTION_CONNECTION_MEMORY_LIMIT, kMaxHeaderBytes},
      {MHD_OPTION_CONNECTION_TIMEOUT, kIdleTimeout.count()},
  };
  if (certificate_) {
    flags |= MHD_USE_TLS;
    static char versions[] = "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1";
    settings.push_back(
        {MHD_OPTION_HTTPS_MEM_CERT, 0, const_cast<char*>(certificate_->chain().c_str())});
    settings.push_back(
        {MHD_OPTION_HTTPS_MEM_KEY, 0, const_cast<char*>(certificate_->key().c_str())});
    settings.push_back({MHD_OPTION_HTTPS_PRIORITIES, 0, versions});
  }
  settings.push_back({MHD_OPTION_END});
  daemon_ = ::MHD_start_daemon(flags, 0, nullptr, nullptr, Callbacks::advance, this,
                               MHD_OPTION_NOTIFY_COMPLETED, Callbacks::end, this,
                               MHD_OPTION_NOTIFY_CONNECTION, Callbacks::on_connection, this,
                               MHD_OPTION_ARRAY, settings.data(), MHD_OPTION_END);
  if (daemon_ != nullptr) return {};
  return errno_error("serve " + url_);
}

void Server::stop() {
  if (daemon_ == nullptr) return;
  stopping_.request_stop();
  {
    std::unique_lock lock(mutex_);
    request_ended_.wait_for(lock, kStopTimeout, [&] { return open_requests_ == 0; });
  }
  ::MHD_stop_daemon(std::exchange(daemon_, nullptr));
  socket_ = {};
}

}  // namespace tiffin::http
