"""The route of GPU tensors: its configuration, and the fallback from NCCL."""

import os

import numpy as np
import pytest

import halfwire
from harness import parametrize_worlds, run_job
from harness.arrays import copy_to_device


@pytest.mark.parametrize(
    "name", ["OPERATIONS", "ALLREDUCE", "ALL_REDUCE", "ALLGATHER", "REDUCESCATTER", "BROADCAST"]
)
def test_invalid_route_variable_is_named_in_init_error(name, monkeypatch):
    monkeypatch.setenv(f"HALFWIRE_GPU_{name}", "UCX")
    with pytest.raises(
        (ValueError, halfwire.HalfwireError), match=f"(?i)HALFWIRE_GPU_{name}.*HOST"
    ):
        halfwire.init()


@pytest.mark.parametrize("operation", ["all_reduce", "all_gather", "reduce_scatter", "send_recv"])
def test_operation_names_work_with_and_without_underscore(operation, monkeypatch):
    def get_route(**settings):
        with halfwire.init(**settings) as comm:
            return comm.gpu_routes()[operation]

    keys = [operation.replace("_", ""), operation]
    variables = [f"HALFWIRE_GPU_{key.upper()}" for key in keys]
    for key, variable in zip(keys, variables, strict=True):
        assert get_route(gpu_operations={key: "host"}) == ("host", "gpu_operations=HOST")
        with monkeypatch.context() as patch:
            patch.setenv(variable, " host ")
            assert get_route() == ("host", f"{variable}=HOST")
    monkeypatch.setenv(variables[0], "host")
    monkeypatch.setenv(variables[1], "HOST")
    assert get_route()[0] == "host"
    monkeypatch.setenv(variables[1], "auto")
    with pytest.raises(ValueError, match=f"{variables[0]}=HOST.*{variables[1]}=AUTO"):
        halfwire.init()


@parametrize_worlds("mpich:2")
def test_gpu_operations_overrides_environment_variables(pool):
    def run_rank(rank):
        from unittest import mock

        variables = {"HALFWIRE_GPU_OPERATIONS": "Host", "HALFWIRE_GPU_ALLGATHER": "mpi"}
        with mock.patch.dict(os.environ, variables):
            routes = rank.connect(gpu_operations={"all_reduce": "MPI"}).gpu_routes()
        assert routes["broadcast"] == ("mpi", "HALFWIRE_GPU_OPERATIONS=HOST")
        assert routes["all_gather"] == ("mpi", "HALFWIRE_GPU_ALLGATHER=MPI")
        assert routes["all_reduce"] == ("mpi", "gpu_operations=MPI")

    pool.run(run_rank)


@parametrize_worlds("gloo:2")
def test_unavailable_explicit_route_raises(pool):
    def run_rank(rank):
        with pytest.raises((ValueError, halfwire.HalfwireError), match="(?i)mpi"):
            rank.connect(gpu_operations="mpi")

    pool.run(run_rank)


@parametrize_worlds("gloo:2", "mpich:2")
def test_route_mismatch_raises_on_all_ranks(pool):
    def run_rank(rank):
        with pytest.raises(halfwire.MismatchError, match="(?i)host"):
            rank.connect(gpu_operations=["host", "auto"][rank.rank])

    pool.run(run_rank)


@parametrize_worlds("nccl_mpi:2")
def test_routes_are_selected_per_operation(pool):
    def run_rank(rank):
        comm = rank.connect(gpu_operations={"all": "nccl", "all_gather": "mpi"})
        tensor = copy_to_device(np.float32([rank.rank]), "cuda")
        gathered = comm.all_gather(tensor)
        comm.all_reduce(gathered, "fp16", op="sum")
        assert comm.all_gather(gathered).tolist() == [0, 2, 0, 2]
        assert [comm.gpu_routes()[op][0] for op in ("all_reduce", "all_gather")] == ["nccl", "mpi"]

    pool.run(run_rank)


@pytest.mark.gpu
def test_ranks_sharing_a_gpu_all_fall_back_with_one_warning():
    def run_rank():
        comm = halfwire.init(timeout=30)
        tensor = copy_to_device(np.float32([comm.rank]), "cuda")
        comm.all_reduce(tensor, "fp16")
        comm.all_reduce(tensor, "fp16")
        assert float(tensor[0]) == 0.5
        route, reason = comm.gpu_routes()["all_reduce"]
        assert route != "nccl" and "GPU" in reason
        with pytest.raises(halfwire.HalfwireError, match="NCCL"):
            halfwire.init(timeout=30, gpu_operations="nccl").all_reduce(tensor, "fp16")

    output = run_job(run_rank, "subprocess", env={"NCCL_HOSTID": "shared"}, timeout=60).output
    assert len([line for line in output.splitlines() if "NCCL" in line and "GPU" in line]) == 1


@pytest.mark.gpu
def test_all_ranks_fall_back_when_nccl_init_fails_on_one():
    def run_rank():
        comm = halfwire.init(timeout=40)
        if comm.rank == 1:
            os.environ["NCCL_SOCKET_IFNAME"] = "=missing"
        tensor = copy_to_device(np.float32([comm.rank]), "cuda")
        comm.all_reduce(tensor, "fp16")
        route, reason = comm.gpu_routes()["all_reduce"]
        assert float(tensor[0]) == 0.5 and route == "host" and "on rank 1" in reason

    run_job(run_rank, "subprocess", timeout=60)


@pytest.mark.gpu
def test_all_ranks_fall_back_when_nccl_is_non_blocking():
    def run_rank():
        comm = halfwire.init(timeout=40)
        tensor = copy_to_device(np.float32([1]), "cuda")
        comm.all_reduce(tensor, "fp16", op="sum")
        route, reason = comm.gpu_routes()["all_reduce"]
        assert float(tensor[0]) == 2 and route == "host" and "NCCL_COMM_BLOCKING=0" in reason

    run_job(run_rank, "subprocess", env={"NCCL_COMM_BLOCKING": 0}, timeout=60)
