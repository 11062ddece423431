"""Times halfwire's collectives against uncompressed baselines, and validates every result.

    mpirun -n 2 python benches/collectives.py allreduce     # 25 and 256 MiB, every format
    mpirun -n 2 python benches/collectives.py small         # 4 KiB to 1 MiB
    mpirun -n 2 python benches/collectives.py operations    # the other collectives
    mpirun -n 2 python benches/collectives.py scaling       # time per tensor; the signature check
    mpirun -n 4 python benches/collectives.py gather --device cuda    # the three gather routes

The baseline is mpi4py for CPU tensors under mpirun, and torch.distributed otherwise. The calls of a
table are interleaved in one run. Each time is the slowest rank's median, with host time included.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

import halfwire
from halfwire._cli.array_library import ArrayLibrary
from halfwire._cli.bench import describe_break_even, find_break_even_size
from halfwire._cli.measure import SyntheticGradients, ValidationResult
from halfwire._cli.sizes import format_size, parse_size
from halfwire._cli.timing import time_interleaved


@dataclass
class BenchmarkCase:
    """A call to time, and the function that validates its return value."""

    call: Callable[[], Any]
    validate: Callable[[Any], ValidationResult]


class TorchBaseline:
    """torch.distributed's f32 collectives."""

    def __init__(self, device: str) -> None:
        self.name = "nccl" if device == "cuda" else "gloo"
        self.all_reduce = dist.all_reduce
        self.reduce_scatter = dist.reduce_scatter_tensor
        self.all_gather = dist.all_gather_into_tensor
        self.broadcast = partial(dist.broadcast, src=0)

    def sendrecv(
        self, send_buffer: torch.Tensor, destination: int, recv_buffer: torch.Tensor, source: int
    ) -> None:
        operations = [
            dist.P2POp(dist.isend, send_buffer, destination),
            dist.P2POp(dist.irecv, recv_buffer, source),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()


class MpiBaseline:
    """mpi4py's f32 collectives."""

    name = "mpi"

    def __init__(self) -> None:
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        self._world = world
        self.all_reduce = partial(world.Allreduce, MPI.IN_PLACE)
        self.reduce_scatter = lambda out, values: world.Reduce_scatter_block(values, out)
        self.all_gather = lambda out, values: world.Allgather(values, out)
        self.broadcast = world.Bcast

    def sendrecv(self, send_buffer: Any, destination: int, recv_buffer: Any, source: int) -> None:
        self._world.Sendrecv(send_buffer, destination, recvbuf=recv_buffer, source=source)


def init_torch_distributed(comm: halfwire.Communicator, device: str) -> None:
    store = None
    if comm.backend == "mpi":
        from mpi4py import MPI

        host = os.environ.get("MASTER_ADDR", "127.0.0.1")
        if comm.rank == 0:
            store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        address = MPI.COMM_WORLD.bcast(store and (host, store.port))
        store = store or dist.TCPStore(*address)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.size)


class BenchmarkRunner:
    """Each `benchmark_*` method prints one table, for `count` f32 values."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.comm = halfwire.init(timeout=120)
        self.library = ArrayLibrary.select_for_all_ranks(self.comm, options.device)
        init_torch_distributed(self.comm, options.device)
        use_mpi = self.comm.backend == "mpi" and options.device == "cpu"
        self.baseline = MpiBaseline() if use_mpi else TorchBaseline(options.device)
        self.all_passed = True

    def print_on_root(self, text: str) -> None:
        if self.comm.rank == 0:
            print(text, flush=True)

    def view_for_baseline(self, array: Any) -> Any:
        """Returns a view of `array` in the type that the baseline accepts with least overhead."""
        return array if isinstance(self.baseline, MpiBaseline) else torch.as_tensor(array)

    def run_cases(
        self,
        title: str,
        inputs: list[SyntheticGradients],
        baseline_cases: dict[str, BenchmarkCase],
        halfwire_cases: dict[str, BenchmarkCase],
    ) -> dict[str, float]:
        """Prints one table. Returns the speed-ups of `halfwire_cases` over the first baseline."""
        cases = baseline_cases | halfwire_cases
        calls = {name: case.call for name, case in cases.items()}
        seconds = time_interleaved(self.comm, self.library, calls, self.options.seconds)
        title = f"{title}, {format_size(4 * len(inputs[0].values))} per rank"
        speedup_headers = "".join(f"{'vs ' + baseline:>20}" for baseline in baseline_cases)
        self.print_on_root(
            f"\n{title:<34}{'time (us)':>12}{'error':>9}{'wrong':>6}{speedup_headers}"
        )
        for name, case in cases.items():
            for gradients in inputs:
                gradients.reset_values()
            validation = case.validate(case.call())
            self.all_passed &= validation.passed
            row = f"  {name:<32}{seconds[name] * 1e6:>12.1f}"
            row += f"{validation.error:>9.1e}{validation.wrong_count:>6}"
            for baseline in baseline_cases:
                row += f"{seconds[baseline] / seconds[name]:>19.2f}x"
            self.print_on_root(row + ("" if validation.passed else "  FAILED"))
        baseline_seconds = seconds[next(iter(baseline_cases))]
        return {name: baseline_seconds / seconds[name] for name in halfwire_cases}

    def compare_formats(
        self,
        title: str,
        inputs: list[SyntheticGradients],
        baseline_call: Callable[[], Any],
        halfwire_call: Callable[[str], Any],
        validate: Callable[[Any, str], ValidationResult],
        extra_baselines: dict[str, BenchmarkCase] | None = None,
        baseline_returns_sum: bool = False,
    ) -> dict[str, float]:
        """Runs `baseline_call`, and `halfwire_call` with each format of `--formats`."""
        # The division that turns the baseline's sum into a mean is not timed, in its favour.
        divisor = self.comm.size if baseline_returns_sum else 1
        f32_case = BenchmarkCase(baseline_call, lambda result: validate(result / divisor, "none"))
        baseline_cases = {f"{self.baseline.name} f32": f32_case, **(extra_baselines or {})}
        halfwire_cases = {
            format: BenchmarkCase(
                partial(halfwire_call, format),
                lambda result, format=format: validate(result, format),
            )
            for format in self.options.formats
        }
        return self.run_cases(title, inputs, baseline_cases, halfwire_cases)

    def benchmark_all_reduce(self, count: int, with_hook: bool = True) -> dict[str, float]:
        gradients = SyntheticGradients(self.comm, self.library, count)
        values = gradients.values
        # Repeated sums overflow, so the baseline has a separate array.
        sums = SyntheticGradients(self.comm, self.library, count)
        baseline_call = partial(self.baseline.all_reduce, self.view_for_baseline(sums.values))
        bucket = (torch.as_tensor(values),)
        hook_case = BenchmarkCase(
            bind_result(values, lambda: bf16_compress_hook(None, bucket).wait()),
            lambda result: gradients.validate_result(result, "bf16"),
        )
        return self.compare_formats(
            "all_reduce",
            [gradients, sums],
            bind_result(sums.values, baseline_call),
            bind_result(values, partial(self.comm.all_reduce, values)),
            gradients.validate_result,
            extra_baselines={"bf16 hook": hook_case} if with_hook else None,
            baseline_returns_sum=True,
        )

    def benchmark_reduce_scatter(self, count: int) -> None:
        comm = self.comm
        shard_length = count // comm.size
        gradients = SyntheticGradients(comm, self.library, shard_length * comm.size)
        out = self.library.empty(shard_length)
        baseline_call = partial(
            self.baseline.reduce_scatter,
            self.view_for_baseline(out),
            self.view_for_baseline(gradients.values),
        )
        self.compare_formats(
            "reduce_scatter",
            [gradients],
            bind_result(out, baseline_call),
            bind_result(out, partial(comm.reduce_scatter, gradients.values, out=out)),
            partial(gradients.validate_result, offset=shard_length * comm.rank),
            baseline_returns_sum=True,
        )

    def benchmark_all_gather(self, count: int) -> None:
        comm = self.comm
        shard_length = count // comm.size
        gradients = SyntheticGradients(comm, self.library, shard_length)
        row_counts = [shard_length] * comm.size

        def call_baseline() -> Any:
            # halfwire allocates its result, so the baseline does too.
            out = self.library.empty(shard_length * comm.size)
            self.baseline.all_gather(
                self.view_for_baseline(out), self.view_for_baseline(gradients.values)
            )
            return out

        self.compare_formats(
            "all_gather",
            [gradients],
            call_baseline,
            partial(comm.all_gather, gradients.values, rows=row_counts),
            partial(validate_gathered_rows, gradients, row_counts),
        )

    def benchmark_broadcast(self, count: int) -> None:
        gradients = SyntheticGradients(self.comm, self.library, count)
        values = gradients.values
        self.compare_formats(
            "broadcast",
            [gradients],
            bind_result(values, partial(self.baseline.broadcast, self.view_for_baseline(values))),
            bind_result(values, partial(self.comm.broadcast, values, 0)),
            partial(gradients.validate_result, source=0),
        )

    def benchmark_ring_exchange(self, count: int) -> None:
        comm = self.comm
        destination = (comm.rank + 1) % comm.size
        source = (comm.rank - 1) % comm.size
        gradients = SyntheticGradients(comm, self.library, count)
        out = self.library.empty(count)

        def call_halfwire(format: str) -> Any:
            with comm.group():
                comm.send(gradients.values, destination, format)
                comm.recv(out, source, format)
            return out

        def validate_and_clear(result: Any, format: str) -> ValidationResult:
            validation = gradients.validate_result(result, format, source=source)
            out[:] = 0
            return validation

        baseline_call = partial(
            self.baseline.sendrecv,
            self.view_for_baseline(gradients.values),
            destination,
            self.view_for_baseline(out),
            source,
        )
        self.compare_formats(
            "send and recv",
            [gradients],
            bind_result(out, baseline_call),
            call_halfwire,
            validate_and_clear,
        )

    def benchmark_tensor_counts(self, count: int) -> None:
        """Splits the values into up to 100,000 tensors. Empty ones time the signature check."""
        gradients = SyntheticGradients(self.comm, self.library, count)

        def make_case(tensor_count: int, values: Any) -> BenchmarkCase:
            offsets = [len(values) * index // tensor_count for index in range(tensor_count + 1)]
            tensors = {
                f"layer.{index}.weight": values[offsets[index] : offsets[index + 1]]
                for index in range(tensor_count)
            }
            source = None if len(values) else self.comm.rank
            return BenchmarkCase(
                bind_result(gradients.values, partial(self.comm.all_reduce, tensors, "fp16")),
                lambda result: gradients.validate_result(result, "fp16", source=source),
            )

        # halfwire imports a torch tensor faster than a NumPy array.
        values = torch.as_tensor(gradients.values)
        cases = {
            f"{tensor_count:,} tensors": make_case(tensor_count, values)
            for tensor_count in (161, 1000, 10_000, 100_000)
        }
        for tensor_count in (1, 161):
            cases[f"signature check of {tensor_count}"] = make_case(tensor_count, values[:0])
        self.run_cases("all_reduce", [gradients], {"1 tensor": make_case(1, values)}, cases)

    def benchmark_gather_routes(self, count: int) -> None:
        """Uncompressed: equal row counts, row counts that differ by one, and host staging."""
        comm = self.comm
        shard_length = count // comm.size
        gradients = SyntheticGradients(comm, self.library, shard_length)
        equal_counts = [shard_length] * comm.size
        ragged_counts = [shard_length - rank % 2 for rank in range(comm.size)]

        def make_case(case_comm: halfwire.Communicator, row_counts: list[int]) -> BenchmarkCase:
            local_rows = gradients.values[: row_counts[case_comm.rank]]
            return BenchmarkCase(
                partial(case_comm.all_gather, local_rows, rows=row_counts),
                lambda result: validate_gathered_rows(gradients, row_counts, result, "none"),
            )

        with halfwire.init(comm.backend, timeout=120, gpu_operations="host") as staged_comm:
            cases = {
                "ragged rows": make_case(comm, ragged_counts),
                f"staged by {comm.backend}": make_case(staged_comm, ragged_counts),
            }
            baseline_cases = {"equal rows": make_case(comm, equal_counts)}
            self.run_cases("all_gather", [gradients], baseline_cases, cases)


def bind_result(result: Any, call: Callable[..., object]) -> Callable[..., Any]:
    """Wraps `call`, which writes to `result` in place, so that it returns `result`."""

    def call_and_return(*arguments: object) -> Any:
        call(*arguments)
        return result

    return call_and_return


def validate_gathered_rows(
    gradients: SyntheticGradients, row_counts: list[int], result: Any, format: str
) -> ValidationResult:
    offsets = [sum(row_counts[:rank]) for rank in range(len(row_counts))]
    validations = [
        gradients.validate_result(result[offset : offset + row_count], format, source=rank)
        for rank, (offset, row_count) in enumerate(zip(offsets, row_counts, strict=True))
    ]
    errors, wrong_counts, passed = zip(*validations, strict=True)
    return ValidationResult(max(errors), sum(wrong_counts), all(passed))


def main() -> int:
    default_sizes = {
        "allreduce": "25M 256M",
        "small": "4K 16K 64K 256K 1M",
        "operations": "25M",
        "scaling": "25M",
        "gather": "1M 64M",
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=default_sizes)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--sizes", type=parse_size, nargs="+")
    parser.add_argument("--formats", nargs="+", choices=halfwire.FORMATS, default=halfwire.FORMATS)
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend on each row")
    options = parser.parse_args()
    sizes = options.sizes or [parse_size(size) for size in default_sizes[options.part].split()]

    runner = BenchmarkRunner(options)
    runner.print_on_root(
        f"{runner.comm.size} {options.device} ranks, backend {runner.comm.backend}"
    )
    if options.part == "small":
        speedups = {size: runner.benchmark_all_reduce(size // 4, with_hook=False) for size in sizes}
        runner.print_on_root("")
        for format in options.formats:
            break_even_size = find_break_even_size({size: speedups[size][format] for size in sizes})
            runner.print_on_root(f"{format} {describe_break_even(break_even_size)}")
    else:
        benchmarks = {
            "allreduce": [runner.benchmark_all_reduce],
            "operations": [
                runner.benchmark_reduce_scatter,
                runner.benchmark_all_gather,
                runner.benchmark_broadcast,
                runner.benchmark_ring_exchange,
            ],
            "scaling": [runner.benchmark_tensor_counts],
            "gather": [runner.benchmark_gather_routes],
        }[options.part]
        for size in sizes:
            for benchmark in benchmarks:
                benchmark(size // 4)
    runner.comm.close()
    dist.destroy_process_group()
    return 0 if runner.all_passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
