"""NumPy, torch, CuPy and other DLPack arrays are accessed without a copy."""

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds, run_job
from harness.arrays import assert_same_bits, make_gaussian
from reference import compute_all_reduce


class DLPackOnlyArray:
    """An array of an unknown library that implements only the DLPack protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class LegacyDLPackArray(DLPackOnlyArray):
    """Has the `__dlpack__` signature from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("array_type", [DLPackOnlyArray, LegacyDLPackArray])
def test_dlpack_array_is_reduced_in_place_but_cannot_be_gathered(array_type):
    values = make_gaussian(100, 0)
    with halfwire.init() as comm:
        comm.all_reduce(array_type(values), "fp16", scale=2)
        assert_same_bits(values, make_gaussian(100, 0) * 2)
        with pytest.raises(TypeError, match="from_dlpack"):
            comm.all_gather(array_type(values))


@parametrize_worlds("gloo:2", "nccl:2")
def test_torch_parameter_keeps_its_layout_and_dtype_selects_format(pool):
    def run_rank(rank):
        import torch

        inputs = [make_gaussian((4, 3, 5, 6), peer) for peer in range(2)]
        for dtype, format in ((torch.bfloat16, "bf16"), (torch.float32, "none"), (None, "none")):
            tensor = torch.tensor(inputs[rank.rank], device=rank.device)
            weight = torch.nn.Parameter(tensor.contiguous(memory_format=torch.channels_last))
            rank.comm.all_reduce(weight, dtype, accumulate="f32")
            assert weight.is_contiguous(memory_format=torch.channels_last)
            assert_same_bits(weight, compute_all_reduce(inputs, format))
        gathered = rank.comm.all_gather(weight)
        assert type(gathered) is torch.Tensor and gathered.device == weight.device

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_torch_tensors_without_dense_storage_are_rejected(pool):
    def run_rank(rank):
        import torch

        for unsupported in (
            torch.eye(3).to_sparse(),
            torch.empty(3, device="meta"),
            torch.ones(1).expand(5),
            torch.ones(3, dtype=torch.complex64).conj().imag,
            torch.tensor(1 + 2j).conj().imag,
            torch.ones(3, 1, dtype=torch.complex64).conj().imag,
        ):
            with pytest.raises((TypeError, ValueError), match="unsupported"):
                rank.comm.all_reduce({"unsupported": unsupported}, "fp16")

    pool.run(run_rank)


@pytest.mark.gpu
def test_cupy_uses_nccl_under_mpirun_without_importing_torch():
    def run_rank():
        import sys

        import cupy

        comm = halfwire.init(timeout=30)
        inputs = [make_gaussian(100_000, peer) for peer in range(2)]
        with cupy.cuda.Stream(non_blocking=True):
            tensor = cupy.asarray(inputs[comm.rank])
            gathered = comm.all_gather(tensor)
            comm.all_reduce(tensor, "fp16", accumulate="f32")
            assert_same_bits(tensor, compute_all_reduce(inputs, "fp16"))
            assert type(gathered) is cupy.ndarray
            assert_same_bits(gathered, np.concatenate(inputs))
        assert comm.gpu_routes()["all_reduce"][0] == "nccl"
        assert "torch" not in sys.modules

    run_job(run_rank, "openmpi", timeout=60)
