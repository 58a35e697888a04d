"""Tiffin's exceptions. All are subclasses of `Error`."""


class Error(Exception):
    """The base class of Tiffin's errors.

    A call that fails as a whole raises one. A batch call in which one key fails puts an instance in
    its list of results instead, and that instance is falsy.
    """

    _is_result = False

    def __bool__(self) -> bool:
        # Once raised it must be truthy: concurrent.futures tests exceptions with `if`.
        return not self._is_result or self.__traceback__ is not None

    def __reduce__(self) -> tuple[type["Error"], tuple[object, ...], dict[str, object]]:
        # Pickling drops the traceback.
        return type(self), self.args, {**vars(self), "_is_result": not self}


class InvalidArgument(Error, ValueError):
    """The call can never succeed as written."""


class StoreFull(Error):
    """No space could be freed before the deadline: everything was pinned, leased or being read."""


class Timeout(Error):
    """The deadline passed. A write may or may not have taken effect."""


class Unavailable(Error):
    """The node cannot be reached, or is out of resources. The next call reconnects."""


class Leased(Error):
    """The key cannot be removed without `force`, because it is leased."""


class Cancelled(Error):
    """The job was cancelled, or the store was closed during the call."""


# In the order of tiffin::Code, which starts at 1.
_BY_CODE = (InvalidArgument, StoreFull, Timeout, Unavailable, Leased, Cancelled)


def _from_code(code: int, message: str) -> Error:
    return _BY_CODE[code - 1](message)


def _as_result(code: int, message: str) -> Error:
    error = _from_code(code, message)
    error._is_result = True
    return error
