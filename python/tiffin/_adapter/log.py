"""Rate-limited warnings, for failures that would otherwise be logged on every request."""

import logging
import time

_REPEAT_SECONDS = 60.0


class RateLimitedLog:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._last_logged: dict[str, float] = {}

    def warn(self, kind: str, message: str, *arguments: object) -> None:
        """Log at most once a minute for each `kind`, which must come from a small fixed set."""
        self._log(logging.WARNING, kind, message, arguments)

    def info(self, kind: str, message: str, *arguments: object) -> None:
        self._log(logging.INFO, kind, message, arguments)

    def _log(self, level: int, kind: str, message: str, arguments: tuple[object, ...]) -> None:
        now = time.monotonic()
        if now - self._last_logged.get(kind, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            self._last_logged[kind] = now
            self._logger.log(level, "Tiffin: " + message, *arguments)
