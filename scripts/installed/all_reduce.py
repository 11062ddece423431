"""A compressed allreduce between two thread ranks, which needs only halfwire and NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from halfwire import _core

comms = _core.connect_threads(2, _core.Settings(timeout=60))
gradients = np.random.default_rng(0).standard_normal((2, 100_000), dtype=np.float32)
expected = gradients.mean(axis=0)
with ThreadPoolExecutor(2) as executor:
    list(executor.map(lambda comm: comm.all_reduce(gradients[comm.rank], "fp16"), comms))
error = np.linalg.norm(gradients[0] - expected) / np.linalg.norm(expected)
assert 0 < error < 3.3e-4, error
assert comms[0].stats().wire_bytes < 0.51 * comms[0].stats().raw_bytes
