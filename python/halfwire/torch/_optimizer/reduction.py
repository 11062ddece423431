"""One reduction of the gradients, from the initial state exchange to the result in `grad`.

1. The initial exchange determines the planned gradients: those that some rank expects. They are
   bucketed in reverse order, and a bucket is sent once it and all earlier ones are ready.
2. A final exchange determines which of them any rank has computed, and which others exist.
3. Those unplanned gradients are sent: sparse ones, those from reentrant checkpoints, and all
   gradients of a measured reduction.
"""

from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import torch
import torch.distributed as dist

from ..._core import Communicator, Work
from .._compat import get_current_stream_handle
from .._compressor import take_rounding_seed
from .._guards import abort_on_exception
from .buckets import split_into_buckets
from .gradient import Gradient
from .rank_state import GradientFlags, LocalState, OptimizerFlags, ReducedState, all_reduce_state
from .registry import OptimizerEntry

_NamedGradients: TypeAlias = list[tuple[str, Gradient]]

_get_final_flags = cache(GradientFlags)


@dataclass
class _Bucket:
    entry: OptimizerEntry
    gradients: _NamedGradients
    pending_count: int = 0


def _make_buckets(entry: OptimizerEntry, gradients: _NamedGradients) -> list[_Bucket]:
    groups = split_into_buckets(
        reversed(gradients), lambda named: named[1].parameter, entry.bucket_bytes
    )
    return [_Bucket(entry, group) for group in groups]


class Reduction:
    """`in_step` is whether this rank takes part from inside step()."""

    def __init__(
        self, comm: Communicator, initial_states: dict[OptimizerEntry, ReducedState], in_step: bool
    ) -> None:
        self._comm = comm
        self._in_step = in_step
        self._seed = take_rounding_seed(comm)
        self._active_entries = {
            entry for entry, reduced in initial_states.items() if reduced.optimizer.active
        }
        self._gradients_by_entry = {
            entry: list(entry.gradients.items()) for entry in initial_states
        }
        self._unsent_buckets: deque[_Bucket] = deque()
        self._bucket_by_gradient: dict[Gradient, _Bucket] = {}
        self._works: list[Work[None]] = []
        self._streams: dict[int, torch.cuda.Stream] = {}

        # A parameter of two optimizers is sent in the newer one's bucket.
        for entry, reduced in reversed(initial_states.items()):
            entry.compressor.validate_policy()
            entry.compressor.should_measure = bool(reduced.optimizer.measuring)
            named_gradients = self._gradients_by_entry[entry]
            for (_, gradient), flags in zip(named_gradients, reduced.gradients, strict=True):
                gradient.begin_reduction(keep_averaged=flags.averaged == comm.size)
            if reduced.optimizer.active and not reduced.optimizer.measuring:
                self._plan_buckets(entry, reduced)

    def _plan_buckets(self, entry: OptimizerEntry, reduced: ReducedState) -> None:
        """Queues the buckets of `entry` that can be sent while backward runs."""
        planned = []
        partially_used = set()
        named_gradients = self._gradients_by_entry[entry]
        for (name, gradient), flags in zip(named_gradients, reduced.gradients, strict=True):
            if (flags.expected or flags.local) and not gradient.is_sparse:
                if gradient not in self._bucket_by_gradient:
                    planned.append((name, gradient))
                if 0 < flags.expected < self._comm.size:
                    partially_used.add(gradient)
        for bucket in _make_buckets(entry, planned):
            self._unsent_buckets.append(bucket)
            for _, gradient in bucket.gradients:
                self._bucket_by_gradient[gradient] = bucket
                bucket.pending_count += gradient.expected_count > 0
                # A rank without this gradient would send earlier than the others, possibly in a
                # different order relative to torch's collectives. So all wait until backward ends.
                bucket.pending_count += gradient in partially_used and dist.is_initialized()

    def mark_ready(self, gradient: Gradient) -> None:
        """Counts one accumulation into `gradient`, and sends the buckets that are now ready."""
        gradient.ready_count += 1
        if (bucket := self._bucket_by_gradient.get(gradient)) is None:
            return
        parameter = gradient.parameter
        if parameter.is_cuda:
            handle = get_current_stream_handle(parameter.get_device())
            if handle not in self._streams:
                self._streams[handle] = torch.cuda.current_stream(parameter.device)
        if gradient.ready_count == gradient.expected_count:
            bucket.pending_count -= 1
            while self._unsent_buckets and not self._unsent_buckets[0].pending_count:
                with abort_on_exception(self._comm):
                    self._send_bucket(self._unsent_buckets.popleft())

    @torch.no_grad()
    def _send_bucket(self, bucket: _Bucket, densify: bool = False) -> None:
        device = bucket.gradients[0][1].parameter.device
        # The bucket's gradients may have been computed on other streams than the current one.
        for stream in self._streams.values():
            if stream.device == device and stream != (current := torch.cuda.current_stream(device)):
                current.wait_stream(stream)
        tensors = {name: gradient.take_dense(densify) for name, gradient in bucket.gradients}
        self._works.append(
            bucket.entry.compressor.all_reduce_mean(tensors, self._seed, str(bucket.entry))
        )

    def _wait_for_works(self) -> None:
        for work in self._works:
            work.wait()
        self._works.clear()

    @torch.no_grad()
    def finish(self, minimize_memory: bool = False) -> None:
        """Sends the remaining buckets, with zeros for missing gradients, and waits for all.

        With `minimize_memory`, as after an out-of-memory error, it frees those zeros after each
        bucket.
        """
        try:
            while self._unsent_buckets:
                bucket = self._unsent_buckets.popleft()
                self._send_bucket(bucket)
                if minimize_memory:
                    self._wait_for_works()
                    for _, gradient in bucket.gradients:
                        gradient.free_placeholder(only_if_zero=True)
            # The final state exchange overlaps the transfer of the last buckets.
            local_states = {
                entry.optimizer_id: self._get_local_state(entry)
                for entry in self._gradients_by_entry
            }
            final_states = all_reduce_state(
                self._comm, local_states, "DistributedOptimizer: end of backward"
            )
            self._wait_for_works()
            processed: set[Gradient] = set()
            active_entries = [
                entry
                for entry in reversed(self._gradients_by_entry)
                if final_states[entry.optimizer_id].optimizer.active
            ]
            for entry in active_entries:
                self._send_unplanned(entry, final_states[entry.optimizer_id], processed)
            self._wait_for_works()
            for entry in active_entries:
                entry.reduced_in_step = self._in_step
                entry.compressor.end_reduction()
        finally:
            for named_gradients in self._gradients_by_entry.values():
                for _, gradient in named_gradients:
                    gradient.end_reduction()

    def _get_local_state(self, entry: OptimizerEntry) -> LocalState:
        is_active = entry in self._active_entries
        gradient_flags = []
        for _, gradient in self._gradients_by_entry[entry]:
            is_active = is_active or gradient.ready_count > 0
            if gradient.ready_count > gradient.expected_count:
                gradient.reentrant_count = gradient.ready_count
            local = gradient.get_local_part()
            flags = _get_final_flags(local=local is not None, sent=gradient.was_sent)
            if local is not None and local.is_sparse:
                flags = flags._replace(sparse=1, sparse_dim=local.sparse_dim())
            gradient_flags.append(flags)
        return LocalState(OptimizerFlags(active=is_active), gradient_flags)

    def _send_unplanned(
        self, entry: OptimizerEntry, reduced: ReducedState, processed: set[Gradient]
    ) -> None:
        dense = []
        named_gradients = self._gradients_by_entry[entry]
        for (name, gradient), flags in zip(named_gradients, reduced.gradients, strict=True):
            if gradient in processed:
                continue
            processed.add(gradient)
            gradient.apply_global_usage(is_used=flags.sent > 0)
            if not flags.local:
                continue
            gradient.is_sparse = flags.sparse == flags.local
            if gradient.is_sparse:
                local = gradient.take_sparse(flags.sparse_dim // flags.sparse)
                gradient.parts.append(
                    entry.compressor.all_reduce_sparse_mean(name, local, self._seed)
                )
            else:
                dense.append((name, gradient))
        for bucket in _make_buckets(entry, dense):
            self._send_bucket(bucket, densify=True)
