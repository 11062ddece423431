"""Solves the heat equation on a periodic grid, with a compressed halo exchange between ranks.

mpirun -n 4 python examples/halo.py
torchrun --nproc-per-node 4 examples/halo.py
"""

import numpy as np

import halfwire

ROW_COUNT = 96
COLUMN_COUNT = 1024
STEP_COUNT = 50


def apply_diffusion_step(padded: np.ndarray) -> np.ndarray:
    """Returns the next values of all rows except the first and last, which are the halo."""
    interior = padded[1:-1]
    horizontal_neighbors = np.roll(interior, 1, axis=1) + np.roll(interior, -1, axis=1)
    return interior + 0.2 * (padded[:-2] + padded[2:] + horizontal_neighbors - 4 * interior)


def main() -> None:
    with halfwire.init() as comm:
        previous_rank = (comm.rank - 1) % comm.size
        next_rank = (comm.rank + 1) % comm.size
        grid = np.random.default_rng(0).standard_normal((ROW_COUNT, COLUMN_COUNT), dtype=np.float32)
        local_rows = np.pad(np.array_split(grid, comm.size)[comm.rank], ((1, 1), (0, 0)))

        for _ in range(STEP_COUNT):
            # A group posts its messages together, so it cannot deadlock. Messages between two
            # ranks match in order, which matters when `previous_rank` equals `next_rank`.
            with comm.group():
                comm.send(local_rows[1], previous_rank, "fp16")
                comm.send(local_rows[-2], next_rank, "fp16")
                comm.recv(local_rows[-1], next_rank, "fp16")
                comm.recv(local_rows[0], previous_rank, "fp16")
            local_rows[1:-1] = apply_diffusion_step(local_rows)

        stats = comm.stats()
        result = comm.all_gather(local_rows[1:-1])
        if comm.rank == 0:
            for _ in range(STEP_COUNT):
                grid = apply_diffusion_step(np.pad(grid, ((1, 1), (0, 0)), mode="wrap"))
            error = np.linalg.norm(result - grid) / np.linalg.norm(grid)
            print(f"{comm.size} ranks: sent {stats.wire_bytes} bytes instead of {stats.raw_bytes}")
            print(f"error against one process: {error:.1e}")


if __name__ == "__main__":
    main()
