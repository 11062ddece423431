#!/usr/bin/env bash
# Runs a command on two ranks that are connected only by a link limited to RATE.
#
#   benches/shaped_link.sh 1gbit mpi python benches/collectives.py allreduce --sizes 25M
#   benches/shaped_link.sh 10gbit torch python -m halfwire bench
#
# Each rank gets its own network namespace. It needs root and iproute2; "mpi" needs MPICH's
# mpiexec on the PATH, and "torch" sets the variables that torchrun would.
set -euo pipefail

if (($# < 3)) || [[ $2 != mpi && $2 != torch ]]; then
    echo "usage: $0 RATE mpi|torch COMMAND..." >&2
    exit 2
fi
rate=$1
launcher=$2
shift 2

namespaces=("halfwire-$$-0" "halfwire-$$-1")
trap 'ip netns delete "${namespaces[0]}"; ip netns delete "${namespaces[1]}"' EXIT
ip netns add "${namespaces[0]}"
ip netns add "${namespaces[1]}"
ip link add wire netns "${namespaces[0]}" type veth peer name wire netns "${namespaces[1]}"

# tbf's token bucket must hold the bytes of one timer tick, or the link stays below its rate.
[[ $rate == 1gbit || $rate == *mbit ]] && burst=256kb || burst=2mb
for rank in 0 1; do
    ip -n "${namespaces[rank]}" address add "10.77.0.$((rank + 1))/24" dev wire
    ip -n "${namespaces[rank]}" link set lo up
    ip -n "${namespaces[rank]}" link set wire up
    tc -n "${namespaces[rank]}" qdisc add dev wire root tbf rate "$rate" burst $burst latency 20ms
done
for namespace in "${namespaces[@]}"; do
    until [[ $(ip -n "$namespace" link show wire) == *"state UP"* ]]; do sleep 0.1; done
done

export MASTER_ADDR=10.77.0.1 GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1
# With rank 0's host name, halfwire would bypass the link through shared memory.
rank_1_prefix=(ip netns exec "${namespaces[1]}" env HALFWIRE_HOST="${namespaces[1]}")
if [[ $launcher == mpi ]]; then
    # Otherwise MPICH detects a single host and bypasses the link through shared memory.
    export MPIR_CVAR_NOLOCAL=1 UCX_TLS=tcp,self UCX_NET_DEVICES=wire FI_PROVIDER=tcp
    ip netns exec "${namespaces[0]}" mpiexec -launcher fork -localhost 127.0.0.1 \
        -n 1 "$@" : -n 1 "${rank_1_prefix[@]}" "$@"
else
    export MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_RANK=0
    RANK=1 "${rank_1_prefix[@]}" "$@" &
    status=0
    RANK=0 ip netns exec "${namespaces[0]}" "$@" || status=$?
    wait $! && exit $status
fi
