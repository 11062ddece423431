"""The `halfwire` command: parses its arguments and runs `doctor` or `bench`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .._core import FORMATS, HalfwireError, Policy, __version__
from .._libraries import require_module
from .doctor import run_doctor
from .sizes import parse_size


def parse_format(text: str) -> str:
    """Returns the canonical name of a format, such as "bf16" for "bfloat16"."""
    try:
        return Policy(text).default
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _parse_output_path(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"the parent directory of {text} does not exist")
    return Path(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("halfwire", description="Compressed gradient collectives.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    doctor_parser = subparsers.add_parser(
        "doctor", help="show libraries and routes; under a launcher, also check an allreduce"
    )
    bench_parser = subparsers.add_parser(
        "bench", help="time allreduce by size and format, under a launcher"
    )
    for subparser in (doctor_parser, bench_parser):
        add_argument = subparser.add_argument
        add_argument(
            "--backend", type=str.lower, choices=("mpi", "torch"), help="default: the launcher's"
        )
        add_argument(
            "--timeout", type=float, default=120.0, help="seconds to wait for the other ranks"
        )
    add_argument = bench_parser.add_argument
    default_sizes = [4096 << shift for shift in range(0, 17, 2)]
    add_argument(
        "--sizes",
        type=parse_size,
        nargs="+",
        default=default_sizes,
        help="f32 bytes (default: 4K to 256M)",
    )
    add_argument("--formats", type=parse_format, nargs="+", choices=FORMATS, default=FORMATS)
    add_argument("--accumulate", type=str.lower, choices=("auto", "f32", "wire"), default="auto")
    add_argument(
        "--device",
        type=str.lower,
        choices=("cpu", "cuda"),
        help="default: cuda if torch or CuPy sees a GPU",
    )
    add_argument("--seconds", type=float, default=0.3, help="time to spend on each row")
    add_argument("--json", type=_parse_output_path, metavar="FILE", help="write the rows as JSON")
    add_argument(
        "--plot",
        type=_parse_output_path,
        metavar="FILE",
        help="plot the speed-ups (.png, .svg, .pdf)",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            return run_doctor(options.backend, options.timeout)
        require_module("numpy", "bench", "halfwire bench")
        from .bench import run_bench

        return run_bench(options)
    except (HalfwireError, ValueError) as error:
        print(f"halfwire {options.command}: {error}", file=sys.stderr)
        return 1
