#pragma once

namespace tiffin::http {

// Whether a process of this process's user holds the other end of a TCP connection. False if that
// end is closed or not on this host, or if the kernel does not tell.
bool is_from_own_user(int socket);

}  // namespace tiffin::http
