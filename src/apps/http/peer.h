// Identifies the user at the other end of a local TCP connection.
#pragma once

namespace tiffin::http {

// Whether the peer's socket belongs to this process's user. False if that socket is closed or on
// another host, or if the kernel query fails.
bool is_from_own_user(int socket);

}  // namespace tiffin::http
