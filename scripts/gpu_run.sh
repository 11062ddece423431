#!/usr/bin/env bash
# Runs the packed GPU tests and benchmarks. A missing GPU is a failure, not a skip.
#
#   run [PART...]   doctor, rust, examples, python (the default four); sanitizer, large,
#                   and the benchmarks: passes, collectives, steps, channels, growth
#
# LIMIT is each command's timeout in seconds, PYTEST_ARGS goes to pytest, and the full logs go
# to $OUT. It needs Python with torch, mpi4py, ml_dtypes, psutil, cloudpickle and pytest-xdist.
set -uo pipefail
cd "$(dirname "$0")"

log_directory=${OUT:-$PWD/logs}
site_directory=$(mktemp -d)
trap 'rm -rf "$site_directory"' EXIT
mkdir -p "$log_directory"
python3 -m zipfile -e halfwire-*.whl "$site_directory"

export PYTHONPATH=$site_directory HALFWIRE_REQUIRE_GPU=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
read -ra pytest_args <<<"${PYTEST_ARGS:-}"
failed_steps=()

run_step() {
    local name=$1
    local log_file=$log_directory/$name.log
    local start_seconds=$SECONDS
    local status=ok
    local line_count=3
    shift
    # On SIGINT, pytest kills its ranks and reports the failures so far.
    if ! timeout --signal INT --kill-after 10 "${LIMIT:-480}" "$@" >"$log_file" 2>&1; then
        status=FAILED
        line_count=40
        failed_steps+=("$name")
    fi
    echo "== $name: $status in $((SECONDS - start_seconds)) s"
    tail -n "$line_count" "$log_file" | cut -c 1-240
}

# NCCL lets ranks share a GPU only if their NCCL_HOSTID values differ.
run_collectives() {
    run_step "$1" mpiexec --oversubscribe --bind-to none -n "$2" \
        sh -c 'NCCL_HOSTID=$$ exec python3 benches/collectives.py --device cuda "$@"' sh "${@:3}"
}

(($#)) || set -- doctor rust examples python
for part; do
    case $part in
    doctor) run_step doctor env HALFWIRE_GPU_OPERATIONS=NCCL python3 -m halfwire doctor ;;
    rust)
        # Concurrent tests would share the GPU's time slices and exceed the tests' time limits.
        for program in rust/tests/*; do
            run_step "rust-${program##*/}" "$program" --ignored gpu --test-threads 1
        done
        ;;
    examples)
        run_step train rust/examples/train
        run_step trainer-by-hand sh -c 'NCCL_HOSTID=0 "$0" 0 2 "$1" &
            NCCL_HOSTID=1 "$0" 1 2 "$1" && wait $!' rust/examples/cuda_trainer "$site_directory/id"
        run_step trainer-by-mpi mpiexec -n 2 sh -c 'NCCL_HOSTID=$$ exec rust/examples/cuda_trainer'
        ;;
    sanitizer)
        run_step sanitizer compute-sanitizer --error-exitcode 1 rust/tests/halfwire --ignored gpu
        ;;
    python)
        run_step python python3 -m pytest -q --durations 10 -m "gpu and not large" \
            -n 4 --dist loadgroup "${pytest_args[@]}"
        ;;
    large) run_step large python3 -m pytest -q -m "gpu and large" "${pytest_args[@]}" ;;
    passes) run_step passes python3 benches/gpu_passes.py ;;
    collectives)
        run_collectives allreduce 4 allreduce --sizes 512M --formats fp16 int8 int4
        run_collectives operations 2 operations --formats none fp16 int8 --seconds 0.2
        run_collectives gather 4 gather --seconds 0.3
        run_collectives small 2 small --formats fp16 int8 --seconds 0.2
        ;;
    steps)
        run_step steps python3 benches/step.py resnet50 gpt2 --spawn 2 --overlap \
            --schemes ddp:bf16-hook optimizer:fp16 ddp:fp16
        run_step sharded python3 benches/step.py gpt2 --spawn 2 --steps 10 \
            --schemes fsdp:bf16-reduce fsdp:fp16
        ;;
    channels)
        # Gives the baselines as many NCCL channels as halfwire requests.
        NCCL_MIN_NCHANNELS=4 run_collectives channels 4 allreduce --sizes 512M \
            --formats fp16 int8 int4
        NCCL_MIN_NCHANNELS=4 run_step channels-steps python3 benches/step.py resnet50 gpt2 \
            --spawn 2 --schemes ddp:bf16-hook optimizer:fp16
        ;;
    growth)
        run_step growth python3 benches/step.py resnet50 gpt2 --spawn 2 --steps 1000 \
            --schemes optimizer:fp16
        ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
done
((${#failed_steps[@]} == 0)) || { echo "failed: ${failed_steps[*]}"; exit 1; }
