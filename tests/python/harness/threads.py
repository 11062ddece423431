"""Runs ranks as threads of the test process."""

from concurrent.futures import ThreadPoolExecutor

import halfwire


def run_on_threads(size, function, **settings):
    """Calls `function(comm)` on thread ranks of this process, and returns the results by rank."""
    comms = halfwire._core.connect_threads(size, halfwire._core.Settings(60, **settings))

    def run_rank(comm):
        with comm:
            return function(comm)

    with ThreadPoolExecutor(size) as executor:
        return list(executor.map(run_rank, comms))
