#include "apps/http/peer.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <unistd.h>

#include <cstring>

#include "protocol/transport/endpoint.h"
#include "util/fd.h"

namespace tiffin::http {
namespace {

// The kernel reports this uid for every user that a user namespace does not map.
constexpr uid_t kUnmappedUser = 65534;

void copy_endpoint(const transport::IpAddress& from, __be32* address, __be16& port) {
  port = htons(from.port());
  if (from.storage.ss_family == AF_INET) {
    *address = reinterpret_cast<const sockaddr_in*>(from.get())->sin_addr.s_addr;
  } else {
    std::memcpy(address, &reinterpret_cast<const sockaddr_in6*>(from.get())->sin6_addr,
                sizeof(in6_addr));
  }
}

}  // namespace

// sock_diag(7) finds a socket by its two addresses.
bool is_from_own_user(int socket) {
  transport::IpAddress own;
  transport::IpAddress peer;
  if (::getsockname(socket, reinterpret_cast<sockaddr*>(&own.storage), &own.length) != 0 ||
      ::getpeername(socket, reinterpret_cast<sockaddr*>(&peer.storage), &peer.length) != 0) {
    return false;
  }
  struct {
    nlmsghdr header;
    inet_diag_req_v2 request;
  } query{};
  query.header.nlmsg_len = sizeof query;
  query.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  query.header.nlmsg_flags = NLM_F_REQUEST;
  query.request.sdiag_family = static_cast<__u8>(peer.storage.ss_family);
  query.request.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = query.request.id;
  copy_endpoint(peer, id.idiag_src, id.idiag_sport);
  copy_endpoint(own, id.idiag_dst, id.idiag_dport);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg found;
  } reply{};
  const Result<Fd> netlink = Fd::open("ask who owns a socket", [] {
    return ::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  });
  if (!netlink.ok() || ::send(netlink->get(), &query, sizeof query, 0) < 0 ||
      ::recv(netlink->get(), &reply, sizeof reply, MSG_DONTWAIT) != ssize_t{sizeof reply} ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return false;
  }
  // A closed socket has no inode and appears to be root's. Once the socket is gone, the kernel
  // returns any socket that listens on the same port, so the remote port is compared too.
  return reply.found.idiag_inode != 0 && reply.found.id.idiag_dport == id.idiag_dport &&
         reply.found.idiag_uid == ::geteuid() && reply.found.idiag_uid != kUnmappedUser;
}

}  // namespace tiffin::http
