"""Times collective calls against each other."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping

from .._core import Communicator
from .array_library import ArrayLibrary, all_gather_scalar

_MIN_SAMPLE_SECONDS = 5e-3
_MIN_SAMPLE_COUNT = 7


def time_interleaved(
    comm: Communicator,
    library: ArrayLibrary,
    calls: Mapping[str, Callable[[], object]],
    seconds_per_entry: float,
) -> dict[str, float]:
    """Returns the slowest rank's median seconds for each of `calls`, host time included.

    The samples are interleaved, so that drift in the machine's speed affects all calls equally.
    """

    def time_sample(call: Callable[[], object], repeat_count: int) -> float:
        library.synchronize()
        comm.barrier()
        library.synchronize()  # On NCCL, the barrier may enqueue GPU work.
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            call()
        library.synchronize()
        return (time.perf_counter() - start_time) / repeat_count

    # The first sample includes planning, kernel compilation and connection set-up.
    estimates = {
        name: max(all_gather_scalar(comm, min(time_sample(call, 1), time_sample(call, 1))))
        for name, call in calls.items()
    }
    # A sample repeats a short call, so that the ranks' skew after the barrier is negligible.
    repeat_counts = {
        name: math.ceil(_MIN_SAMPLE_SECONDS / estimate) for name, estimate in estimates.items()
    }
    max_sample_seconds = max(repeat_counts[name] * estimates[name] for name in calls)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    # In a fixed order, one call's time would always include the clean-up after the same other call.
    generator = random.Random(0)
    for _ in range(max(_MIN_SAMPLE_COUNT, round(seconds_per_entry / max_sample_seconds))):
        for name in generator.sample(list(calls), len(calls)):
            samples[name].append(time_sample(calls[name], repeat_counts[name]))
    return {name: max(all_gather_scalar(comm, statistics.median(samples[name]))) for name in calls}
