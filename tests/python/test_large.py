"""Large inputs and soak tests. The cases marked `large` run only in `make test-large`."""

import random
import resource
import time

import numpy as np
import psutil
import pytest

import halfwire
from harness import parametrize_worlds, run_job
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian, to_numpy
from harness.threads import run_on_threads
from harness.worlds import ONE_WORLD_PER_TRANSPORT
from reference import compute_all_reduce

MIB = 1 << 20
COUNT_ABOVE_INT32_MAX = (1 << 31) + 1001


def get_peak_rss_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@parametrize_worlds("mpich:2", "gloo:2", "nccl:2")
def test_all_reduce_of_100_000_tensors_matches_reference(pool):
    def run_rank(rank):
        inputs = [make_gaussian((100_000, 5), peer) for peer in range(rank.size)]
        tensor = copy_to_device(inputs[rank.rank], rank.device)
        rank.comm.all_reduce(list(tensor), "bf16", accumulate="f32")
        assert_same_bits(tensor, compute_all_reduce(inputs, "bf16"))

    pool.run(run_rank)


@pytest.mark.parametrize("launcher", ["mpich", "subprocess"])
def test_host_scratch_is_bounded(launcher):
    def run_rank():
        comm = halfwire.init()
        tensor = np.full(128 * MIB, comm.rank, np.float32)
        before = get_peak_rss_bytes()
        for format in ("none", "fp16"):
            comm.all_reduce(tensor, format)
            comm.all_reduce(tensor[::2], format)
            comm.broadcast(tensor, 1, format)
        assert get_peak_rss_bytes() - before < 64 * MIB
        assert tensor.min() == tensor.max() == 0.5

    run_job(run_rank, launcher)


@pytest.mark.large
def test_all_reduce_on_256_thread_ranks_matches_reference():
    def run_rank(comm):
        tensor = make_gaussian(100_000, comm.rank)
        comm.all_reduce(tensor, "fp16")
        return tensor

    expected = compute_all_reduce([make_gaussian(100_000, rank) for rank in range(256)], "fp16")
    for result in run_on_threads(256, run_rank):
        assert_same_bits(result, expected)


@pytest.mark.large
@parametrize_worlds("mpich:2", "openmpi:2", "nccl:2")
def test_all_reduce_of_more_than_int32_max_values_matches_reference(pool):
    def run_rank(rank):
        # A prime period, so that an offset that wrapped at 2^31 or 2^32 is detected.
        period = 4_000_037
        inputs = [make_gaussian(period, peer) for peer in range(2)]
        local_pattern, expected = (
            copy_to_device(values, rank.device)
            for values in (inputs[rank.rank], compute_all_reduce(inputs, "bf16"))
        )
        if rank.device == "cpu":
            tensor = np.empty(COUNT_ABOVE_INT32_MAX, np.float32)
        else:
            tensor = local_pattern.new_empty(COUNT_ABOVE_INT32_MAX)
        views = [
            tensor[start : start + period] for start in range(0, COUNT_ABOVE_INT32_MAX, period)
        ]
        for view in views:
            view[:] = local_pattern[: len(view)]
        rank.comm.all_reduce(tensor, "bf16", accumulate="f32")
        assert all((view == expected[: len(view)]).all() for view in views)

    pool.run(run_rank, timeout=300)


@pytest.mark.large
@pytest.mark.gpu
def test_gpu_scratch_is_bounded_and_out_of_memory_raises():
    def run_rank():
        import torch

        comm = halfwire.init(timeout=30)
        tensor = torch.ones(256 * MIB, device="cuda")
        comm.all_reduce(tensor[:10], "fp16")
        comm.wait()
        comm.barrier()
        free_bytes = torch.cuda.mem_get_info()[0]
        for format in ("none", "fp16", "int8"):
            comm.all_reduce(tensor, format)
        comm.wait()
        comm.barrier()
        # Both ranks allocate on the same GPU.
        assert free_bytes - torch.cuda.mem_get_info()[0] < 2 * 256 * MIB
        comm.barrier()
        if comm.rank == 0:
            filler = torch.empty(
                torch.cuda.mem_get_info()[0] - 200 * MIB, dtype=torch.uint8, device="cuda"
            )
            with pytest.raises(halfwire.HalfwireError, match="(?i)memory"):
                halfwire.compress(tensor)
            del filler
            torch.cuda.empty_cache()
            assert halfwire.compress(tensor).nbytes < 520 * MIB
        comm.barrier()

    run_job(run_rank, "subprocess")


def run_random_call(rank, shared_generator, local_generator):
    """Rank r's values are all r + 1, so that every result has a closed form."""
    comm = rank.comm
    size = rank.size
    length = int(2 ** shared_generator.uniform(0, 18))
    format = shared_generator.choice(halfwire.FORMATS)
    tensor = copy_to_device(np.full(length, rank.rank + 1, np.float32), rank.device)
    operation = shared_generator.randrange(5)
    root = shared_generator.randrange(size)
    options = {"async_op": local_generator.random() < 0.3}
    if local_generator.random() < 0.02:
        time.sleep(local_generator.uniform(0, 0.005))
    if operation == 0:
        work = comm.all_reduce([tensor[: length // 3], tensor[length // 3 :]], format, **options)
        expected = (size + 1) / 2
    elif operation == 1:
        work = comm.reduce_scatter(tensor, format, **options)
        expected = (size + 1) / 2
    elif operation == 2:
        work = comm.all_gather(tensor[: length // (rank.rank + 1)], format, **options)
        expected = np.repeat(np.arange(1, size + 1), length // np.arange(1, size + 1))
    elif operation == 3:
        work = comm.broadcast(tensor, root, format, **options)
        expected = root + 1
    else:
        sent = tensor
        tensor = tensor * 0
        with comm.group(**options) as group:
            comm.send(sent, (rank.rank + root) % size, format)
            comm.recv(tensor, (rank.rank - root) % size, format)
        work = group if options["async_op"] else None
        expected = (rank.rank - root) % size + 1
    result = work.wait() if options["async_op"] else work
    tolerance = {"int4": 0.3, "fp8": 0.13}.get(format, 0.02)
    assert np.allclose(to_numpy(tensor if result is None else result), expected, tolerance, 0)


def measure_resource_growth(rank, call_count):
    shared_generator = random.Random(0)
    local_generator = random.Random(rank.rank + 1)
    process = psutil.Process()
    usage = []
    for _ in range(2):
        for _ in range(call_count // 2):
            run_random_call(rank, shared_generator, local_generator)
        # psutil opens files, so ranks that are threads of one process sample one at a time.
        for active_rank in range(rank.size):
            rank.comm.barrier()
            if active_rank == rank.rank:
                heap = psutil.heap_info()
                memory = [heap.heap_used + heap.mmap_used, process.memory_info().rss]
                usage.append(np.array([*memory, process.num_threads(), process.num_fds()]))
        rank.comm.barrier()
    return usage[1] - usage[0]


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT, "threads:4")
def test_random_call_sequence_gives_correct_results(pool):
    def run_rank(rank):
        shared_generator = random.Random(0)
        local_generator = random.Random(rank.rank + 1)
        for _ in range(60 if rank.device == "cuda" else 300):
            run_random_call(rank, shared_generator, local_generator)

    pool.run(run_rank)


@pytest.mark.large
@parametrize_worlds("threads:3", "gloo:3", "mpich:3", "openmpi:2", "nccl:2")
def test_soak_leaks_no_memory_threads_or_descriptors(pool):
    for heap_growth, rss_growth, thread_growth, descriptor_growth in pool.run(
        measure_resource_growth, 10_000, timeout=600
    ):
        # RSS varies with malloc's free lists, so its bound is looser than that of the used heap.
        assert heap_growth < 2 * MIB and rss_growth < 32 * MIB
        # Over gloo, a peer's first stall adds one or two permanent threads.
        assert thread_growth <= 4 and descriptor_growth <= 0
