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
        now = time.monotonic()
        if now - self._last_logged.get(kind, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            self._last_logged[kind] = now
            self._logger.warning("Tiffin: " + message, *arguments)
