"""Packs the GPU tests and benchmarks for a machine without Rust.

Usage: gpu_pack.py WHEEL OUTPUT_DIRECTORY

The Rust programs use MPI if MPICC names a compiler wrapper, which must belong to the target
machine's MPI implementation.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
# By cargo's target kind. All other executables are tests.
SUBDIRECTORIES = {"example": "examples", "bench": "benches"}


def pack_rust_executables(output_directory: Path) -> None:
    command = ["cargo", "build", "--release", "--package", "halfwire"]
    command += ["--tests", "--examples", "--benches", "--message-format=json-render-diagnostics"]
    environment = dict(os.environ)
    if "MPICC" in environment:
        command += ["--features", "mpi"]
        # rsmpi does not rebuild when MPICC changes, so do not share `make test`'s MPICH build.
        environment.setdefault("CARGO_TARGET_DIR", "target/gpu-pack")
    messages = subprocess.check_output(command, cwd=REPOSITORY, env=environment, text=True)
    for message in map(json.loads, messages.splitlines()):
        if executable := message.get("executable"):
            target = message["target"]
            subdirectory = SUBDIRECTORIES.get(target["kind"][0], "tests")
            packed_path = output_directory / subdirectory / target["name"]
            packed_path.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["strip", "-o", packed_path, executable], check=True)


def main(wheel: str, destination: str) -> None:
    output_directory = Path(destination)
    shutil.rmtree(output_directory, ignore_errors=True)
    pack_rust_executables(output_directory / "rust")
    ignore = shutil.ignore_patterns("*.rs", "__pycache__")
    for name in ("tests/python", "benches", "examples", "docs"):
        shutil.copytree(REPOSITORY / name, output_directory / name, ignore=ignore)
    shutil.copy(REPOSITORY / "pyproject.toml", output_directory)
    shutil.copy(REPOSITORY / "scripts/gpu_run.sh", output_directory / "run")
    shutil.copy(wheel, output_directory)
    total_bytes = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
    print(
        f"{output_directory}: {total_bytes / 2**20:.0f} MiB; "
        f"start {output_directory}/run on the GPU machine"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
