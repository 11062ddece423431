"""Synthetic gradients whose expected results every rank can compute, and their validation."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core import ERROR_BOUNDS, Communicator
from .array_library import ArrayLibrary, all_gather_scalar

# The data is periodic, so that any size is fast to generate and to validate. A prime period is
# never aligned with a block, chunk or shard, so one written at the wrong offset is detected.
_PERIOD = 262_139
# The L2 error of fewer values varies too much to be compared with a limit.
_MIN_L2_SAMPLE_COUNT = 1024


class ValidationResult(NamedTuple):
    # The relative L2 error, maximized over the ranks.
    error: float
    # The values outside the format's limit, summed over the ranks.
    wrong_count: int
    passed: bool


class SyntheticGradients:
    """Holds `values`: `count` Gaussian f32 values, seeded with the rank."""

    def __init__(self, comm: Communicator, library: ArrayLibrary, count: int) -> None:
        self._comm = comm
        self._library = library
        self._period = min(count, _PERIOD)
        self._local_pattern = library.from_numpy(self._generate_pattern(comm.rank))
        total = np.zeros(self._period)
        self._absmax = 0.0
        for pattern in map(self._generate_pattern, range(comm.size)):
            total += pattern
            self._absmax = max(self._absmax, float(abs(pattern).max()))
        self._mean_pattern = total / comm.size
        self.values = library.empty(count)
        self.reset_values()

    def _generate_pattern(self, rank: int) -> Any:
        return np.random.default_rng(rank).standard_normal(self._period, dtype=np.float32)

    def _split_into_periods(self, array: Any) -> Iterator[Any]:
        return (array[start : start + self._period] for start in range(0, len(array), self._period))

    def reset_values(self) -> None:
        for view in self._split_into_periods(self.values):
            view[:] = self._local_pattern[: len(view)]

    def validate_result(
        self, result: Any, format: str, source: int | None = None, offset: int = 0
    ) -> ValidationResult:
        """A collective. Compares `result` with the expected values from index `offset` on.

        These are the values of rank `source`, or the mean over all ranks if it is None.
        """
        if source is None:
            pattern = self._mean_pattern
        else:
            pattern = self._generate_pattern(source).astype(np.float64)
        expected = self._library.from_numpy(np.roll(pattern, -offset))
        max_value_error, max_l2_error = ERROR_BOUNDS[format]
        squared_error = 0.0
        squared_norm = 0.0
        wrong_count = 0
        for view in self._split_into_periods(result):
            absolute_errors = abs(view - expected[: len(view)])
            squared_error += float((absolute_errors**2).sum())
            squared_norm += float((expected[: len(view)] ** 2).sum())
            # Counting the correct values makes a NaN count as wrong.
            correct_count = int((absolute_errors <= max_value_error * self._absmax).sum())
            wrong_count += len(view) - correct_count
        local_error = math.sqrt(squared_error / squared_norm)
        error = float(np.max(all_gather_scalar(self._comm, local_error)))
        wrong_count = int(sum(all_gather_scalar(self._comm, wrong_count)))
        passed = wrong_count == 0 and (error <= max_l2_error or self._period < _MIN_L2_SAMPLE_COUNT)
        return ValidationResult(error, wrong_count, passed)
