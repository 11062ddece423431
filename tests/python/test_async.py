"""Asynchronous calls: ordering, progress, array lifetimes and CUDA streams."""

import random
import time

import numpy as np

from harness import parametrize_worlds
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian, to_numpy
from harness.worlds import ONE_WORLD_PER_TRANSPORT, WORLDS
from reference import compute_all_reduce, compute_reduction


@parametrize_worlds(*WORLDS)
def test_concurrent_operations_can_be_awaited_in_any_order(pool):
    def run_rank(rank):
        comm = rank.comm
        inputs = [make_gaussian(20_000, peer) for peer in range(rank.size)]
        reduced, source, chained = (
            copy_to_device(inputs[rank.rank], rank.device) for _ in range(3)
        )
        works = [
            comm.all_reduce(reduced, "bf16", accumulate="f32", async_op=True),
            comm.reduce_scatter(source, "bf16", async_op=True),
            comm.all_gather(source, async_op=True),
            comm.broadcast(chained, 1, async_op=True),
            comm.all_reduce(chained, "none", "sum", "f32", async_op=True),
            comm.barrier(async_op=True),
        ]
        results = [work.wait() for work in reversed(works)][::-1]
        assert all(work.is_completed() for work in works)
        shards = [np.array_split(values, rank.size)[rank.rank] for values in inputs]
        assert_same_bits(reduced, compute_all_reduce(inputs, "bf16"))
        assert_same_bits(results[1], compute_reduction(shards, "bf16"))
        assert_same_bits(results[2], np.concatenate(inputs))
        assert_same_bits(chained, compute_reduction([inputs[1]] * rank.size, "none", "sum"))
        assert works[2].wait() is results[2]

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_async_call_returns_early_and_progresses_in_the_background(pool):
    def run_rank(rank):
        tensor = copy_to_device(make_gaussian(1 << 20, rank.rank), rank.device)
        rank.comm.all_reduce(tensor, "fp16")
        rank.comm.wait()
        if rank.rank == 0:
            work = rank.comm.all_reduce(tensor, "fp16", async_op=True)
            assert not work.is_completed()
        rank.barrier()
        if rank.rank != 0:
            rank.comm.all_reduce(tensor, "fp16")
            rank.comm.wait()
        # The other ranks reach this barrier only if rank 0 progresses without calling halfwire.
        rank.barrier()
        if rank.rank == 0:
            work.wait()

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_pending_operation_keeps_its_arrays_alive(pool):
    def run_rank(rank):
        time.sleep(0.1 * rank.rank)
        gather_work = rank.comm.all_gather(
            copy_to_device(make_gaussian(300_000, rank.rank), rank.device),
            rows=[300_000] * rank.size,
            async_op=True,
        )
        rank.comm.all_reduce(
            copy_to_device(make_gaussian(300_000, 9), rank.device), "fp16", async_op=True
        )
        later_allocations = [
            copy_to_device(np.ones(300_000, np.float32), rank.device) for _ in range(4)
        ]
        rank.comm.wait()
        expected = np.concatenate([make_gaussian(300_000, peer) for peer in range(rank.size)])
        assert_same_bits(gather_work.wait(), expected)
        assert all((to_numpy(array) == 1).all() for array in later_allocations)

    pool.run(run_rank)


@parametrize_worlds("nccl:2", "nccl:3", "nccl:5", "gloo:2")
def test_consecutive_async_calls_match_blocking_calls_bitwise(pool):
    """On NCCL, a call starts before the previous one completes, unless their tensors overlap."""

    def run_rank(rank):
        comm = rank.comm
        lengths = [900, 70_000, 9_000_000, 5, 300_000]
        inputs = [make_gaussian(length, rank.rank) for length in lengths]

        def run_calls(**options):
            generator = random.Random(0)
            tensors = [copy_to_device(values, rank.device) for values in inputs]
            for _ in range(24):
                tensor = generator.choice(tensors)
                format = generator.choice(["none", "fp16", "int8"])
                if generator.random() < 0.2:
                    comm.broadcast(tensor[::2], generator.randrange(rank.size), format, **options)
                else:
                    comm.all_reduce(tensor[generator.randrange(3) :], format, scale=1.5, **options)
            comm.wait()
            return list(map(to_numpy, tensors))

        for async_result, blocking_result in zip(
            run_calls(async_op=True), run_calls(), strict=True
        ):
            assert_same_bits(async_result, blocking_result)

    pool.run(run_rank)


@parametrize_worlds("nccl:2", "staged_mpi:2")
def test_call_is_ordered_after_pending_work_on_a_side_stream(pool):
    def run_rank(rank):
        import torch

        inputs = [make_gaussian(1 << 20, peer) for peer in range(rank.size)]
        source = copy_to_device(inputs[rank.rank], "cuda")
        side_stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        results = []
        with torch.cuda.stream(side_stream):
            for step in range(6):
                gradient = torch.full_like(source, torch.nan)
                torch.cuda._sleep(20_000_000)
                gradient.copy_(source)
                work = rank.comm.all_reduce(
                    gradient, "fp16", accumulate="f32", async_op=bool(step % 2)
                )
                temporary_allocations = [torch.full_like(source, torch.nan) for _ in range(3)]
                if work:
                    work.wait_on_stream()
                results.append(gradient.clone())
                del gradient, temporary_allocations
        side_stream.synchronize()
        for result in results:
            assert_same_bits(result, compute_all_reduce(inputs, "fp16"))

    pool.run(run_rank)


@parametrize_worlds("nccl:2")
def test_nccl_calls_do_not_block_the_host(pool):
    def run_rank(rank):
        import torch

        tensor, received = torch.ones(2, 1 << 16, device="cuda")

        def enqueue_calls():
            rank.comm.all_reduce(tensor, "fp16")
            rank.comm.all_reduce(tensor, "int8")
            rank.comm.broadcast(tensor)
            with rank.comm.group():
                rank.comm.send(tensor, 1 - rank.rank, "fp16")
                rank.comm.recv(received, 1 - rank.rank, "fp16")

        enqueue_calls()
        rank.comm.wait()
        sleep_finished = torch.cuda.Event()
        torch.cuda._sleep(1_000_000_000)
        sleep_finished.record()
        enqueue_calls()
        assert not sleep_finished.query()

    pool.run(run_rank)
