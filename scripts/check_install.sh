#!/usr/bin/env bash
# Installs halfwire by every supported method, outside the checkout, and runs an allreduce.
# Usage: check_install.sh WHEEL, with maturin on the PATH. The git installs use the last commit.
set -euo pipefail

wheel=$(realpath "$1")
repository=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

# These builds check the packaging, not the speed, so they are unoptimised and share dependencies.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$repository/target}/install
export MATURIN_PEP517_ARGS="--profile dev"
unset PYTHONPATH

check_pip_install() {
    echo "== pip install $1"
    rm -rf venv
    python3 -m venv venv
    PATH=$2 venv/bin/pip install --quiet --no-cache-dir "$1"
    PATH=/nonexistent venv/bin/python "$repository/scripts/installed/without_extras.py"
    PATH=/nonexistent venv/bin/halfwire doctor >/dev/null
    venv/bin/pip install --quiet numpy
    PATH=/nonexistent venv/bin/python "$repository/scripts/installed/all_reduce.py"
}

check_cargo_add() {
    echo "== cargo add halfwire $*"
    rm -rf trainer
    cargo new --quiet --vcs none trainer
    cp "$repository/scripts/installed/all_reduce.rs" trainer/src/main.rs
    (cd trainer && cargo add --quiet halfwire "$@" && cargo run --quiet)
}

[[ $wheel == *-cp310-abi3-manylinux_2_28_* ]] || { echo "unexpected tags: $wheel" >&2; exit 1; }
check_pip_install "$wheel" /nonexistent

echo "== the wheel's extras, with MPI from PyPI"
venv/bin/pip install --quiet "$wheel[mpi,bench]" mpich
venv/bin/mpiexec -n 2 venv/bin/halfwire doctor >/dev/null

# An sdist's files have a fixed, old mtime, so cargo would treat an earlier run's build as fresh.
(cd "$repository" && cargo clean --quiet --package halfwire --package halfwire-python)
(cd "$repository" && maturin sdist --out "$work_directory/sdist")
check_pip_install "$(echo "$work_directory"/sdist/*.tar.gz)" "$PATH"
check_pip_install "git+file://$repository" "$PATH"

check_cargo_add --git "file://$repository"
echo "== together with another CUDA version of cudarc"
(cd trainer && cargo add --quiet halfwire --no-default-features &&
    cargo add --quiet cudarc@0.19 --no-default-features --features cuda-13000 && cargo run --quiet)
rm -rf "$CARGO_TARGET_DIR/package"
(cd "$repository" && cargo package --quiet --package halfwire --no-verify --allow-dirty)
tar -xzf "$CARGO_TARGET_DIR"/package/halfwire-*.crate
check_cargo_add --path "$work_directory"/halfwire-*
echo "all installation methods work"
