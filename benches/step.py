"""Times whole training steps: halfwire's wrappers against PyTorch's own compression to bf16.

    python benches/step.py resnet50 gpt2 --spawn 2        # separate processes; reports memory
    python benches/step.py small-mlp --spawn 2 --schemes optimizer:fp16 --steps 1000   # growth
    benches/shaped_link.sh 1gbit torch python benches/step.py mlp --overlap \
        --schemes ddp:bf16-hook optimizer:fp16 optimizer:int8 optimizer:int4
    python benches/step.py gpt2 --spawn 2 --schemes fsdp:bf16-reduce fsdp:fp16

A time is the slowest rank's median, host time included. GPU memory is the driver's count, per rank.
Each row checks a reduced gradient against the f64 mean, and that replicas' weights are equal.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from step_models import MODELS
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import halfwire
from halfwire.torch import DistributedOptimizer, check_in_sync, compress_ddp, compress_fsdp

# A scheme is "wrapper:format". The wrappers are DistributedOptimizer, compress_ddp and
# compress_fsdp, and their baselines are DDP's bf16 hook and FSDP2's reduce_dtype.
BASELINES = {"optimizer": "ddp:bf16-hook", "ddp": "ddp:bf16-hook", "fsdp": "fsdp:bf16-reduce"}
SCHEMES = [
    *dict.fromkeys(BASELINES.values()),
    *(f"{wrapper}:{name}" for wrapper in BASELINES for name in halfwire.FORMATS),
]
ERROR_BOUNDS = {"none": 1e-5, "fp16": 1e-3, "int8": 3e-2, "fp8": 6e-2, "int4": 0.4}
WARM_UP_STEPS = 4
MIB = 2**20


def make_sgd(model: nn.Module) -> torch.optim.Optimizer:
    is_sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    # Fused SGD does not support DTensor.
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=not is_sharded or None)


def all_reduce_max(value: float) -> float:
    values = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def synchronize_ranks() -> None:
    """A barrier over gloo, which enqueues no GPU work."""
    all_reduce_max(0)


def time_median_ms(call: Callable[[], object], repeat_count: int, device: torch.device) -> float:
    samples = []
    synchronize_ranks()
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start_time)
    return all_reduce_max(statistics.median(samples)) * 1e3


def measure_memory_mib(device: torch.device) -> tuple[float, float]:
    """Returns GPU and host memory. torch's allocator frees nothing, so the first is the peak."""
    synchronize_ranks()
    gpu_bytes = 0.0
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        ranks_per_gpu = max(local_rank_count / torch.cuda.device_count(), 1)
        gpu_bytes = (total_bytes - free_bytes) / ranks_per_gpu
    return all_reduce_max(gpu_bytes) / MIB, all_reduce_max(psutil.Process().memory_info().rss) / MIB


def measure_gradient_error(model: nn.Module, run_backward: Callable[[], None]) -> float:
    """Returns the relative L2 error of one large reduced gradient against the f64 mean."""
    candidates = [
        (name, parameter)
        for name, parameter in model.named_parameters()
        if parameter.numel() <= 2**22
    ]
    name, parameter = max(candidates, key=lambda item: item[1].numel())
    module_name, _, attribute = name.rpartition(".")
    local_gradients: list[Tensor] = []

    def register_gradient_hook(module: nn.Module, *_: object) -> None:
        # Under FSDP the unsharded parameter exists only while the module runs.
        unsharded = getattr(module, attribute)
        handles.append(
            unsharded.register_hook(
                lambda gradient: local_gradients.append(gradient.double().cpu().contiguous())
            )
        )

    handles = [model.get_submodule(module_name).register_forward_pre_hook(register_gradient_hook)]
    run_backward()
    for handle in handles:
        handle.remove()
    dist.all_reduce(local_gradients[0])
    mean = local_gradients[0] / dist.get_world_size()
    grad = parameter.grad
    assert grad is not None
    grad = grad.full_tensor() if isinstance(grad, DTensor) else grad
    return all_reduce_max(float((grad.cpu() - mean).norm() / mean.norm()))


def apply_fsdp(model: nn.Module, device: torch.device, compression: str) -> None:
    """Makes each large block a separate FSDP2 parameter group."""
    model.to(memory_format=torch.contiguous_format)
    containers = (
        module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList)
    )
    blocks = [
        block
        for module in containers
        for block in module
        if sum(map(Tensor.numel, block.parameters())) >= 2**16
    ]
    uses_halfwire = compression in halfwire.FORMATS
    precision = MixedPrecisionPolicy(reduce_dtype=None if uses_halfwire else torch.bfloat16)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in [*reversed(blocks), model]:
        fully_shard(block, mesh=mesh, mp_policy=precision)
    if uses_halfwire:
        compress_fsdp(model, compression)


def measure_overlap(
    optimizer: DistributedOptimizer,
    run_compute: Callable[[], None],
    repeat_count: int,
    device: torch.device,
) -> dict[str, float]:
    """Times compute and transfer separately, and the transfer concurrently with a Python loop."""
    grads = [parameter.grad.flatten() for parameter in optimizer.param_groups[0]["params"]]

    def run_transfer(concurrent_call: Callable[[], object] = lambda: None) -> None:
        work = optimizer.comm.all_reduce(grads, optimizer.policy.default, async_op=True)
        concurrent_call()
        work.wait()

    def run_python_loop(iteration_count: int) -> None:
        for _ in range(iteration_count):
            pass

    times = {"transfer": time_median_ms(run_transfer, repeat_count, device)}
    iteration_count = int(
        10**6 * times["transfer"] / time_median_ms(lambda: run_python_loop(10**6), 3, device)
    )
    times["python"] = time_median_ms(lambda: run_python_loop(iteration_count), repeat_count, device)
    times["transfer with python"] = time_median_ms(
        lambda: run_transfer(lambda: run_python_loop(iteration_count)), repeat_count, device
    )
    with optimizer.no_sync():
        times["compute"] = time_median_ms(run_compute, repeat_count, device)
    return times


def benchmark_scheme(
    model_name: str, scheme: str, args: argparse.Namespace, device: torch.device
) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(dist.get_rank())
    with device:
        model, compute_loss = MODELS[model_name](args.batch)
    wrapper, compression = scheme.split(":")
    if wrapper == "fsdp":
        apply_fsdp(model, device, compression)
    inner_optimizer = make_sgd(model)
    wrapped_model = model
    optimizer = inner_optimizer
    if wrapper == "optimizer":
        options = {"bucket_mb": args.bucket_mb} if args.bucket_mb else {}
        optimizer = DistributedOptimizer(inner_optimizer, model, compression, **options)
    elif wrapper == "ddp":
        # These options minimize DDP's memory, and limit it to what DistributedOptimizer does.
        wrapped_model = DistributedDataParallel(
            model,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            bucket_cap_mb=args.bucket_mb,
        )
        if scheme == BASELINES[wrapper]:
            wrapped_model.register_comm_hook(None, bf16_compress_hook)
        else:
            compress_ddp(wrapped_model, compression)

    def run_backward() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = compute_loss(wrapped_model)
        loss.backward()

    def run_step(step_optimizer: torch.optim.Optimizer = optimizer) -> None:
        run_backward()
        step_optimizer.step()

    time_median_ms(run_step, WARM_UP_STEPS, device)
    initial_gpu_mib, initial_host_mib = measure_memory_mib(device)
    row: dict[str, Any] = {"model": model_name, "scheme": scheme}
    row["ms"] = time_median_ms(run_step, args.steps, device)
    gpu_mib, host_mib = measure_memory_mib(device)
    row |= {
        "gpu": gpu_mib,
        "gpu growth": gpu_mib - initial_gpu_mib,
        "host growth": host_mib - initial_host_mib,
    }

    row["error"] = measure_gradient_error(model, run_backward)
    if not row["error"] < ERROR_BOUNDS.get(compression, 1e-2):
        raise SystemExit(f"wrong result: {row}")
    if wrapper != "fsdp":
        check_in_sync(model)
    if args.overlap and isinstance(optimizer, DistributedOptimizer):
        local_optimizer = make_sgd(model)  # Stepping the wrapped optimizer would reduce.
        row["overlap"] = measure_overlap(
            optimizer, lambda: run_step(local_optimizer), args.steps, device
        )
    return row


def run_rank(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns the rows on rank 0."""
    if "RANK" not in os.environ:  # Under mpirun, the baselines still need a process group.
        comm = halfwire.init()
        os.environ.update(RANK=str(comm.rank), WORLD_SIZE=str(comm.size))
        os.environ["LOCAL_RANK"] = str(comm.local_rank)
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "29500")
    device = torch.device("cpu")
    if torch.cuda.is_available() and not args.cpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    rows = [
        benchmark_scheme(name, scheme, args, device)
        for name in args.models
        for scheme in args.schemes
    ]
    rank = dist.get_rank()
    dist.destroy_process_group()
    return rows if rank == 0 else []


def spawn_ranks(scheme: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Measures one scheme on new processes, so that no other scheme's memory is counted."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={args.spawn}"]
    if args.spawn > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if their NCCL_HOSTID values differ.
        unique_host_script = 'NCCL_HOSTID=$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"'
        command += ["sh", "-c", unique_host_script, "sh"]
    command += [sys.executable, __file__, *args.models, "--schemes", scheme, "--json"]
    command.append(f"--steps={args.steps}")
    if args.bucket_mb:
        command.append(f"--bucket-mb={args.bucket_mb}")
    if args.batch:
        command.append(f"--batch={args.batch}")
    if args.cpu:
        command.append("--cpu")
    if args.overlap:
        command.append("--overlap")
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    output = subprocess.check_output(command, env=environment, text=True)
    (line,) = (line for line in output.splitlines() if line.startswith("[{"))
    return list(json.loads(line))


def print_results(rows: list[dict[str, Any]], has_separate_processes: bool) -> None:
    print(f"{'model':10}{'scheme':18}{'ms':>9}{'speed-up':>10}{'error':>10}{'GPU MiB':>9}", end="")
    print("  growth in MiB (GPU, host)")
    ms_by_case = {(row["model"], row["scheme"]): row["ms"] for row in rows}
    for row in rows:
        baseline_ms = ms_by_case.get((row["model"], BASELINES[row["scheme"].split(":")[0]]))
        speedup = f"{baseline_ms / row['ms']:.2f}" if baseline_ms else "-"
        gpu_mib = f"{row['gpu']:.0f}" if has_separate_processes and row["gpu"] else "-"
        print(
            f"{row['model']:10}{row['scheme']:18}{row['ms']:9.1f}{speedup:>10}{row['error']:10.1e}"
            f"{gpu_mib:>9}  {row['gpu growth']:+.0f}, {row['host growth']:+.0f}"
        )
        if times := row.get("overlap"):
            print(
                f"    compute {times['compute']:.0f} + transfer {times['transfer']:.0f} ms "
                f"take {row['ms']:.0f} together; Python {times['python']:.0f} + transfer "
                f"take {times['transfer with python']:.0f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument(
        "--schemes",
        nargs="+",
        choices=SCHEMES,
        default=[BASELINES["ddp"], "optimizer:fp16", "ddp:fp16"],
    )
    parser.add_argument("--spawn", type=int, metavar="RANKS", help="start the ranks on this host")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, help="per rank")
    parser.add_argument("--bucket-mb", type=float, help="overrides each scheme's default")
    parser.add_argument(
        "--overlap", action="store_true", help="time compute and transfer separately"
    )
    parser.add_argument("--cpu", action="store_true", help="do not use a GPU")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.spawn:
        rows = [row for scheme in args.schemes for row in spawn_ranks(scheme, args)]
        rows.sort(key=lambda row: args.models.index(row["model"]))
    else:
        rows = run_rank(args)
    if rows and args.json:
        print(json.dumps(rows))
    elif rows:
        print_results(rows, has_separate_processes=bool(args.spawn))


if __name__ == "__main__":
    main()
