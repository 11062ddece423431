"""Keeps child processes from holding the connections of halfwire's gloo groups open.

Peers detect a rank's close, abort or death by the end of its TCP connections. A connection ends
only when its last descriptor is closed, and children inherit gloo's across both fork and exec.
"""

import contextlib
import os
import socket
import struct
import weakref
from collections.abc import Iterator
from typing import NamedTuple

_TIMEVAL_BYTES = struct.calcsize("ll")


class _Descriptor(NamedTuple):
    number: int
    # The link in /proc/self/fd. It holds the inode, which detects the reuse of a closed number.
    target: str

    def is_open(self) -> bool:
        return _read_target(self.number) == self.target


class GlooSockets:
    """The connections of the gloo group that is created inside this context manager.

    gloo does not expose its descriptors. They are the new TCP sockets that have a receive timeout,
    which gloo sets on each connection and Python's own sockets do not use.
    """

    def __init__(self, peer_count: int) -> None:
        self._peer_count = peer_count
        self._preexisting_descriptors: set[_Descriptor] = set()
        # None until the group is connected.
        self._descriptors: list[_Descriptor] | None = None

    def __enter__(self) -> "GlooSockets":
        self._preexisting_descriptors = _list_sockets()
        _instances.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._descriptors = self._find_connections()
        for descriptor in self._descriptors:
            with contextlib.suppress(
                OSError
            ):  # gloo closes it if the peer has already disconnected.
                os.set_inheritable(descriptor.number, False)

    def _find_connections(self) -> list[_Descriptor]:
        if self._descriptors is not None:
            return self._descriptors
        return list(filter(_is_gloo_connection, _list_sockets() - self._preexisting_descriptors))

    def shut_down(self) -> None:
        """Shuts the connections down, even if a fork in native code has bypassed `detach`."""
        descriptors = self._find_connections()
        # With another count, some may belong to a group that another thread created concurrently.
        if len(descriptors) != self._peer_count:
            return
        for descriptor in descriptors:
            with contextlib.suppress(OSError), _duplicate_socket(descriptor) as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def detach(self) -> None:
        """In a forked child, releases the connections without affecting the parent's."""
        # The numbers stay allocated, because the child's copy of the gloo group still holds them.
        with open(os.devnull, "rb") as placeholder:
            for descriptor in filter(_Descriptor.is_open, self._find_connections()):
                os.dup2(placeholder.fileno(), descriptor.number, inheritable=False)


_instances: weakref.WeakSet[GlooSockets] = weakref.WeakSet()


def _read_target(number: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{number}")
    except FileNotFoundError:
        return ""


def _list_sockets() -> set[_Descriptor]:
    numbers = map(int, os.listdir("/proc/self/fd"))
    descriptors = (_Descriptor(number, _read_target(number)) for number in numbers)
    return {descriptor for descriptor in descriptors if descriptor.target.startswith("socket:")}


@contextlib.contextmanager
def _duplicate_socket(descriptor: _Descriptor) -> Iterator[socket.socket]:
    """Raises OSError if `descriptor` has been closed, which gloo's thread may do at any time."""
    duplicate = descriptor._replace(number=os.dup(descriptor.number))
    if not duplicate.is_open():
        os.close(duplicate.number)
        raise OSError(f"{descriptor.target} has been closed")
    # SOCK_NONBLOCK keeps `socket.setdefaulttimeout` from changing the shared file status flags.
    socket_type = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    with socket.socket(type=socket_type, fileno=duplicate.number) as connection:
        yield connection


def _is_gloo_connection(descriptor: _Descriptor) -> bool:
    try:
        with _duplicate_socket(descriptor) as connection:
            protocol = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL)
            timeout = connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL_BYTES)
    except OSError:
        return False
    return protocol == socket.IPPROTO_TCP and any(timeout)


def _detach_all() -> None:
    for sockets in list(_instances):
        sockets.detach()
    _instances.clear()


os.register_at_fork(after_in_child=_detach_all)
