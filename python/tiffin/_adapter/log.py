"""Rate-limited messages, for events that would otherwise be logged on every request."""

import logging
import time

_REPEAT_SECONDS = 60.0


class RateLimitedLog:
    """Logs at most once a minute for each `kind`, which must come from a small fixed set."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._last_logged: dict[str, float] = {}

    def warn(self, kind: str, message: str, *arguments: object) -> None:
        if self._is_due(kind):
            self._logger.warning("Tiffin: " + message, *arguments)

    def info(self, kind: str, message: str, *arguments: object) -> None:
        if self._is_due(kind):
            self._logger.info("Tiffin: " + message, *arguments)

    def _is_due(self, kind: str) -> bool:
        now = time.monotonic()
        if now - self._last_logged.get(kind, -_REPEAT_SECONDS) < _REPEAT_SECONDS:
            return False
        self._last_logged[kind] = now
        return True
