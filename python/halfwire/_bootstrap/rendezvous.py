"""The rendezvous of the ranks through a torch.distributed store, before gloo connects them."""

import functools
import os
import socket

import torch.distributed as dist

from .deadline import Deadline

# Ranks of different halfwire versions need the same keys to connect and report their mismatch.
_SEQUENCE_NUMBER_KEY = "arrivals"
_ACKNOWLEDGED_KEY = "seen"
_ATTEMPT_ID_KEY = "meeting"
_RANK_KEY_PREFIX = "present"


def _read_master_port() -> int:
    text = os.environ["MASTER_PORT"].strip()
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise ValueError(f"MASTER_PORT is {text!r}, but must be an integer from 1 to 65535")
    return int(text)


def connect_launcher_store(rank: int, deadline: Deadline) -> dist.Store:
    """Returns the TCPStore at MASTER_ADDR:MASTER_PORT. Rank 0 hosts it unless torchrun does."""
    address = os.environ["MASTER_ADDR"].strip()
    port = _read_master_port()
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def is_listening() -> bool:
        try:
            socket.create_connection((address, port), timeout=1).close()
        except OSError:
            return False
        return True

    # TCPStore would wait as well, but it logs no warning and SIGINT does not interrupt it.
    if not is_server:
        deadline.wait_until(is_listening, lambda: f"rank 0 to listen on {address}:{port}")
    return _get_tcp_store(address, port, is_server)


@functools.cache
def _get_tcp_store(address: str, port: int, is_server: bool) -> dist.Store:
    """The store stays cached until exit, because peers may still read from it.

    `multi_tenant` lets a later `init_process_group` share `port`.
    """
    return dist.TCPStore(
        address, port, is_master=is_server, wait_for_workers=False, multi_tenant=True
    )


def run_rendezvous(store: dist.Store, rank: int, size: int, deadline: Deadline) -> dist.Store:
    """Waits for all ranks, and returns a prefix of `store` that no earlier `init` has used.

    torchrun keeps its store across restarts, so the ranks may have made different numbers of
    `init` calls, and a local counter cannot name the attempt. Each call takes a sequence number
    from the store instead, and rank 0's is the attempt ID. Another rank reads that ID only after
    rank 0 has acknowledged its own sequence number, which rules out a stale ID.
    """
    root_store = dist.PrefixStore("halfwire", store)
    sequence_number = root_store.add(_SEQUENCE_NUMBER_KEY, 1)

    def is_acknowledged() -> bool:
        if not root_store.check([_ACKNOWLEDGED_KEY]):
            return False
        return int(root_store.get(_ACKNOWLEDGED_KEY)) >= sequence_number

    if rank == 0:
        root_store.set(_ATTEMPT_ID_KEY, str(sequence_number))
    else:
        deadline.wait_until(is_acknowledged, lambda: "rank 0")
    attempt_store = dist.PrefixStore(root_store.get(_ATTEMPT_ID_KEY).decode(), root_store)
    rank_keys = [f"{_RANK_KEY_PREFIX}/{peer}" for peer in range(size)]
    attempt_store.set(rank_keys[rank], "")

    def poll_ranks() -> bool:
        if rank == 0:
            root_store.set(_ACKNOWLEDGED_KEY, str(root_store.add(_SEQUENCE_NUMBER_KEY, 0)))
        return attempt_store.check(rank_keys)

    def describe_missing_ranks() -> str:
        ranks = [str(peer) for peer, key in enumerate(rank_keys) if not attempt_store.check([key])]
        return f"rank{'s' * (len(ranks) != 1)} {', '.join(ranks)}"

    deadline.wait_until(poll_ranks, describe_missing_ranks)
    return attempt_store
