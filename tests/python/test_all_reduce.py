"""all_reduce matches the reference and the error bounds on every transport and device."""

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds
from harness.arrays import (
    LENGTHS,
    assert_same_bits,
    copy_to_device,
    make_gaussian,
    make_heavy_tailed,
    to_numpy,
)
from harness.threads import run_on_threads
from harness.worlds import ONE_WORLD_PER_TRANSPORT, WORLDS
from reference import (
    BITS_PER_VALUE,
    DETERMINISTIC_FORMATS,
    ERROR_BOUNDS,
    compute_all_reduce,
    compute_exact_mean,
    compute_reduction,
    compute_relative_error,
)


@parametrize_worlds(*WORLDS, "nccl_mpi:2", "staged_threads:3")
def test_f32_accumulation_matches_reference_bitwise(pool):
    def run_rank(rank):
        cases = [(format, length) for length in LENGTHS for format in DETERMINISTIC_FORMATS]
        formats = [format for format, _ in cases]
        inputs = [
            [make_heavy_tailed(length, peer, length) for peer in range(rank.size)]
            for _, length in cases
        ]
        for op, scale in (("mean", 1.0), ("sum", 1.0), ("mean", -0.3)):
            tensors = [copy_to_device(values[rank.rank], rank.device) for values in inputs]
            rank.comm.all_reduce(tensors, formats, op, "f32", scale)
            for case, tensor, values in zip(cases, tensors, inputs, strict=True):
                assert_same_bits(
                    tensor, compute_all_reduce(values, case[0], op, scale), (case, op, scale)
                )

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_multi_chunk_tensors_match_reference(pool):
    def run_rank(rank):
        inputs = [make_gaussian(3_000_017, peer) for peer in range(rank.size)]
        tensors = [copy_to_device(inputs[rank.rank], rank.device) for _ in range(3)]
        formats = ["fp16", "none", "int8"]
        rank.comm.all_reduce(tensors, formats, accumulate="f32")
        for tensor, format in zip(tensors, formats, strict=True):
            assert_same_bits(tensor, compute_all_reduce(inputs, format), format)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS)
def test_error_is_bounded_at_any_magnitude(pool):
    def run_rank(rank):
        cases = [
            (format, magnitude) for format in halfwire.FORMATS for magnitude in (1e-30, 1, 1e30)
        ]
        inputs = [make_gaussian(50_000, peer) for peer in range(rank.size)]
        tensors = [
            copy_to_device(inputs[rank.rank] * np.float32(magnitude), rank.device)
            for _, magnitude in cases
        ]
        rank.comm.all_reduce(tensors, [format for format, _ in cases])
        for (format, magnitude), tensor in zip(cases, tensors, strict=True):
            assert (
                compute_relative_error(tensor, compute_exact_mean(inputs) * magnitude)
                <= ERROR_BOUNDS[format]
            ), (format, magnitude)
        return b"".join(to_numpy(tensor).tobytes() for tensor in tensors)

    assert len(set(pool.run(run_rank))) == 1


@parametrize_worlds(*WORLDS, "nccl_mpi:2")
def test_reductions_do_not_compress_by_default(pool):
    def run_rank(rank):
        # fp16 rounds each of these. Their sums are exact in f32, in any order.
        metrics = np.float32([49_987, 50_000, 2.5 + 2**-12, 1_000_001 * 2**25])
        for op, expected in [("sum", metrics * rank.size), ("mean", metrics)]:
            tensor = copy_to_device(metrics, rank.device)
            before = rank.comm.stats()
            rank.comm.all_reduce(tensor, op=op)
            shard = rank.comm.reduce_scatter(
                copy_to_device(np.tile(metrics, rank.size), rank.device), op=op
            )
            rank.comm.wait()
            after = rank.comm.stats()
            assert after.wire_bytes - before.wire_bytes == after.raw_bytes - before.raw_bytes
            # A mean may multiply by the rounded reciprocal of the rank count.
            tolerance = 0 if op == "sum" else 2**-22
            for result in (tensor, shard):
                np.testing.assert_allclose(to_numpy(result), expected, rtol=tolerance)

    pool.run(run_rank)


@parametrize_worlds(*WORLDS, "nccl_mpi:2")
def test_fp16_error_is_bounded_with_default_accumulation(pool):
    def run_rank(rank):
        magnitudes = (1e-30, 1e-6, 1, 1e5, 1e30)
        inputs = [make_gaussian(50_000, peer) for peer in range(rank.size)]
        tensors = [
            copy_to_device(inputs[rank.rank] * np.float32(magnitude), rank.device)
            for magnitude in magnitudes
        ]
        assert rank.comm.all_reduce(tensors, "fp16") is None
        for magnitude, tensor in zip(magnitudes, tensors, strict=True):
            assert (
                1e-4
                < compute_relative_error(tensor, compute_exact_mean(inputs) * magnitude)
                <= 6e-4
            ), magnitude
        return b"".join(to_numpy(tensor).tobytes() for tensor in tensors)

    assert len(set(pool.run(run_rank))) == 1


@parametrize_worlds("nccl:2", "nccl:3", "nccl:4")
def test_wire_accumulation_error_is_bounded(pool):
    def run_rank(rank):
        inputs = [make_gaussian(100_003, peer) for peer in range(rank.size)]
        results = []
        for format, bound in (("fp16", 6e-4), ("bf16", 4e-3)):
            # Equal values just below a power of two leave the sum the least headroom.
            tensors = [inputs[rank.rank], np.full(300, 1023.9, np.float32), inputs[0][:0]]
            tensors = [copy_to_device(values, "cuda") for values in tensors]
            rank.comm.all_reduce(tensors, format, "sum", "wire", 0.5)
            assert (
                compute_relative_error(tensors[0], compute_exact_mean(inputs) * rank.size / 2)
                <= bound
            )
            np.testing.assert_allclose(
                to_numpy(tensors[1]), 1023.9 * rank.size / 2, rtol=10 * bound
            )
            results.append(to_numpy(tensors[0]).tobytes())
        with pytest.raises(ValueError, match="wire"):
            rank.comm.all_reduce(tensors, "int8", accumulate="wire")
        return tuple(results)

    assert len(set(pool.run(run_rank))) == 1


@parametrize_worlds("nccl:2", "nccl:3", "nccl:5")
def test_rank_dependent_block_scales_are_accurate_at_all_call_sizes(pool):
    def run_rank(rank):
        import torch

        def make_values(peer, block_count):
            random_options = {
                "generator": torch.Generator("cuda").manual_seed(peer),
                "device": "cuda",
            }
            magnitudes = 2.0 ** torch.randint(-20, 20, (block_count, 1), **random_options)
            return magnitudes * torch.randn(block_count, 256, **random_options)

        # The scales are sent with the signature only from the second call of a size on. The
        # largest size has 3 chunks.
        for block_count in (900, 5000, 5000, 10, 140_000, 140_000):
            tensor = make_values(rank.rank, block_count)
            uncompressed = torch.full((999,), rank.rank + 1.0).cuda()
            rank.comm.all_reduce(
                [tensor[:7], uncompressed, tensor[7:]], ["fp16", "none", "fp16"], "sum"
            )
            exact = sum(make_values(peer, block_count) for peer in range(rank.size))
            assert ((tensor - exact).norm(dim=1) / exact.norm(dim=1)).max() < 8e-4, block_count
            assert (uncompressed == sum(range(rank.size + 1))).all()
        return int(tensor.view(torch.int32).sum())

    assert len(set(pool.run(run_rank))) == 1


@parametrize_worlds("nccl:2", "nccl:3")
def test_nccl_all_gather_phase_matches_reference_bitwise(pool):
    def run_rank(rank):
        inputs = [make_gaussian(9_000_001, peer) for peer in range(rank.size)]
        tensors = {format: copy_to_device(inputs[rank.rank], "cuda") for format in ("bf16", "int8")}
        rank.comm.all_reduce(tensors, list(tensors), accumulate="f32")
        for format, tensor in tensors.items():
            assert_same_bits(tensor, compute_all_reduce(inputs, format), format)

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
@pytest.mark.parametrize("format", halfwire.FORMATS)
def test_zeros_are_preserved_and_non_finite_values_affect_only_their_block(pool, format):
    def run_rank(rank):
        values = make_gaussian(4096, rank.rank)
        values[:300] = values[3000::7] = 0
        if rank.rank == rank.size - 1:
            values[[600, 1300, 2100]] = np.nan, np.inf, -np.inf
        tensor = copy_to_device(values, rank.device)
        rank.comm.all_reduce(tensor, format)
        result = to_numpy(tensor)
        assert not result[:300].any() and not result[3000::7].any()
        assert not np.isfinite(result[[600, 1300, 2100]]).any()
        assert np.isfinite(np.delete(result.reshape(-1, 256), [2, 5, 8], axis=0)).all()

    pool.run(run_rank)


def all_reduce_int4(comm, device="cpu"):
    comm.rounding_counter = 41
    tensors = [copy_to_device(make_gaussian(length, comm.rank), device) for length in LENGTHS]
    comm.all_reduce(tensors, "int4")
    assert comm.rounding_counter > 41
    return np.concatenate([to_numpy(tensor) for tensor in tensors])


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT, "nccl:3")
def test_int4_is_bitwise_reproducible_across_transports(pool):
    expected = run_on_threads(pool.size, all_reduce_int4)[0]
    for result in pool.run(lambda rank: all_reduce_int4(rank.comm, rank.device)):
        assert_same_bits(result, expected)


def test_int4_is_unbiased_for_small_values():
    values = np.tile(np.float32([1.0] + [0.02] * 31), 64)

    def compute_mean_over_steps(comm):
        total = np.zeros(len(values))
        for _ in range(300):
            tensor = values.copy()
            comm.all_reduce(tensor, "int4")
            total += tensor
        return total / 300

    small_values = run_on_threads(2, compute_mean_over_steps)[0][values < 1]
    assert abs(small_values.mean() - 0.02) < 4e-4
    assert abs(small_values - 0.02).max() < 0.015


def test_int4_converges_on_ill_conditioned_least_squares():
    scales = np.float32(10) ** np.linspace(0, -2, 32, dtype=np.float32)
    features = make_gaussian((2, 200, 32), 1) * scales
    targets = features @ (make_gaussian(32, 2) / scales) + make_gaussian((2, 200), 3)
    solution = np.linalg.lstsq(features.reshape(-1, 32), targets.ravel(), rcond=None)[0]

    def run_gradient_descent(comm):
        x = features[comm.rank]
        y = targets[comm.rank]
        weights = np.zeros(32, np.float32)
        for step in range(4000):
            gradient = x.T @ (x @ weights - y) / len(y)
            comm.all_reduce(gradient, "int4")
            weights -= gradient / scales**2 * 2 / (step + 100)
        return weights

    assert (
        compute_relative_error(
            run_on_threads(2, run_gradient_descent)[0] * scales, solution * scales
        )
        < 0.02
    )


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_byte_counts_match_ring_allreduce_volume(pool):
    def run_rank(rank):
        count = 1 << 20
        ring_bytes = 4 * count * 2 * (rank.size - 1) / rank.size
        for format in halfwire.FORMATS:
            before = rank.comm.stats()
            rank.comm.all_reduce(
                copy_to_device(make_gaussian(count, rank.rank), rank.device), format
            )
            rank.comm.wait()
            after = rank.comm.stats()
            assert after.raw_bytes - before.raw_bytes == pytest.approx(ring_bytes, rel=0.01)
            wire_bytes = after.wire_bytes - before.wire_bytes
            assert wire_bytes == pytest.approx(
                ring_bytes * BITS_PER_VALUE[format] / 32, rel=0.015
            ), format

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_policy_selects_formats_by_name_and_is_mutable(pool):
    def run_rank(rank):
        policy = halfwire.Policy("fp16", {"*.bias": "none", "embed.*": "bf16"})
        formats = {"embed.bias": "bf16", "head.bias": "none", "head.weight": "fp16"}
        inputs = [make_gaussian((30, 50), peer) for peer in range(rank.size)]
        for _ in range(2):
            tensors = {name: copy_to_device(inputs[rank.rank], rank.device) for name in formats}
            rank.comm.all_reduce(tensors, policy, accumulate="f32")
            for name, format in formats.items():
                assert_same_bits(tensors[name], compute_all_reduce(inputs, format), name)
            policy.set("head.w*", "int8")
            formats["head.weight"] = "int8"

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_unaligned_and_strided_views_do_not_modify_adjacent_memory(pool):
    def make_views(base):
        return [base[0, 1:1000], base[1, ::3], base[2:, 5:300].T]

    def run_rank(rank):
        inputs = [make_gaussian((6, 1001), peer) for peer in range(rank.size)]
        base = copy_to_device(inputs[rank.rank], rank.device)
        expected = inputs[rank.rank].copy()
        rank.comm.all_reduce(make_views(base), "bf16", accumulate="f32")
        for view, *values in zip(make_views(expected), *map(make_views, inputs), strict=True):
            view[...] = compute_all_reduce(values, "bf16")
        assert_same_bits(base, expected)

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_memory_layout_may_differ_between_ranks(pool):
    def run_rank(rank):
        inputs = [make_gaussian((40, 70), peer) for peer in range(rank.size)]
        tensor = copy_to_device(inputs[0], rank.device)
        if rank.rank:
            tensor = copy_to_device(inputs[rank.rank].T.copy(), rank.device).T
        rank.comm.all_reduce(tensor, "bf16", accumulate="f32")
        assert_same_bits(tensor, compute_all_reduce(inputs, "bf16"))

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_f64_and_integers_are_reduced_exactly(pool):
    def run_rank(rank):
        def make_inputs(peer):
            doubles = 1 + np.arange(1001) * 2.0**-40 * (peer + 1)
            integers = [np.arange(-20, 21).astype(dtype) * (peer + 1) for dtype in ("i4", "i1")]
            return [doubles, np.arange(1001) + (peer + 1 << 55), *integers, np.uint8([peer, 3])]

        tensors = [copy_to_device(values, rank.device) for values in make_inputs(rank.rank)]
        rank.comm.all_reduce(tensors, "int4", "sum")
        for tensor, *values in zip(tensors, *map(make_inputs, range(rank.size)), strict=True):
            assert_same_bits(tensor, np.sum(values, axis=0, dtype=values[0].dtype))

    pool.run(run_rank)


@parametrize_worlds("gloo:3", "nccl:3")
def test_16_bit_tensors_are_summed_in_f32_and_never_widened(pool):
    def run_rank(rank):
        import torch

        for dtype in (torch.float16, torch.bfloat16):
            inputs = [
                torch.tensor(make_gaussian(1 << 16, peer)).to(dtype) for peer in range(rank.size)
            ]
            expected = torch.tensor(
                compute_reduction([x.float().numpy() for x in inputs], "none")
            ).to(dtype)
            for format in ("none", "fp16", "bf16"):
                tensor = inputs[rank.rank].to(rank.device, copy=True)
                before = rank.comm.stats()
                rank.comm.all_reduce(tensor, format, accumulate="f32")
                rank.comm.wait()
                assert torch.equal(tensor.cpu(), expected), (dtype, format)
                wire_bytes = rank.comm.stats().wire_bytes - before.wire_bytes
                assert wire_bytes <= 1.02 * tensor.nbytes * 2 * (rank.size - 1) / rank.size

    pool.run(run_rank)


@parametrize_worlds("threads:3")
def test_complex_tensors_are_reduced_as_float_pairs(pool):
    def run_rank(rank):
        inputs = [make_gaussian(1000, peer) for peer in range(rank.size)]
        pairs = inputs[rank.rank].copy()
        rank.comm.all_reduce(pairs.view(np.complex64), "fp16")
        assert_same_bits(pairs, compute_all_reduce(inputs, "fp16"))

    pool.run(run_rank)


@parametrize_worlds("threads:1", "gloo:1", "mpich:1")
def test_single_rank_applies_only_scale(pool):
    def run_rank(rank):
        values = make_heavy_tailed((50, 20), 0)
        for format in halfwire.FORMATS:
            tensor = values.copy()
            rank.comm.all_reduce(tensor, format)
            rank.comm.broadcast(tensor, 0, format)
            assert_same_bits(tensor, values)
            assert_same_bits(rank.comm.all_gather(tensor, format), values)
            assert_same_bits(rank.comm.reduce_scatter(tensor, format), values)
            rank.comm.all_reduce(tensor, format, scale=3)
            assert_same_bits(tensor, values * 3)
        assert rank.comm.stats().wire_bytes == 0

    pool.run(run_rank)


@parametrize_worlds("mpich:4", "gloo:3", "nccl:3", "nccl:4")
def test_hierarchical_reduction_is_accurate_and_device_independent(pool):
    def run_rank(rank):
        comm = rank.connect(host=f"host {rank.rank // 2}")
        assert comm.local_rank == rank.rank % 2
        inputs = [make_gaussian(100_003, peer) for peer in range(rank.size)]
        results = {}
        for device in sorted({"cpu", rank.device}):
            comm.rounding_counter = 0
            tensors = [copy_to_device(inputs[rank.rank], device) for _ in halfwire.FORMATS]
            comm.all_reduce(tensors, list(halfwire.FORMATS), accumulate="f32")
            for format, tensor in zip(halfwire.FORMATS, tensors, strict=True):
                assert (
                    compute_relative_error(tensor, compute_exact_mean(inputs))
                    <= 1.25 * ERROR_BOUNDS[format]
                ), format
            shard = comm.reduce_scatter(copy_to_device(inputs[rank.rank], device), "fp16")
            assert (
                compute_relative_error(
                    shard, np.array_split(compute_exact_mean(inputs), rank.size)[rank.rank]
                )
                <= 4e-4
            )
            results[device] = np.concatenate([to_numpy(tensor) for tensor in (*tensors, shard)])
        assert_same_bits(results[rank.device], results["cpu"])
        fp16 = to_numpy(tensors[halfwire.FORMATS.index("fp16")])
        assert not np.array_equal(fp16, compute_all_reduce(inputs, "fp16")), (
            "the result is that of a flat reduction"
        )
        return b"".join(to_numpy(tensor).tobytes() for tensor in tensors)

    assert len(set(pool.run(run_rank))) == 1
