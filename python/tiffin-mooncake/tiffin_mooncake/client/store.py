"""Sets up and closes a MooncakeDistributedStore, which inherits its data calls from C++."""

import atexit
import contextlib
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import tiffin
from tiffin_mooncake import _native
from tiffin_mooncake.client import allocator
from tiffin_mooncake.client.arguments import Arguments, size_argument
from tiffin_mooncake.client.settings import settings_for, unreachable_message
from tiffin_mooncake.membership_client import MembershipClient
from tiffin_mooncake.policy import CLUSTER_INFO_PATH
from tiffin_mooncake.security import Security

_INTERNAL_ERROR = -1
_INVALID_PARAMS = -600

_stores: "weakref.WeakSet[MooncakeDistributedStore]" = weakref.WeakSet()


class MooncakeDistributedStore(_native.Store):
    """Mooncake's client. A failed call returns a negative code, and prints the cause to stderr."""

    def __init__(self) -> None:
        super().__init__()
        self._hostname = ""
        self._is_dummy = False
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close).atexit = False
        _stores.add(self)

    def setup(self, *arguments: Any, **keywords: Any) -> int:
        """Joins the cluster. Takes Mooncake's arguments, or one dict of them."""
        config = [*arguments, *keywords.values()]
        if len(config) == 1 and isinstance(config[0], dict) and set(keywords) <= {"config"}:
            if config[0].get("ipc_socket_path"):
                _native.log_once("ipc_socket_path is not honoured: no such socket is needed")
            return self._start(lambda: Arguments.from_dict(config[0]))
        parsed = Arguments(*arguments, **keywords)
        return self._start(lambda: parsed)

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Joins the cluster of the `mooncake_client` at `server_address`, with no segment."""
        size_argument(mem_pool_size, "mem_pool_size")

        def arguments() -> Arguments:
            security = Security.of_cluster()
            try:
                cluster = MembershipClient.of_master(server_address, security).post(
                    CLUSTER_INFO_PATH, {}
                )
            except tiffin.Error as error:
                reason = unreachable_message("mooncake_client", server_address, security, error)
                raise tiffin.Unavailable(reason) from None
            master, tenant = cluster.get("master", ""), cluster.get("tenant", "")
            return Arguments(
                server_address, "", 0, local_buffer_size, "tcp", "", master, tenant_id=tenant
            )

        code = self._start(arguments)
        self._is_dummy = code == 0
        return code

    def get_hostname(self) -> str:
        """Returns the name of this client's segment, HOST:PORT."""
        return self._hostname

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        if self._is_dummy and not allocator.is_whole_allocation(buffer_ptr, size):
            _native.log("after setup_dummy, register whole MooncakeHostMemAllocator allocations")
            return _INTERNAL_ERROR
        return super().register_buffer(buffer_ptr, size)

    def close(self) -> int:
        """Leaves the cluster. Returns 0, or -1 if a hard-pinned value was lost.

        Hard-pinned values move to this client's disk or to other segments. Other values that are
        only in this client's memory are lost.
        """
        lost_nothing = self._close()
        self._resources.close()
        self._is_dummy = False
        return 0 if lost_nothing else _INTERNAL_ERROR

    def _start(self, arguments: Callable[[], Arguments]) -> int:
        self.close()
        try:
            settings, disk = settings_for(arguments(), self._resources)
            member = self._open(asdict(settings))
            if disk:
                disk.save_metadata(member)
        except tiffin.Error as error:
            _native.log(f"setup failed: {error}")
            self.close()
            return _INVALID_PARAMS if isinstance(error, tiffin.InvalidArgument) else _INTERNAL_ERROR
        self._hostname = settings.label
        return 0


# Otherwise the cluster's writes would wait until this client is removed from the membership.
@atexit.register
def _close_all() -> None:
    for store in list(_stores):
        store.close()
