"""The connector's logger, which writes to vLLM's log."""

import logging

from tiffin._adapter.log import RateLimitedLog

# vLLM installs handlers only for loggers under its own name.
log = logging.getLogger("vllm.tiffin")
rate_limited = RateLimitedLog(log)
warn = rate_limited.warn
