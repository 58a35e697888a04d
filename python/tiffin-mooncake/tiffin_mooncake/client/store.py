"""The life of a MooncakeDistributedStore. It inherits its data calls from C++."""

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
from tiffin_mooncake.client.settings import no_answer, settings_for
from tiffin_mooncake.policy import POOL_PATH
from tiffin_mooncake.roster_client import RosterClient
from tiffin_mooncake.security import Security

_INTERNAL_ERROR = -1
_INVALID_PARAMS = -600

_stores: "weakref.WeakSet[MooncakeDistributedStore]" = weakref.WeakSet()


class MooncakeDistributedStore(_native.Store):
    """One client of a pool. Failures are negative results; their causes go to standard error."""

    def __init__(self) -> None:
        super().__init__()
        self._hostname = ""
        self._is_dummy = False
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close).atexit = False
        _stores.add(self)

    def setup(self, *arguments: Any, **keywords: Any) -> int:
        """Joins the pool. Takes Mooncake's arguments, or one dict of them."""
        config = [*arguments, *keywords.values()]
        if len(config) == 1 and isinstance(config[0], dict) and set(keywords) <= {"config"}:
            if config[0].get("ipc_socket_path"):
                _native.log_once("ipc_socket_path is not honoured: no such socket is needed")
            return self._start(lambda: Arguments.from_dict(config[0]))
        given = Arguments(*arguments, **keywords)
        return self._start(lambda: given)

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Joins the pool of the `mooncake_client` at `server_address`, and lends nothing."""
        size_argument(mem_pool_size, "mem_pool_size")

        def arguments() -> Arguments:
            security = Security.of_pool()
            try:
                pool = RosterClient.of_master(server_address, security).post(POOL_PATH, {})
            except tiffin.Error as error:
                reason = no_answer("mooncake_client", server_address, security, error)
                raise tiffin.Unavailable(reason) from None
            master, tenant = pool.get("master", ""), pool.get("tenant", "")
            return Arguments(
                server_address, "", 0, local_buffer_size, "tcp", "", master, tenant_id=tenant
            )

        code = self._start(arguments)
        self._is_dummy = code == 0
        return code

    def get_hostname(self) -> str:
        """The name of this client's segment, HOST:PORT."""
        return self._hostname

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        if self._is_dummy and not allocator.is_whole_allocation(buffer_ptr, size):
            _native.log("after setup_dummy, register whole MooncakeHostMemAllocator allocations")
            return _INTERNAL_ERROR
        return super().register_buffer(buffer_ptr, size)

    def close(self) -> int:
        """Leaves the pool. Hard pins go to this client's disk or to other segments; -1 if not all.

        Anything else that only this client's memory holds is lost.
        """
        is_kept = self._close()
        self._resources.close()
        self._is_dummy = False
        return 0 if is_kept else _INTERNAL_ERROR

    def _start(self, arguments: Callable[[], Arguments]) -> int:
        self.close()
        try:
            settings, disk = settings_for(arguments(), self._resources)
            member = self._open(asdict(settings))
            if disk:
                disk.record(member)
        except tiffin.Error as error:
            _native.log(f"setup failed: {error}")
            self.close()
            return _INVALID_PARAMS if isinstance(error, tiffin.InvalidArgument) else _INTERNAL_ERROR
        self._hostname = settings.label
        return 0


# Otherwise the pool's writes would wait until this client is expelled.
@atexit.register
def _close_all() -> None:
    for store in list(_stores):
        store.close()
