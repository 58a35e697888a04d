"""Messages for the operator, in vLLM's own log."""

import logging
import time

# vLLM sets up handlers only under its own name.
log = logging.getLogger("vllm.tiffin")

_REPEAT_SECONDS = 60.0
_last_said: dict[str, float] = {}


def warn(kind: str, message: str, *arguments: object) -> None:
    """At most once a minute for each kind, of which there are a fixed few."""
    now = time.monotonic()
    if now - _last_said.get(kind, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
        _last_said[kind] = now
        log.warning("Tiffin: " + message, *arguments)
