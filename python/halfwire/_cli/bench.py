"""`halfwire bench`: times allreduce by size and format, and reports the break-even sizes."""

import functools
import json
import sys
from argparse import Namespace
from dataclasses import asdict, dataclass
from pathlib import Path

from .._bootstrap.init import init
from .._core import Communicator, __version__
from .._libraries import require_module
from .array_library import ArrayLibrary
from .measure import SyntheticGradients
from .sizes import format_size
from .timing import time_interleaved

# A smaller speed-up is within the noise of a short run.
_MIN_SIGNIFICANT_SPEEDUP = 1.05

_HEADER = (
    f"{'size':>10} {'count':>11} {'format':>6} {'time':>11} {'algbw':>7} {'busbw':>7} "
    f"{'wrong':>6} {'wire':>10} {'error':>8} {'vs f32':>7}\n"
    f"{'':>29} {'(us)':>11} {'(GB/s)':>7} {'(GB/s)':>7} {'':>6} {'(sent)':>10}"
)


@dataclass
class ResultRow:
    """The measurements of one size and format. The field names are the keys of `--json`."""

    size: int
    count: int
    format: str
    seconds: float
    algbw: float
    busbw: float
    wrong: int
    wire_bytes: int
    error: float
    speedup: float
    passed: bool

    def __str__(self) -> str:
        return (
            f"{format_size(self.size):>10} {self.count:>11} {self.format:>6} "
            f"{self.seconds * 1e6:>11.1f} {self.algbw:>7.2f} {self.busbw:>7.2f} {self.wrong:>6} "
            f"{format_size(self.wire_bytes):>10} {self.error:>8.1e} {self.speedup:>6.2f}x"
            f"{'' if self.passed else '  FAILED'}"
        )


def run_bench(options: Namespace) -> int:
    """Returns the exit code."""
    if options.plot:
        require_module("matplotlib", "plots", "--plot")
    formats = list(dict.fromkeys(["none", *options.formats]))
    sizes = sorted(set(options.sizes))
    with init(options.backend, timeout=options.timeout) as comm:
        if comm.size == 1:
            raise ValueError(
                "at least 2 ranks are required; start it under a launcher, as in "
                "`mpirun -n 2 halfwire bench` or `torchrun --nproc-per-node 2 -m halfwire bench`"
            )
        library = ArrayLibrary.select_for_all_ranks(comm, options.device)
        is_root = comm.rank == 0
        if is_root:
            print(f"allreduce on {comm.size} {library.device} ranks, backend {comm.backend}")
            print(_HEADER, flush=True)
        rows: list[ResultRow] = []
        for index, size in enumerate(sizes):
            if is_root:
                print(f"[{index + 1}/{len(sizes)}] {format_size(size)}", end="\r", file=sys.stderr)
            rows += _measure_formats(comm, library, size // 4, formats, options)
            if is_root:
                print(*rows[-len(formats) :], sep="\n", flush=True)
        metadata = {
            "version": __version__,
            "ranks": comm.size,
            "device": library.device,
            "route": comm.gpu_routes()["all_reduce"][0]
            if library.device == "cuda"
            else comm.backend,
        }
    if is_root:
        _report_summary(rows, formats[1:], metadata, options)
    return 0 if all(row.passed for row in rows) else 1


def _measure_formats(
    comm: Communicator, library: ArrayLibrary, count: int, formats: list[str], options: Namespace
) -> list[ResultRow]:
    """Times and validates an allreduce of `count` f32 values in each of `formats`."""
    gradients = SyntheticGradients(comm, library, count)
    all_reduce = functools.partial(comm.all_reduce, gradients.values)
    # The baseline always uses "auto", which selects the transport's native f32 allreduce if any.
    calls = {
        format: functools.partial(
            all_reduce, format, "mean", "auto" if format == "none" else options.accumulate
        )
        for format in formats
    }
    seconds_by_format = time_interleaved(comm, library, calls, options.seconds)
    rows = []
    for format, seconds in seconds_by_format.items():
        gradients.reset_values()
        initial_wire_bytes = comm.stats().wire_bytes
        calls[format]()
        comm.wait()
        wire_bytes = comm.stats().wire_bytes - initial_wire_bytes
        validation = gradients.validate_result(gradients.values, format)
        algbw = 4 * count / seconds / 1e9
        rows.append(
            ResultRow(
                size=4 * count,
                count=count,
                format=format,
                seconds=seconds,
                algbw=algbw,
                busbw=algbw * 2 * (comm.size - 1) / comm.size,
                wrong=validation.wrong_count,
                wire_bytes=wire_bytes,
                error=validation.error,
                speedup=seconds_by_format["none"] / seconds,
                passed=validation.passed,
            )
        )
    return rows


def find_break_even_size(speedup_by_size: dict[int, float]) -> int | None:
    """Returns the smallest size at and above which every speed-up is significant."""
    break_even_size = None
    for size in sorted(speedup_by_size, reverse=True):
        if speedup_by_size[size] < _MIN_SIGNIFICANT_SPEEDUP:
            break
        break_even_size = size
    return break_even_size


def describe_break_even(size: int | None) -> str:
    return f"is faster than f32 from {format_size(size)}" if size else "is not faster than f32"


def _report_summary(
    rows: list[ResultRow], formats: list[str], metadata: dict[str, object], options: Namespace
) -> None:
    """Prints the break-even sizes, and writes the files of `--json` and `--plot`."""
    speedups = {
        format: {row.size: row.speedup for row in rows if row.format == format}
        for format in formats
    }
    break_even_sizes = {format: find_break_even_size(speedups[format]) for format in formats}
    max_size = rows[-1].size
    print(f"\nover {metadata['route']}:")
    for format, size in break_even_sizes.items():
        speedup_at_max_size = f"{speedups[format][max_size]:.2f}x at {format_size(max_size)}"
        print(f"  {format} {describe_break_even(size)} ({speedup_at_max_size})")
    if options.json:
        results = {**metadata, "rows": [asdict(row) for row in rows], "pays_from": break_even_sizes}
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    if options.plot:
        title = "allreduce on {ranks} {device} ranks over {route}".format(**metadata)
        _plot_speedups(speedups, title, options.plot)


def _plot_speedups(speedups: dict[str, dict[int, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="grey", linewidth=1, label="f32")
    for format, speedup_by_size in speedups.items():
        axes.plot(list(speedup_by_size), list(speedup_by_size.values()), marker="o", label=format)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda size, _: format_size(int(size)))
    axes.set(title=title, xlabel="f32 size", ylabel="speed-up over f32", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=150)
