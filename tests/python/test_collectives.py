"""reduce_scatter, all_gather, broadcast and barrier."""

import time

import numpy as np

from harness import parametrize_worlds
from harness.arrays import (
    LENGTHS,
    assert_same_bits,
    copy_to_device,
    make_gaussian,
    make_heavy_tailed,
    to_numpy,
)
from harness.worlds import ONE_WORLD_PER_TRANSPORT, WORLDS
from reference import (
    DETERMINISTIC_FORMATS,
    compute_exact_mean,
    compute_reduction,
    compute_relative_error,
    round_to_format,
)

NON_F32_DTYPES = ("f2", "f8", "i1", "i2", "i8", "u1", "?", "c8")


@parametrize_worlds(*WORLDS)
def test_reduce_scatter_splits_rows_and_does_not_round_the_sum(pool):
    def run_rank(rank):
        shapes = [(0, 5), (1, 300), (10, 0), (11, 3, 41), (100_003,), (rank.size * 256,)]
        cases = [(shape, "fp16") for shape in shapes] + [
            ((11, 300), format) for format in DETERMINISTIC_FORMATS
        ]
        for index, (shape, format) in enumerate(cases):
            op, scale = (("mean", 1.0), ("sum", 0.7))[index % 2]
            inputs = [make_heavy_tailed(shape, peer) for peer in range(rank.size)]
            tensor = copy_to_device(inputs[rank.rank], rank.device)
            result = rank.comm.reduce_scatter(tensor, format, op, scale)
            shards = [np.array_split(values, rank.size)[rank.rank] for values in inputs]
            assert type(result) is type(tensor)
            assert_same_bits(result, compute_reduction(shards, format, op, scale), (shape, format))
            assert_same_bits(tensor, inputs[rank.rank])

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_reduce_scatter_writes_to_out(pool):
    def run_rank(rank):
        values = np.arange(rank.size * 6).reshape(-1, 2)
        out = copy_to_device(np.zeros((3, 2), np.int64), rank.device)
        rank.comm.reduce_scatter(copy_to_device(values, rank.device), "fp16", op="sum", out=out)
        assert_same_bits(out, np.split(values, rank.size)[rank.rank] * rank.size)

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_reduce_scatter_supports_strided_f16_and_f64(pool):
    def run_rank(rank):
        for dtype, accumulator_dtype in ((np.float16, np.float32), (np.float64, np.float64)):
            inputs = [make_gaussian((300, 7), peer).astype(dtype) for peer in range(rank.size)]
            tensor = copy_to_device(inputs[rank.rank], rank.device).T
            result = rank.comm.reduce_scatter(tensor, "bf16", "sum")
            total = sum(values.T.astype(accumulator_dtype) for values in inputs).astype(dtype)
            assert_same_bits(result, np.array_split(total, rank.size)[rank.rank], dtype)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_all_gather_supports_equal_and_ragged_rows(pool):
    def run_rank(rank):
        peers = range(rank.size)
        ragged = [(peer * 5) % 7 for peer in peers]
        cases = [(rows, "fp16") for rows in ([0] * rank.size, [900 * peer for peer in peers])]
        cases += [
            (rows, format) for rows in ([3] * rank.size, ragged) for format in DETERMINISTIC_FORMATS
        ]
        for index, (rows, format) in enumerate(cases):
            inputs = [make_heavy_tailed((rows[peer], 3, 67), peer) for peer in peers]
            tensor = copy_to_device(inputs[rank.rank], rank.device)
            result = rank.comm.all_gather(tensor, format, rows=rows if index % 3 == 2 else None)
            assert type(result) is type(tensor)
            expected = np.concatenate([round_to_format(values, format) for values in inputs])
            assert_same_bits(result, expected, (rows, format))
            assert_same_bits(tensor, inputs[rank.rank])

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_broadcast_gives_all_ranks_the_rounded_values(pool):
    def run_rank(rank):
        cases = [(format, length) for length in LENGTHS for format in DETERMINISTIC_FORMATS]
        for root in {0, rank.size - 1}:
            tensors = [
                copy_to_device(make_heavy_tailed(length, rank.rank), rank.device)
                for _, length in cases
            ]
            rank.comm.broadcast(tensors, root, [format for format, _ in cases])
            for (format, length), tensor in zip(cases, tensors, strict=True):
                assert_same_bits(
                    tensor,
                    round_to_format(make_heavy_tailed(length, root), format),
                    (format, length),
                )

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_int4_error_is_bounded_in_reduce_scatter_all_gather_and_broadcast(pool):
    def run_rank(rank):
        inputs = [make_gaussian(20_000, peer) for peer in range(rank.size)]
        tensor = copy_to_device(inputs[rank.rank], rank.device)
        shard = rank.comm.reduce_scatter(tensor, "int4")
        gathered = rank.comm.all_gather(tensor, "int4")
        rank.comm.broadcast(tensor, 1, "int4")
        for result, exact in (
            (shard, np.array_split(compute_exact_mean(inputs), rank.size)[rank.rank]),
            (gathered, np.concatenate(inputs)),
            (tensor, inputs[1]),
        ):
            assert 0.05 < compute_relative_error(result, exact) < 0.16
        return to_numpy(gathered).tobytes() + to_numpy(tensor).tobytes()

    assert len(set(pool.run(run_rank))) == 1


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_multi_chunk_collectives_match_reference(pool):
    def run_rank(rank):
        inputs = [make_gaussian((3001, 1000), peer) for peer in range(rank.size)]
        tensor = copy_to_device(inputs[rank.rank], rank.device)
        shards = [np.array_split(values, rank.size)[rank.rank] for values in inputs]
        assert_same_bits(
            rank.comm.reduce_scatter(tensor, "bf16"), compute_reduction(shards, "bf16")
        )
        assert_same_bits(rank.comm.all_gather(tensor), np.concatenate(inputs))
        rank.comm.broadcast(tensor, 1, "bf16")
        assert_same_bits(tensor, round_to_format(inputs[1], "bf16"))

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_all_gather_and_broadcast_support_any_dtype_and_layout(pool):
    def run_rank(rank):
        def make_values(peer, dtype):
            return (np.arange(33 * (peer + 1)) % (peer + 3)).astype(dtype).reshape(-1, 3)

        for dtype in NON_F32_DTYPES:
            result = rank.comm.all_gather(
                copy_to_device(make_values(rank.rank, dtype), rank.device)[:, ::2], "fp16"
            )
            expected = [make_values(peer, dtype)[:, ::2] for peer in range(rank.size)]
            assert_same_bits(result, np.concatenate(expected), dtype)
        tensors = [
            copy_to_device(make_values(rank.rank, dtype)[:11], rank.device).T
            for dtype in NON_F32_DTYPES
        ]
        rank.comm.broadcast(tensors, 1)
        for dtype, tensor in zip(NON_F32_DTYPES, tensors, strict=True):
            assert_same_bits(tensor, make_values(1, dtype)[:11].T, dtype)

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_empty_containers_and_scalars_are_accepted(pool):
    def run_rank(rank):
        rank.comm.all_reduce([], "fp16")
        rank.comm.broadcast({})
        scalar = copy_to_device(np.array(rank.rank, np.float32), rank.device)
        rank.comm.all_reduce(scalar, "fp16", op="sum")
        assert float(scalar) == sum(range(rank.size))

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_barrier_waits_for_the_last_rank(pool):
    def run_rank(rank):
        time.sleep(0.2 * (rank.rank == 1))
        entry_time = time.monotonic()
        rank.comm.barrier()
        return entry_time, time.monotonic()

    entry_times, exit_times = zip(*pool.run(run_rank), strict=True)
    assert max(entry_times) <= min(exit_times)
