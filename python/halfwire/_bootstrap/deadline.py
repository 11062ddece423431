"""Timeout handling for the part of `init` that runs before a communicator exists."""

import logging
import time
from collections.abc import Callable

from .._core import CollectiveTimeout

# Replaces an infinite timeout, which gloo and faulthandler do not accept.
MAX_TIMEOUT_SECONDS = 10 * 365 * 86400.0


class Deadline:
    """Limits each wait to `timeout` seconds, and logs one warning after `warn_after` seconds."""

    def __init__(self, timeout: float, warn_after: float) -> None:
        self.timeout = min(timeout, MAX_TIMEOUT_SECONDS)
        self._warn_after = warn_after

    def wait_until(
        self, condition: Callable[[], object], describe_missing: Callable[[], str]
    ) -> None:
        """Polls `condition`, so that SIGINT is handled. `describe_missing` names the late ranks."""
        start_time = time.monotonic()
        while not condition():
            elapsed = time.monotonic() - start_time
            if elapsed > self.timeout:
                raise CollectiveTimeout(
                    f"init timed out after {self.timeout:g} s waiting for {describe_missing()}; "
                    "every rank must call halfwire.init"
                )
            if elapsed > self._warn_after:
                self._warn_after = MAX_TIMEOUT_SECONDS
                logging.getLogger("halfwire").warning(
                    "init has waited %.0f s for %s", elapsed, describe_missing()
                )
            time.sleep(min(0.001 + elapsed / 10, 0.2))
